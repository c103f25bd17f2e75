"""Limits on a schema for a grammar. Past them, llguidance takes minutes or overflows its stack."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

MAX_GRAMMAR_CHARACTERS = 2**22
MAX_KEYS = 8192
"""In all of one schema's objects, with the names that it requires."""
STACK_BYTES = MAX_KEYS * 2**15
"""llguidance recurses through references, at most once for each key, with frames of up to 16 KiB."""

_LIMITS = {"keys": MAX_KEYS, "patterns": 512, "characters of patterns": 2**16, "patternProperties": 32}


class Allowance:
    """The characters that one or more grammars may take. An argument's may hold a copy of its tool's whole schema."""

    def __init__(self, characters: int = MAX_GRAMMAR_CHARACTERS) -> None:
        self._characters, self._spent = characters, 0

    def spend(self, text: str) -> str:
        self._spent += len(text)
        if self._spent > self._characters:
            raise ValueError(f"the grammar has more than {self._characters} characters")
        return text


def require_tractable(schema: Any) -> None:
    counts: Counter[str] = Counter()
    for part in _objects(schema):
        keyed, pattern = _of_type(part.get("patternProperties"), dict), _of_type(part.get("pattern"), str)
        counts["keys"] += len(part) + len(_of_type(part.get("required"), list))
        counts["patterns"] += bool(pattern)
        counts["characters of patterns"] += len(pattern) + sum(map(len, keyed))
        counts["patternProperties"] += len(keyed)
    for name, limit in _LIMITS.items():
        if counts[name] > limit:
            raise ValueError(f"it has {counts[name]} {name}, but the limit is {limit}")


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    values = [value]
    while values:
        if isinstance(value := values.pop(), dict):
            yield value
            values += value.values()
        elif isinstance(value, list):
            values += value


def _of_type(value: Any, kind: type) -> Any:
    return value if isinstance(value, kind) else kind()
