"""`History`: the tokens and cache operations so far, as a hashable value in a normal form."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Int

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

    def append(self, token_ids: Iterable[int]) -> Self:
        """Add tokens at the next positions."""
        ids = integers(token_ids, "token ids")
        require_within(ids, 2**31, "Token id", "the range of token ids")
        next_position = self.next_position + len(ids)
        return replace(
            self,
            _ids=self._ids + ids.astype(np.int32).tobytes(),
            active_tokens=self.active_tokens + len(ids),
            next_position=next_position,
            peak_position=max(self.peak_position, next_position),
        )

    def drop(self, indices: Iterable[int]) -> Self:
        """Hide the tokens at these indices from later ones. No position changes."""
        dropped, fresh = list(self._dropped), []
        for span in spans_within(indices, len(self)):
            fresh += _cover(dropped, span)
        if not fresh:
            return self
        active = self.active_tokens - sum(stop - start for start, stop in fresh)
        earlier, spans = _joined(self.operations, len(self), fresh)
        return replace(
            self, operations=(*earlier, Drop(len(self), spans)), active_tokens=active, _dropped=tuple(dropped)
        )

    def repos(self) -> Self:
        """Move the r active entries to positions 0..r-1, and continue from position r."""
        if self.next_position == self.active_tokens:
            return self
        operations, now = self.operations, Repos(len(self))
        match operations[-2:]:
            case (Repos(at), Drop(_, spans)) if at == now.at:  # no token saw the earlier repos
                earlier, spans = _joined(operations[:-2], at, spans)
                operations = (*earlier, Drop(at, spans))
        return replace(self, operations=(*operations, now), next_position=self.active_tokens)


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


def _joined(
    operations: tuple[Operation, ...], at: int, spans: Iterable[Span]
) -> tuple[tuple[Operation, ...], tuple[Span, ...]]:
    """Take a closing drop at `at` off `operations`, and merge its spans with these."""
    edges: list[int] = []
    if operations and isinstance(last := operations[-1], Drop) and last.at == at:
        operations, edges = operations[:-1], [edge for span in last.spans for edge in span]
    for span in spans:
        _cover(edges, span)
    return operations, _pairs(edges)
