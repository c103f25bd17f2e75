"""Which tokens each step computes: continuous batching, chunked prefill, admission and preemption."""

import math
from collections import deque
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from akvjax.attention.plan import PAGE, TILE, PlanBuilder
from akvjax.serving import trie
from akvjax.serving.pages import UNWRITTEN, Tickets
from akvjax.serving.prefixes import PrefixCache
from akvjax.serving.request import Request
from akvjax.serving.restore import COMPUTED, Restore, peak_pages, plan_restore
from akvjax.serving.sequence import Sequence
from akvjax.serving.stats import TOKEN_KINDS, Totals

_LONG_STEPS = 4  # a prefill with more steps than this to go lets others by
_SHORTER = 4  # those with so many times less to compute. One that shares most of its prompt does better to wait
_PROBATION = 2  # tokens: one from a prefill, and one from a step of decoding


@dataclass(frozen=True)
class Limits:
    """The most that one step takes."""

    tokens: int
    requests: int
    tiles: int
    slices: int
    """No segment is added once this is passed. A plan has room for one more, the longest there can be."""


@dataclass
class Step:
    plan: PlanBuilder = field(default_factory=PlanBuilder)
    token_ids: list[int] = field(default_factory=list)
    indices: list[int] = field(default_factory=list)
    sampled: list[tuple[Sequence, int]] = field(default_factory=list)
    """The sequences that get a token, each with the row of the step whose logits give it."""


