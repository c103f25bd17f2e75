"""Given a history and what is cached of it: which tokens to compute, which to read, and how many pages that takes."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from akvjax.attention.plan import PAGE
from akvjax.cache.timeline import Timeline
from akvjax.serving.pages import UNWRITTEN, Tickets, pages_of

SKIPPED, CACHED, REPOS, COMPUTED = range(4)
"""What can become of a token, in the order of `Usage`."""


@dataclass(frozen=True)
class Restore:
    fates: Int[np.ndarray, "token"]
    queries: Int[np.ndarray, "query"]
    """The indices to compute, in order. The last token is always one: its logits are wanted."""
    pages: dict[int, int]
    """Each cached page that they read, with the index of the first token that no longer does."""
    rebuilds: bool
    """Whether they go back over old ground: a hole, or a token that is dropped by the end."""


def plan_restore(
    timeline: Timeline, dropped_at: Int[np.ndarray, "token"], tickets: Tickets, valid: Bool[np.ndarray, "token"]
) -> Restore:
    """A hole is computed again only if a query reads it. It is then a query itself, and may need earlier holes."""
    length = len(tickets)
    matched = int(np.append(tickets[:-1] == UNWRITTEN, True).argmax())
    fates = np.full(length, SKIPPED, np.int8)
    fates[matched:] = COMPUTED
    # Within a stretch of like tokens, all are read or none is: that depends on the first query after the stretch.
    changes = np.flatnonzero((np.diff(valid[:matched]) != 0) | (np.diff(dropped_at[:matched]) != 0)) + 1
    starts = [0, *changes.tolist()] if matched else []
    stop = next_query = matched
    for start in reversed(starts):
        if next_query < dropped_at[start]:
            fates[start:stop], next_query = (CACHED, next_query) if valid[start] else (COMPUTED, start)
        stop = start
    reused = np.flatnonzero(fates == CACHED)
    fates[reused[timeline.moved(matched, length)[reused]]] = REPOS
    pages, which = np.unique(pages_of(tickets[reused]), return_inverse=True)
    until = np.zeros(len(pages), np.int64)
    np.maximum.at(until, which, dropped_at[reused])
    queries = np.flatnonzero(fates == COMPUTED)
    rebuilds = bool(queries[0] < matched or (dropped_at[queries] < length).any())
    return Restore(fates, queries, dict(zip(pages.tolist(), until.tolist(), strict=True)), rebuilds)


def pages_needed(
    queries: Int[np.ndarray, "query"], dropped_at: Int[np.ndarray, "token"], cached_until: list[int]
) -> Int[np.ndarray, "page"]:
    """The pages in use as `queries` start each fresh one, when a page is let go once all of its entries are dropped."""
    firsts = np.arange(0, len(queries), PAGE)
    until = np.sort(np.append(np.maximum.reduceat(dropped_at[queries], firsts), cached_until))
    return len(cached_until) + np.arange(1, len(firsts) + 1) - until.searchsorted(queries[firsts], "right")


def peak_pages(
    queries: Int[np.ndarray, "query"], dropped_at: Int[np.ndarray, "token"], cached_until: Iterable[int]
) -> int:
    return int(pages_needed(queries, dropped_at, list(cached_until)).max())
