"""Which tokens each step computes: continuous batching, chunked prefill, admission and preemption."""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from akvjax.attention.plan import PAGE, TILE, PlanBuilder
from akvjax.serving import trie
from akvjax.serving.pages import UNWRITTEN
from akvjax.serving.prefixes import PrefixCache
from akvjax.serving.restore import peak_pages, plan_restore
from akvjax.serving.sequence import Request, Sequence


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
    """Requests run in the order they came. One is admitted only when all before it are fully planned, so at most the
    youngest is prefilling, and it takes what the others' decoding leaves of a step."""

    def __init__(self, page_count: int, limits: Limits) -> None:
        self.cache, self.limits = PrefixCache(page_count), limits
        self.waiting: deque[Request] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0

    def plan_step(self) -> Step:
        """Plan the next step. It is empty only if there is nothing to do."""
        step, turn = Step(), 0
        while self._tokens_left(step) and (turn < len(self.running) or self._admit()):
            sequence = self.running[turn]
            while not sequence.room and self.running[-1] is not sequence:
                self._preempt()
            if not sequence.room and not turn:  # alone, and its match is too scattered for the pool
                sequence.request.cold = True
                self._preempt()
            elif sequence.ending or self._advance(sequence, step):
                turn += 1
            else:
                break
        return step

    def can_plan_ahead(self) -> bool:
        """Whether the next step can be planned before this one's tokens are known: no request may be preempted."""
        return self.cache.pages.unpinned > self.limits.tokens // PAGE + self.limits.requests

    def finish_step(self) -> None:
        for sequence in self.running:
            sequence.release_dropped()

    def remove(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.release()

    def _tokens_left(self, step: Step) -> int:
        """How many more tokens the step can take, as one segment."""
        plan, limits = step.plan, self.limits
        if plan.slice_count > limits.slices:
            return 0
        return min(limits.tokens - len(plan.slots), (limits.tiles - len(plan.tiles)) * TILE)

    def _advance(self, sequence: Sequence, step: Step) -> bool:
        """Plan as much of the sequence as fits. Gives whether that reaches its next token."""
        while most := min(self._tokens_left(step), sequence.room):
            start = sequence.next_index
            ids = sequence.place(most, step.plan)
            step.token_ids += ids
            step.indices += range(start, start + len(ids))
            if not sequence.prefilling:
                sequence.row = len(step.sampled)
                step.sampled.append((sequence, len(step.token_ids) - 1))
                return True
        return False

    def _preempt(self) -> None:
        """Send the youngest back to wait. What it computed stays cached until its pages are needed."""
        self.waiting.appendleft(self.running[-1].request)
        self.remove(self.running[-1])
        self.preemptions += 1

    def _admit(self) -> bool:
        """Start the first waiting request, if there are pages for its whole prefill."""
        pages = self.cache.pages
        while self.waiting and self.waiting[0].future.cancelled():
            self.waiting.popleft().settle(None)
        if not self.waiting or len(self.running) == self.limits.requests:
            return False
        request = self.waiting[0]
        if self.running and pages.unpinned < request.pages_awaited:
            return False
        history = request.history()
        end, dropped_at = trie.enter(self.cache.root, history), request.timeline.dropped_at(len(history))
        tickets = trie.read(end)
        restore = plan_restore(request.timeline, dropped_at, tickets, pages.valid(tickets))
        request.cold |= peak_pages(restore.queries, dropped_at, restore.pages.values()) > pages.count
        if request.cold:
            tickets[:] = UNWRITTEN
            restore = plan_restore(request.timeline, dropped_at, tickets, pages.valid(tickets))
        unshared = [until for page, until in restore.pages.items() if not pages.pins[page]]
        # A page to spare for each running request, or the next few tokens would preempt this one.
        request.pages_awaited = peak_pages(restore.queries, dropped_at, unshared) + len(self.running)
        # A warm request would rather wait than evict what those behind it have come back for, since each of them would
        # then evict the next. A cold one must evict something in any case.
        awaited = self._awaited_pages() - restore.pages.keys()
        request.pages_awaited += len(awaited) if unshared else 0
        if self.running and pages.unpinned < request.pages_awaited:
            trie.leave(end)
            return False
        if not request.tokens:
            np.maximum(request.fates, restore.fates, out=request.fates)
        self.running.append(Sequence(self.waiting.popleft(), self.cache, end, tickets, restore))
        return True

    def _awaited_pages(self) -> set[int]:
        """The unpinned pages of the idle conversations that the next few waiting requests continue."""
        idle, pins, awaited = self.cache.idle, self.cache.pages.pins, set[int]()
        for request in islice(self.waiting, 1, 1 + self.limits.requests):
            if request.continues is None:
                request.continues = self.cache.touch(request.prompt)
            awaited.update(*(idle[node].pages for node in request.continues if node in idle))
        return {page for page in awaited if not pins[page]}
