"""JSON inside a string, such as a call's arguments, which the limits on a request's own JSON do not reach."""

import json
import re
from itertools import accumulate
from typing import Any

MAX_DEPTH = 64
MAX_VALUES = 2**18

_BRACKET = re.compile(r"[\[\]{}]")


def read_json(text: str) -> Any:
    """As `json.loads`, but text that is past the limits gets a `ValueError` before any of it is built."""
    require_within_limits(text)
    return json.loads(text)


def require_within_limits(text: str) -> None:
    outside_strings = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    openings = outside_strings.count("[") + outside_strings.count("{")
    if openings + outside_strings.count(",") > MAX_VALUES:
        raise ValueError(f"it has more than {MAX_VALUES} values")
    if openings > MAX_DEPTH:
        steps = (1 if bracket[0] in "[{" else -1 for bracket in _BRACKET.finditer(outside_strings))
        if max(accumulate(steps)) > MAX_DEPTH:
            raise ValueError(f"it nests more than {MAX_DEPTH} deep")
