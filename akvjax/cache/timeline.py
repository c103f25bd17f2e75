"""What each token of a `History` sees, and at which positions."""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Int

from akvjax.cache.history import Drop, History, Repos, Span

NEVER = np.iinfo(np.int32).max
"""The time at which a surviving token is dropped."""


class Timeline:
    """A history's operations, indexed for questions about any moment. Tokens past its end are plain appends.

    The tokens are cut into *pieces* at the edges of dropped spans. A piece lives and dies whole, so a question costs
    the number of pieces plus the size of its answer, however long the history is.
    """

    def __init__(self, history: History) -> None:
        self._times = [operation.at for operation in history.operations]
        self._repos = [order for order, operation in enumerate(history.operations) if isinstance(operation, Repos)]
        drops = [
            (*span, order)
            for order, operation in enumerate(history.operations)
            if isinstance(operation, Drop)
            for span in operation.spans
        ]
        starts, stops, orders = np.array(drops, np.int64).reshape(-1, 3).T
        self._edges = np.unique(np.concatenate([[0, NEVER], starts, stops]))
        # Operations at the same index still have an order, so pieces record which one drops them.
        self._dropped_by = np.full(len(self._edges) - 1, len(self._times))
        self._dropped_by[np.searchsorted(self._edges, starts)] = orders

    def dropped_at(self, length: int) -> Int[np.ndarray, "token"]:
        """For each of the first `length` tokens, the index of the first token that no longer sees it."""
        times = np.array([*self._times, NEVER])
        return np.repeat(times[self._dropped_by], np.diff(self._edges.clip(max=length)))

    def segment_stop(self, index: int) -> int:
        """The index at which the next operation after token `index` fires."""
        fired = bisect_right(self._times, index)
        return self._times[fired] if fired < len(self._times) else NEVER

    def segments(self, length: int) -> Iterator[Span]:
        """The first `length` tokens, cut at the operations."""
        start = 0
        while start < length:
            stop = min(self.segment_stop(start), length)
            yield start, stop
            start = stop

    def seen_by(self, index: int) -> tuple[Int[np.ndarray, "active"], Int[np.ndarray, "active"]]:
        """The indices and positions of the entries that token `index` attends to. It is the last of them itself."""
        fired = bisect_right(self._times, index)
        lengths = np.diff(self._edges.clip(max=index + 1))
        alive = self._dropped_by >= fired
        skipped = np.cumsum(lengths * ~alive)[alive]
        squeezed = np.cumsum(lengths * self._squeezed(fired))[alive]
        indices = np.arange(lengths[alive].sum()) + np.repeat(skipped, lengths[alive])
        return indices, indices - np.repeat(squeezed, lengths[alive])

    def moved(self, start: int, stop: int) -> Bool[np.ndarray, "token"]:
        """Which tokens before `start` are read by one from `start` to `stop` after a repos there has moved them."""
        times, repos = np.array([*self._times, NEVER]), np.array([*self._repos, len(self._times)])
        # A repos moves whatever lies beyond a gap that it closes. For each piece: when does the first such one fire?
        closed_at = times[repos[repos[:-1].searchsorted(self._dropped_by)]]
        moved_at = np.minimum.accumulate(np.where(closed_at >= start, closed_at, NEVER))
        pieces = moved_at < np.minimum(stop, times[self._dropped_by])
        return np.repeat(pieces, np.diff(self._edges.clip(max=start)))

    def _squeezed(self, fired: int) -> Bool[np.ndarray, "piece"]:
        """Which pieces have given up their positions once `fired` operations have fired."""
        count = bisect_right(self._repos, fired - 1)
        return self._dropped_by < (self._repos[count - 1] if count else 0)
