"""Policies as JSON, for a request's `cache_policy`, and as text, for `--cache-policy`."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import MISSING, asdict, fields
from typing import Any, TypeVar

from akvjax.agent import parts
from akvjax.agent.cache_tools import DropContext, SemanticDrop
from akvjax.chat.embedded import read_json
from akvjax.chat.messages import Json
from akvjax.chat.operations import require_keys, shaped
from akvjax.errors import InputError

Policy = TypeVar("Policy")


def _by_name(*kinds: type) -> dict[str, type]:
    return {re.sub(r"\B(?=[A-Z])", "_", kind.__name__).lower(): kind for kind in kinds}


_TRIGGERS = _by_name(
    parts.EachResult, parts.EveryTurns, parts.TokensAbove, parts.PositionAbove, parts.ModelAsks, parts.Never
)
_SELECTORS = _by_name(parts.KeepResults, parts.KeepTurns, parts.KeepTokens, parts.KeepReads, DropContext, SemanticDrop)
_PARTS = {"trigger": _TRIGGERS, "selector": _SELECTORS, "reposition": _TRIGGERS}
_KEYS = {"rolling_drop": ("keep", "reposition_at", "roles"), "custom": (*_PARTS, "roles")}
_EXAMPLE = '{"type": "rolling_drop", "keep": 12}'
_SHORT = re.compile(r"(\w+)(?::(\d{1,9}))?(?::(\d{1,12}))?")


def read(value: Any, make: Callable[..., Policy]) -> Policy:
    value = shaped(_from_text(value) if isinstance(value, str) else value, dict, "cache_policy", _EXAMPLE)
    require_keys(value, ("type", *_choose(value, _KEYS, "cache_policy")), "cache_policy")
    given = {key: part for key, part in value.items() if part is not None and key != "type"}
    for name in _PARTS.keys() & given.keys():
        given[name] = _part(given[name], _PARTS[name], f"cache_policy.{name}")
    with _within("cache_policy", position="reposition_at"):
        if "keep" in given:
            given["selector"] = parts.KeepResults(given.pop("keep"))
        if "reposition_at" in given:
            given["reposition"] = parts.PositionAbove(given.pop("reposition_at"))
        return make(**given)


def write(policy: Any) -> Json:
    result: Json = {"type": "custom", "roles": list(policy.roles)}
    for name, kinds in _PARTS.items():
        part = getattr(policy, name)
        if not (known := [key for key, kind in kinds.items() if type(part) is kind]):
            raise InputError(f"This {name} is code, which a request cannot carry. Give the policy to akvjax.serve.")
        result[name] = {"type": known[0], **asdict(part)}
    return result


def _from_text(text: str) -> Any:
    if short := _SHORT.fullmatch(text):
        kind, keep, position = short.groups()
        numbers = {"keep": keep, "reposition_at": position}
        return {"type": kind} | {key: int(number) for key, number in numbers.items() if number}
    try:
        return read_json(text)
    except ValueError:
        problem = f"cache_policy is {text!r:.80}. Write rolling_drop:KEEP[:REPOSITION_AT], or JSON such as {_EXAMPLE}."
        raise InputError(problem, param="cache_policy") from None


def _part(value: Any, kinds: dict[str, type], where: str) -> Any:
    kind = _choose(value := shaped(value, dict, where, f'{{"type": "{next(iter(kinds))}"}}'), kinds, where)
    defaults = {field.name: None if field.default is MISSING else field.default for field in fields(kind)}
    require_keys(value, ("type", *defaults), where)
    with _within(where):
        return kind(**{key: default if value.get(key) is None else value[key] for key, default in defaults.items()})


def _choose(value: Json, kinds: dict[str, Any], where: str) -> Any:
    if not isinstance(name := value.get("type"), str) or name not in kinds:
        raise InputError(f"{where}.type is {name!r:.80}. Use {', '.join(kinds)}.", param=f"{where}.type")
    return kinds[name]


@contextmanager
def _within(where: str, **keys: str) -> Iterator[None]:
    """An error about a part's field becomes one about its key in the JSON."""
    try:
        yield
    except InputError as error:
        field = str(error.param)
        name = f"{where}.{keys.get(field, field)}"
        raise InputError(name + str(error).removeprefix(field), param=name) from None
