"""`History`: the tokens and cache operations so far, as a hashable value in a normal form."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Int

from akvjax.drawing.entries import draw_history
from akvjax.drawing.svg import Mark
from akvjax.errors import InputError, require_type

Span = tuple[int, int]
"""The token indices from the first up to, but not including, the second."""


class Drop(NamedTuple):
    """Hide `spans` from every token from index `at` on."""

    at: int
    spans: tuple[Span, ...]


class Repos(NamedTuple):
    """Just before index `at`, move the r active entries to positions 0..r-1."""

    at: int


Operation = Drop | Repos


class Edit(NamedTuple):
    """Just before index `at`, drop `spans`, and then repos if asked."""

    at: int
    spans: Sequence[Span]
    repos: bool


@dataclass(frozen=True, repr=False)
class History:
    """What a cache has been through. Start from `History()`; each method returns a new value.

    Operations that change nothing vanish, adjacent drops merge, and of two repos with no token between them only
    the later stays. So two spellings of the same history are equal, and hit the same cache entries.
    """

    _ids: bytes = b""  # int32s: bytes copy, compare and hash at memory speed
    operations: tuple[Operation, ...] = ()
    active_tokens: int = field(default=0, compare=False)
    next_position: int = field(default=0, compare=False)
    peak_position: int = field(default=0, compare=False)
    """The highest that `next_position` has been: the number of positions a model needs for this history."""
    _dropped: tuple[int, ...] = field(default=(), compare=False)  # sorted edges: start, stop, start, stop, ...

    def __post_init__(self) -> None:
        require_type(self._ids, bytes, "History takes no arguments: write History().append(ids)")

    @property
    def tokens(self) -> Int[np.ndarray, "token"]:
        """Every token id, dropped ones too, by index. Read-only."""
        return np.frombuffer(self._ids, np.int32)

    @property
    def dropped(self) -> tuple[range, ...]:
        """The indices dropped so far."""
        return tuple(range(*span) for span in _pairs(self._dropped))

    def __len__(self) -> int:
        return len(self._ids) // 4

    def __repr__(self) -> str:
        counts = f"{len(self)} tokens, {self.active_tokens} active, next position {self.next_position}"
        return f"<History of {counts}, {len(self.operations)} operations>"

    def _repr_html_(self) -> str:
        return draw_history(repr(self)[1:-1], len(self), marks_of(self.operations))

    def append(self, token_ids: Iterable[int]) -> Self:
        """Add tokens at the next positions."""
        return self.extend(token_ids, ())

    def drop(self, indices: Iterable[int]) -> Self:
        """Hide the tokens at these indices from later ones. No position changes."""
        return self.extend((), [Edit(len(self), spans_within(indices, len(self)), False)])

    def repos(self) -> Self:
        """Move the r active entries to positions 0..r-1, and continue from position r."""
        return self.extend((), [Edit(len(self), (), True)])

    def extend(self, token_ids: Iterable[int], edits: Iterable[Edit]) -> Self:
        """Add tokens with operations among them, in order. Unlike a chain of calls, this copies the tokens once."""
        ids = integers(token_ids, "token ids")
        require_within(ids, 2**31, "Token id", "the range of token ids")
        operations, dropped = list(self.operations), list(self._dropped)
        length, active, position, peak = len(self), self.active_tokens, self.next_position, self.peak_position
        for at, spans, repos in (*edits, Edit(length + len(ids), (), False)):
            if at < length or not all(0 <= start <= stop <= at for start, stop in spans):
                raise InputError(f"The edit at {at} is out of order, or drops tokens that do not come before it.")
            length, active, position = at, active + at - length, position + at - length
            peak = max(peak, position)
            if fresh := [part for span in sorted(spans) if span[0] < span[1] for part in _cover(dropped, span)]:
                active -= sum(stop - start for start, stop in fresh)
                _add_drop(operations, at, fresh)
            if repos and position != active:
                match operations[-2:]:
                    case [Repos(earlier), Drop(_, since)] if earlier == at:  # no token saw the earlier repos
                        del operations[-2:]
                        _add_drop(operations, at, since)
                operations.append(Repos(at))
                position = active
        tokens = self._ids + ids.astype(np.int32).tobytes()
        return type(self)(tokens, tuple(operations), active, position, peak, tuple(dropped))


def marks_of(operations: Iterable[Operation]) -> list[Mark]:
    """Operations as pictures take them."""
    return [Mark(one.at, "drop", one.spans) if isinstance(one, Drop) else Mark(one.at, "repos") for one in operations]


def integers(values: Any, name: str) -> Int[np.ndarray, "token"]:
    """`values` as a flat array, refusing whatever NumPy would have to round or guess at."""
    array = np.asarray(list(values) if isinstance(values, Iterable) and not hasattr(values, "shape") else values)
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"Give {name} as a flat sequence of integers, not {array.dtype} of shape {array.shape}.")
    return array.reshape(-1).astype(np.int64)


def require_within(values: Int[np.ndarray, "token"], stop: int, name: str, whole: str) -> None:
    """Refuse values outside 0..stop-1."""
    outside = values[(values < 0) | (values >= stop)]
    if len(outside):
        raise InputError(f"{name} {outside[0]} is outside {whole}. Use values from 0 up to, not including, {stop}.")


def spans_within(indices: Iterable[int], length: int) -> list[Span]:
    """The maximal spans that `indices` form, in order. Each must be an index into `length` tokens."""
    if isinstance(indices, range) and indices.step == 1 and indices:
        spans = np.array([[indices.start, indices.stop]])
    else:
        spans = runs_of(np.unique(integers(indices, "token indices")))
    require_within((spans - [0, 1]).ravel(), length, "Token index", f"the {length} tokens appended so far")
    return [(start, stop) for start, stop in spans.tolist()]


def runs_of(indices: Int[np.ndarray, "token"]) -> Int[np.ndarray, "span 2"]:
    """The start and stop of each run of consecutive values in a sorted array."""
    gaps = np.flatnonzero(np.diff(indices) != 1)
    starts, lasts = np.append(indices[:1], indices[gaps + 1]), np.append(indices[gaps], indices[-1:])
    return np.stack([starts, lasts + 1], axis=1)


def _pairs(edges: Iterable[int]) -> tuple[Span, ...]:
    pairs = iter(edges)
    return tuple(zip(pairs, pairs, strict=True))


def _cover(edges: list[int], span: Span) -> list[Span]:
    """Add `span` to the set with these sorted edges, and return the parts of it that were new."""
    start, stop = span
    low, high = bisect_left(edges, start), bisect_right(edges, stop)
    opening, closing = [start] * (low % 2 == 0), [stop] * (high % 2 == 0)
    gaps = _pairs(opening + edges[low:high] + closing)
    edges[low:high] = opening + closing
    return [(start, stop) for start, stop in gaps if start < stop]


def _add_drop(operations: list[Operation], at: int, spans: Iterable[Span]) -> None:
    """Add a drop, merged with the last operation if that is a drop at the same index."""
    edges: list[int] = []
    if operations and isinstance(last := operations[-1], Drop) and last.at == at:
        edges = [edge for span in last.spans for edge in span]
        operations.pop()
    for span in spans:
        _cover(edges, span)
    operations.append(Drop(at, _pairs(edges)))