class Scheduler:
    """Requests run in the order they came, and a prefill takes what the older ones leave of a step.

    A long prefill leaves half of that to much shorter ones, which may go ahead of the queue meanwhile. Nobody starves:
    the oldest request is never preempted by another, and once its prefill ends, the queue is in order again.
    """

    def __init__(self, page_count: int, limits: Limits, totals: Totals) -> None:
        self.cache, self.limits, self.totals = PrefixCache(page_count, totals.evicted_pages), limits, totals
        self.waiting: deque[Request] = deque()
        self.running: list[Sequence] = []

    @property
    def requests(self) -> list[Request]:
        """All that have not ended. One that is moving is put in its new place first, so a fault cannot lose it."""
        return list(dict.fromkeys([*(sequence.request for sequence in self.running), *self.waiting]))

    def plan_step(self) -> Step:
        """Plan the next step. It is empty only if there is nothing to do."""
        step, turn, sharing = Step(), 0, list[Sequence]()
        while self._tokens_left(step) and (turn < len(self.running) or self._admit(sharing)):
            sequence = self.running[turn]
            while not sequence.room and self.running[-1] is not sequence:
                self._preempt()
            if not sequence.room and not turn:  # alone, and its match is too scattered for the pool
                sequence.request.cold = True
                self._preempt()
                continue
            spare = self._tokens_left(step) // 2 if self._shares(sequence) else 0
            if not sequence.ending and not self._advance(sequence, step, spare):
                if not spare:
                    break
                sharing.append(sequence)
            turn += 1
        for sequence in sharing:  # takes back what the others did not need
            self._advance(sequence, step, 0)
        return step

    def can_plan_ahead(self) -> bool:
        """Whether the next step can be planned before this one's tokens are known: no request may be preempted."""
        return self.cache.pages.unpinned > self.limits.tokens // PAGE + self.limits.requests

    def finish_step(self) -> None:
        for sequence in self.running:
            sequence.release_dropped()

    def remove(self, sequence: Sequence) -> None:
        sequence.release()
        self.running.remove(sequence)

    def remove_cancelled(self) -> None:
        for sequence in [sequence for sequence in self.running if sequence.request.future.cancelled()]:
            self.remove(sequence)
            sequence.request.settle(None)
        if gone := {request for request in self.waiting if request.future.cancelled()}:
            self.waiting = deque(request for request in self.waiting if request not in gone)
            for request in gone:
                request.settle(None)

    def retry(self, requests: list[Request], cause: Exception, alone: bool) -> None:
        """Queue the requests of a step that failed. Only one that ran `alone`, and on probation, is given up."""
        if suspect := next((request for request in requests if request.probation), None):
            others = [request for request in requests if request is not suspect]
            if alone and suspect is requests[0]:
                suspect.settle(cause)
                requests = others
            else:
                requests = [suspect, *others]  # so that it runs alone next
        for request in requests:
            request.probation = _PROBATION
        self.waiting.extend(requests)

    def _tokens_left(self, step: Step) -> int:
        """How many more tokens the step can take, as one segment."""
        plan, limits = step.plan, self.limits
        if plan.slice_count > limits.slices:
            return 0
        return min(limits.tokens - len(plan.slots), (limits.tiles - len(plan.tiles)) * TILE)

    def _shares(self, sequence: Sequence) -> bool:
        """Whether this is a prefill that must leave part of the step to those behind it."""
        if sequence is not self.running[-1]:
            return sequence.prefilling
        return bool(self.waiting) and sequence.prefill_left > _LONG_STEPS * self.limits.tokens

    def _advance(self, sequence: Sequence, step: Step, spare: int) -> bool:
        """Plan as much of the sequence as leaves `spare` tokens. Gives whether that reaches its next token."""
        while (most := min(self._tokens_left(step) - spare, sequence.room)) > 0:
            start, prefilling = sequence.next_index, sequence.prefilling
            ids = sequence.place(most, step.plan)
            step.token_ids += ids
            step.indices += range(start, start + len(ids))
            if prefilling:
                self.totals.tokens["computed"] += len(ids)
            if not sequence.prefilling:
                sequence.row = len(step.sampled)
                step.sampled.append((sequence, len(step.token_ids) - 1))
                return True
        return False

    def _preempt(self) -> None:
        """Send the youngest back to wait. What it computed stays cached until its pages are needed."""
        self.waiting.appendleft(self.running[-1].request)
        self.remove(self.running[-1])
        self.totals.preemptions += 1

    def _admit(self, sharing: list[Sequence]) -> bool:
        """Start the next request, if there are pages for its whole prefill and for the rest of those `sharing`."""
        # Those on probation join one at a time, so that if a step fails again, the newest is the likely cause.
        if len(self.running) == self.limits.requests or (self.running and self.running[-1].request.probation):
            return False
        most_work = min((sequence.prefill_left // _SHORTER for sequence in sharing), default=math.inf)
        if not (request := next((request for request in self.waiting if request.work <= most_work), None)):
            return False
        owed = sum(max(0, sequence.request.peak_pages - len(sequence.pages)) for sequence in sharing)
        available = self.cache.pages.unpinned - owed if self.running else math.inf
        if available < request.pages_awaited:
            return False
        end = trie.enter(self.cache.root, request.history(), request.salt)
        tickets = trie.read(end)
        restore = self._match(request, tickets)
        if request.work > most_work or available < request.pages_awaited:
            trie.leave(end)
            return False
        if not request.tokens:
            np.maximum(request.fates, restore.fates, out=request.fates)
        self.totals.tokens.update(dict(zip(TOKEN_KINDS[:COMPUTED], np.bincount(restore.fates).tolist(), strict=False)))
        self.totals.restores += restore.rebuilds
        self.running.append(Sequence(request, self.cache, end, tickets, restore))
        self.waiting.remove(request)
        return True

    def _match(self, request: Request, tickets: Tickets) -> Restore:
        """Plan the prefill, and note on the request what it takes. A cold start blanks the tickets."""
        pages, dropped_at = self.cache.pages, request.timeline.dropped_at(len(tickets))
        if request.cold:
            tickets[:] = UNWRITTEN
        restore = plan_restore(request.timeline, dropped_at, tickets, pages.valid(tickets))
        request.work = len(restore.queries)
        request.peak_pages = peak_pages(restore.queries, dropped_at, restore.pages.values())
        if request.peak_pages > pages.count and not request.cold:
            request.cold = True
            return self._match(request, tickets)
        unshared = [until for page, until in restore.pages.items() if not pages.pins[page]]
        # A page to spare for each running request, or the next few tokens would preempt this one.
        request.pages_awaited = peak_pages(restore.queries, dropped_at, unshared) + len(self.running)
        # A warm request would rather wait than evict what those behind it have come back for, since each of them would
        # then evict the next. A cold one must evict something in any case.
        awaited = self._awaited_pages() - restore.pages.keys()
        request.pages_awaited += len(awaited) if unshared else 0
        return restore

    def _awaited_pages(self) -> set[int]:
        """The unpinned pages of the idle conversations that the next few waiting requests continue."""
        idle, pins, awaited = self.cache.idle, self.cache.pages.pins, set[int]()
        for request in islice(self.waiting, 1, 1 + self.limits.requests):
            if request.continues is None:
                request.continues = self.cache.touch(request.prompt, request.salt)
            awaited.update(*(idle[node].pages for node in request.continues if node in idle))
        return {page for page in awaited if not pins[page]}
