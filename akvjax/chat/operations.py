"""The operations that a request spells out, as one list."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, NotRequired, TypedDict

from akvjax.cache.history import Edit, Span
from akvjax.errors import InputError

FIELDS = ("cache", "cache_policy", "drop_rule", "drop_message", "reposition")
_EXAMPLE = '[{"after": 3, "drop": [1, 2], "reposition": true}]'


class MessageOperation(TypedDict):
    """After message `after`, drop these messages and these spans of tokens, and then repos if asked."""

    after: int
    drop: list[int]
    reposition: bool
    drop_tokens: NotRequired[list[list[int]]]


def droppable(span: range) -> range:
    """What dropping a message with this span takes. The prompt's first token stays: it is the attention sink."""
    return range(max(span.start, 1), span.stop)


def spelling(fields: Mapping[str, Any]) -> str | None:
    """Which cache field a request uses, if any. `reposition` may go with the authors' two ways to drop."""
    given = [name for name in FIELDS if fields.get(name) is not None]
    if len(given) > 1 and (given[0] in ("cache", "cache_policy") or given[1] != "reposition"):
        problem = f"Both {given[0]} and {given[1]} were given. Use one spelling of the operations."
        raise InputError(problem, param=given[1])
    return given[0] if given else None


def read_operations(
    fields: Mapping[str, Any], count: int, more: Iterable[MessageOperation] = ()
) -> list[MessageOperation]:
    """The operations that fire within `count` messages, in order, one to a trigger. A message's first drop counts."""
    entries = [
        *more,
        *_from_cache(fields.get("cache"), count),
        *from_drop_message(fields.get("drop_message"), "drop_message"),
        *_from_reposition(fields.get("reposition"), count),
    ]
    merged: dict[int, MessageOperation] = {}
    dropped: set[int] = set()
    for entry in sorted(entries, key=lambda entry: entry["after"]):
        after, fresh, tokens = entry["after"], set(entry["drop"]) - dropped, entry.get("drop_tokens")
        if after < count and (fresh or tokens or entry["reposition"]):
            operation = merged.setdefault(after, {"after": after, "drop": [], "reposition": False})
            operation["drop"] += fresh
            operation["reposition"] |= entry["reposition"]
            dropped |= fresh
            if tokens:
                operation.setdefault("drop_tokens", []).extend(tokens)
    for operation in merged.values():
        operation["drop"].sort()
        operation.get("drop_tokens", []).sort()
    return list(merged.values())


def read_token_edits(value: Any, count: int) -> list[Edit]:
    """A `cache` field whose indices are those of `count` tokens."""
    drops, repos = defaultdict[int, list[Span]](list), set[int]()
    for where, entry, after, reposition in _entries(value, count, "tokens", ("after", "drop", "reposition")):
        spans = _token_spans(entry.get("drop"), f"{where}.drop")
        _require_earlier([stop - 1 for _, stop in spans], after, f"{where}.drop", "token")
        drops[after] += spans
        if reposition:
            repos.add(after)
    return [Edit(after + 1, drops[after], after in repos) for after in sorted(drops) if after < count]


def from_drop_message(value: Any, where: str) -> Iterator[MessageOperation]:
    for key, ids in shaped(value, dict, where, '{"3": [1, 2]}').items():
        after = read_index(key, where, lenient=True)
        yield {"after": after, "drop": _targets(ids, after, f"{where}[{key!r}]", lenient=True), "reposition": False}


def shaped(value: Any, kind: type, where: str, example: str) -> Any:
    """`value` if it is a `kind`, or an empty one if it is null."""
    if value is not None and not isinstance(value, kind):
        raise InputError(f"{where} is {value!r:.80}. Give it in the form {example}.", param=where)
    return value or kind()


def require_keys(value: Mapping[str, Any], known: Iterable[str], where: str) -> None:
    if unknown := [key for key in value if key not in known]:
        raise InputError(f"{where} has the unknown key {unknown[0]!r:.80}. Use {', '.join(known)}.", param=where)


def read_index(value: Any, where: str, lenient: bool = False, first: int = 0) -> int:
    if lenient and isinstance(value, str) and value.isdecimal() and len(value) < 20:
        value = int(value)
    if lenient and isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or value < first:
        raise InputError(f"{where} has {value!r:.80}. Give an index: an integer from {first}.", param=where)
    return value


def _entries(value: Any, count: int, unit: str, keys: Iterable[str]) -> Iterator[tuple[str, dict, int, bool]]:
    """Each entry of a `cache` field, with its name, its trigger and whether it repositions."""
    for number, entry in enumerate(shaped(value, list, "cache", _EXAMPLE)):
        where = f"cache[{number}]"
        require_keys(entry := shaped(entry, dict, where, _EXAMPLE[1:-1]), keys, where)
        after = read_index(entry.get("after"), f"{where}.after")
        if reposition := shaped(entry.get("reposition"), bool, f"{where}.reposition", "true"):
            _require_present(after, count, unit, f"{where}.after")
        yield where, entry, after, reposition


def _from_cache(value: Any, count: int) -> Iterator[MessageOperation]:
    for where, entry, after, reposition in _entries(value, count, "messages", MessageOperation.__annotations__):
        drop = _targets(entry.get("drop"), after, f"{where}.drop")
        tokens = [list(span) for span in _token_spans(entry.get("drop_tokens"), f"{where}.drop_tokens")]
        yield {"after": after, "drop": drop, "reposition": reposition, "drop_tokens": tokens}


def _from_reposition(value: Any, count: int) -> Iterator[MessageOperation]:
    triggers = [read_index(after, "reposition") for after in shaped(value, list, "reposition", "[3]")]
    for earlier, later in pairwise(triggers):
        if later <= earlier:
            raise InputError(f"reposition has {later} after {earlier}. List increasing indices.", param="reposition")
    for after in triggers:
        _require_present(after, count, "messages", "reposition")
        yield {"after": after, "drop": [], "reposition": True}


def _targets(value: Any, after: int, where: str, lenient: bool = False) -> list[int]:
    ids = [read_index(target, where, lenient) for target in shaped(value, list, where, "[1, 2]")]
    _require_earlier(ids, after, where, "message")
    return ids


def _token_spans(value: Any, where: str) -> list[Span]:
    """A list of token indices and [start, stop] pairs."""
    spans = []
    for item in shaped(value, list, where, "[1, 2, [5, 9]]"):
        is_pair = isinstance(item, list | tuple) and len(item) == 2
        start = read_index(item[0] if is_pair else item, where)
        spans.append((start, read_index(item[1], where, first=start) if is_pair else start + 1))
    return spans


def _require_earlier(indices: list[int], after: int, where: str, unit: str) -> None:
    if max(indices, default=0) > after:
        raise InputError(
            f"{where} drops {unit} {max(indices)} after {unit} {after}, before it exists. Drop only {unit}s up to "
            f"{after}, or drop it later.",
            param=where,
        )


def _require_present(after: int, count: int, units: str, where: str) -> None:
    if after >= count:
        problem = f"{where} repositions after {units[:-1]} {after}, but there are {count} {units}."
        raise InputError(f"{problem} Use an index below {count}.", param=where)
