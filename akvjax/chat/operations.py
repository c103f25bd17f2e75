"""A request's cache fields, in any spelling, as one list of operations on messages."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, TypedDict

from akvjax.errors import InputError

FIELDS = ("cache", "drop_message", "reposition")
_EXAMPLE = '[{"after": 3, "drop": [1, 2], "reposition": true}]'


class MessageOperation(TypedDict):
    """After message `after`, drop these messages, and then repos if asked."""

    after: int
    drop: list[int]
    reposition: bool


def read_operations(fields: Mapping[str, Any], count: int) -> list[MessageOperation]:
    """The operations that fire within `count` messages, in order, one to a trigger. A message's first drop counts."""
    given = [name for name in FIELDS if fields.get(name) is not None]
    if "cache" in given and len(given) > 1:
        raise InputError(f"Both cache and {given[1]} were given. Use one spelling of the operations.", param=given[1])
    entries = [
        *_from_cache(fields.get("cache"), count),
        *_from_drop_message(fields.get("drop_message")),
        *_from_reposition(fields.get("reposition"), count),
    ]
    merged: dict[int, MessageOperation] = {}
    dropped: set[int] = set()
    for after, drop, reposition in sorted(entries):
        fresh = set(drop) - dropped
        if after < count and (fresh or reposition):
            operation = merged.setdefault(after, {"after": after, "drop": [], "reposition": False})
            operation["drop"] += fresh
            operation["reposition"] |= reposition
            dropped |= fresh
    for operation in merged.values():
        operation["drop"].sort()
    return list(merged.values())


_Entry = tuple[int, list[int], bool]


def _from_cache(value: Any, count: int) -> Iterator[_Entry]:
    for number, entry in enumerate(_shaped(value, list, "cache", _EXAMPLE)):
        where = f"cache[{number}]"
        if unknown := [
            key for key in _shaped(entry, dict, where, _EXAMPLE[1:-1]) if key not in MessageOperation.__annotations__
        ]:
            raise InputError(
                f"{where} has the unknown key {unknown[0]!r}. Use after, drop and reposition.", param=where
            )
        after = _index((entry or {}).get("after"), f"{where}.after")
        reposition = _shaped(entry.get("reposition"), bool, f"{where}.reposition", "true")
        if reposition:
            _require_message(after, count, f"{where}.after")
        yield after, _targets(entry.get("drop"), after, f"{where}.drop"), reposition


def _from_drop_message(value: Any) -> Iterator[_Entry]:
    for key, ids in _shaped(value, dict, "drop_message", '{"3": [1, 2]}').items():
        after = _index(key, "drop_message", lenient=True)
        yield after, _targets(ids, after, f"drop_message[{key!r}]", lenient=True), False


def _from_reposition(value: Any, count: int) -> Iterator[_Entry]:
    triggers = [_index(after, "reposition") for after in _shaped(value, list, "reposition", "[3]")]
    for earlier, later in pairwise(triggers):
        if later <= earlier:
            raise InputError(f"reposition has {later} after {earlier}. List increasing indices.", param="reposition")
    for after in triggers:
        _require_message(after, count, "reposition")
        yield after, [], True


def _shaped(value: Any, kind: type, where: str, example: str) -> Any:
    """`value` if it is a `kind`, or an empty one if it is null."""
    if value is not None and not isinstance(value, kind):
        raise InputError(f"{where} is {value!r:.80}. Give it in the form {example}.", param=where)
    return value or kind()


def _index(value: Any, where: str, lenient: bool = False) -> int:
    if lenient and isinstance(value, str) and value.isdecimal() and len(value) < 20:
        return int(value)
    if lenient and isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        raise InputError(f"{where} has {value!r:.80}. Give a message's index: an integer from 0.", param=where)
    return value


def _targets(value: Any, after: int, where: str, lenient: bool = False) -> list[int]:
    ids = [_index(target, where, lenient) for target in _shaped(value, list, where, "[1, 2]")]
    if max(ids, default=0) > after:
        raise InputError(
            f"{where} drops message {max(ids)} after message {after}, before it exists. Drop only messages up to "
            f"{after}, or drop it later.",
            param=where,
        )
    return ids


def _require_message(after: int, count: int, where: str) -> None:
    if after >= count:
        raise InputError(
            f"{where} repositions after message {after}, but there are {count} messages. Use an index below {count}.",
            param=where,
        )
