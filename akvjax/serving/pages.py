"""Who has which page of the pool. The KV itself is on the device; this is the host's account of it."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool, Int

from akvjax.attention.plan import PAGE
from akvjax.serving.stats import Eviction

Tickets = Int[np.ndarray, "token"]
"""A ticket names a cache entry: its slot in the low 32 bits, and above them the epoch of its page when it was written.
Handing a page to a new writer starts a new epoch, so its old tickets become holes and nobody need be told."""

UNWRITTEN = 0
"""The ticket of a token that has never been computed."""


def slots_of(tickets: Tickets) -> Int[np.ndarray, "token"]:
    return tickets & 0xFFFFFFFF


def pages_of(tickets: Tickets) -> Int[np.ndarray, "token"]:
    return slots_of(tickets) // PAGE


class Pages:
    """A page is *pinned* by running requests, *held* by idle conversations, or else *loose*.

    A loose page keeps its entries, and can be pinned again, until it is the one that has been loose for longest and
    a writer needs a page. It then counts in `evicted`, under the reason for which it came loose.
    """

    def __init__(self, count: int, evicted: Counter[Eviction]) -> None:
        self.count, self._evicted = count, evicted
        self.unpinned = count
        self.pins, self.holds = [0] * (count + 1), [0] * (count + 1)  # page 0 takes the padding, and has no account
        self.loose: OrderedDict[int, Eviction | None] = OrderedDict.fromkeys(range(1, count + 1))
        self._epochs = np.ones(count + 1, np.int64)

    def valid(self, tickets: Tickets) -> Bool[np.ndarray, "token"]:
        return self._epochs[pages_of(tickets)] == tickets >> 32

    def take(self) -> tuple[int, int]:
        """Pin a loose page for writing. Gives it, and the ticket of its first slot."""
        page, reason = next(iter(self.loose.items()))
        if reason:
            self._evicted[reason] += 1
        self.pin([page])
        self._epochs[page] += 1
        return page, int(self._epochs[page]) << 32 | page * PAGE

    def pin(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.unpinned -= not self.pins[page]
            self.pins[page] += 1
            self.loose.pop(page, None)

    def unpin(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.pins[page] -= 1
            self.unpinned += not self.pins[page]
            self._loosen_if_unused(page, "dropped")

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holds[page] += 1
            self.loose.pop(page, None)

    def unhold(self, pages: Iterable[int], reason: Eviction | None) -> None:
        for page in pages:
            self.holds[page] -= 1
            self._loosen_if_unused(page, reason)

    def _loosen_if_unused(self, page: int, reason: Eviction | None) -> None:
        if not self.pins[page] and not self.holds[page]:
            self.loose[page] = reason
