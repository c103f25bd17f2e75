"""The usage that a server would report for each request of a trajectory, worked out with no model.

The cache starts empty for each trajectory, and loses nothing.
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from akvjax.agent import steps
from akvjax.agent.baselines import FullContext, Summarise, Trim
from akvjax.agent.context import Context
from akvjax.agent.conversation import Policy
from akvjax.agent.cost import Cost, Prices, cost
from akvjax.agent.policy import CachePolicy
from akvjax.agent.transcript import Transcript
from akvjax.cache.timeline import Timeline
from akvjax.chat.messages import Message
from akvjax.chat.operations import MessageOperation, droppable
from akvjax.errors import InputError
from akvjax.study.tokenised import Tokenised, shared_tokens

Column = Int[np.ndarray, "request"]


class Requests(NamedTuple):
    """Counts of tokens, for each request in turn. The first four are disjoint, and add up to its prompt."""

    computed: Column
    cached: Column
    repos: Column
    drop_skipped: Column
    completion: Column
    active: Column
    """At the end of the prompt."""
    next_position: Column
    peak_position: Column
    """How many positions the request needs, with its reply."""
    turn: Column
    """Which reply it is for, from 1. A request for a summary shares that with the next."""

    @property
    def read(self) -> Column:
        """From the cache, moved or not."""
        return self.cached + self.repos

    @property
    def prompt(self) -> Column:
        return self.computed + self.read + self.drop_skipped

    def cost(self, prices: Prices | str) -> Cost:
        details = {f"{name}_tokens": int(getattr(self, name).sum()) for name in ("cached", "repos", "drop_skipped")}
        totals = {"prompt_tokens": int(self.prompt.sum()), "completion_tokens": int(self.completion.sum())}
        return cost(totals | {"prompt_tokens_details": details}, prices)


class _Sent(NamedTuple):
    """Tokens as bytes, which are joined and compared at the speed of memory."""

    turn: int
    prompt: bytes
    reply: bytes


class Ledger:
    """With `cached_replies` the server wrote each reply, so it has their entries. Otherwise they are new input."""

    def __init__(self, tokens: Tokenised, position_limit: int | None, cached_replies: bool = False) -> None:
        self._tokens, self._position_limit, self._cached_replies = tokens, position_limit, cached_replies
        self._ids, self._opening = tokens.ids.tobytes(), tokens.opening.tobytes()
        self._replies = [_cut(self._ids, span) for span in tokens.written]

    def requests(self, policy: Policy, summary_tokens: int = 500) -> Requests:
        if isinstance(policy, CachePolicy):
            return self.with_operations(self._tokens.operations(policy, self._position_limit))
        if isinstance(policy, Trim):
            # With results replaced, an older prompt never shares more than the latest. Without whole turns, it can.
            return self._count(self._trimmed(self._tokens.trajectory.fit(policy)), forgets=policy.target == "results")
        if isinstance(policy, Summarise):
            return self._count(self._summarised(policy, summary_tokens))
        if type(policy) is not FullContext:
            raise InputError(f"A {type(policy).__name__} cannot be worked out. Measure it with akvjax eval.")
        return self._full

    def with_operations(self, operations: list[MessageOperation]) -> Requests:
        """Operations fire after new messages, so each request matches just as much as it would with none."""
        full, spans, last = self._full, self._tokens.spans, np.array(self._tokens.replies) - 1
        freed, moves = np.zeros(len(spans), int), np.zeros(len(spans), bool)
        for operation in operations:
            freed[operation["after"]] = sum(len(droppable(spans[index])) for index in operation["drop"])
            moves[operation["after"]] = operation["reposition"]
        gone = freed.cumsum()
        squeezed = np.maximum.accumulate(gone * moves)
        peaks = np.maximum.accumulate([span.stop for span in spans] - np.append(0, squeezed[:-1]))
        skipped, moved, position = np.append(0, gone[last[:-1]]), np.zeros_like(last), full.active - squeezed[last]
        if moves.any():
            timeline = Timeline(self._tokens.history(operations))
            for request in np.flatnonzero(np.diff(moves.cumsum()[last], prepend=0)):
                moved[request] = np.count_nonzero(timeline.moved(full.cached[request], full.active[request]))
        return full._replace(
            cached=full.cached - skipped - moved,
            repos=moved,
            drop_skipped=skipped,
            active=full.active - gone[last],
            next_position=position,
            peak_position=np.maximum(peaks[last], position + full.completion),
        )

    def request(self, reply: int) -> bytes:
        """The prompt that this message answers, with full context."""
        return self._ids[: 4 * self._tokens.spans[reply].start] + self._opening

    @cached_property
    def _full(self) -> Requests:
        """Each prompt repeats the last one's messages, so only what follows those is compared."""
        starts = [self._tokens.spans[reply].start for reply in self._tokens.replies]
        lengths, cached = np.array(starts) + len(self._opening) // 4, [0]
        for (start, stop), reply in zip(pairwise(starts), self._replies, strict=False):
            ending = self._opening + reply * self._cached_replies
            cached.append(start + shared_tokens(_cut(self._ids, range(start, stop)), ending))
        return _unedited(
            lengths, np.array(cached), np.array(list(map(len, self._tokens.written))), np.arange(len(starts)) + 1
        )

    def _count(self, requests: Iterator[_Sent], forgets: bool = False) -> Requests:
        """Of sorted prompts, the one that shares most with a new one is next to its place."""
        seen, rows = list[bytes](), []
        for turn, prompt, reply in requests:
            place, length = bisect_left(seen, prompt), len(prompt) // 4
            shared = max((shared_tokens(prompt, other) for other in seen[max(place - 1, 0) : place + 1]), default=0)
            rows.append((length, min(shared, length - 1), len(reply) // 4, turn))
            kept = prompt + reply * self._cached_replies
            seen = [] if forgets else seen
            place = bisect_left(seen, kept)
            seen[place - bool(place and kept.startswith(seen[place - 1])) : place] = [kept]
        return _unedited(*np.array(rows).T)

    def _trimmed(self, trim: Trim) -> Iterator[_Sent]:
        tokens, context = self._tokens, Context(self._tokens.messages, trim.roles, None)
        ever, fresh = set[int](), []  # what is trimmed stays so
        for reply in tokens.replies:
            while context.now < reply - 1:
                context.advance()
            fresh.append(trim.trimmed(context) - ever)
            ever |= fresh[-1]
        blanks = [b""] * len(tokens.messages)
        if ever and trim.target == "results":
            blank, stop = {"content": trim.placeholder}, tokens.replies[bisect_left(tokens.replies, max(ever))]
            prompt = tokens.render([m | blank if at in ever else m for at, m in enumerate(tokens.messages[:stop])])
            blanks = [prompt.ids[span.start : span.stop].tobytes() for span in prompt.spans]
        preamble, blocks = self._ids[: 4 * tokens.spans[0].start], [_cut(self._ids, span) for span in tokens.spans]
        for turn, reply, old, written in zip(count(1), tokens.replies, fresh, self._replies, strict=False):
            for index in old:
                blocks[index] = blanks[index]
            yield _Sent(turn, b"".join([preamble, *blocks[:reply], self._opening]), written)

    def _summarised(self, summarise: Summarise, summary_tokens: int) -> Iterator[_Sent]:
        tokens, transcript, asked = self._tokens, Transcript(), list[_Sent]()

        def write(messages: list[Message]) -> steps.Steps[str]:
            yield from ()
            text = stand_in_summary(turn, summary_tokens)
            ids = tokens.template.tokenizer.encode(text, add_special_tokens=False).ids
            asked.append(_Sent(turn, tokens.render(messages).ids.tobytes(), np.array(ids, np.int32).tobytes()))
            return text

        head, resumed = b"", 0  # the edited start of the prompt, and the token from which the rest follows
        for turn, reply, written in zip(count(1), tokens.replies, self._replies, strict=False):
            transcript.messages, covered = tokens.messages[:reply], transcript.summarised
            messages = steps.run(summarise.edit(transcript, write))
            if transcript.summarised != covered:
                head, resumed = tokens.render(messages).ids.tobytes(), tokens.spans[reply].start
                head = head[: len(head) - len(self._opening)]
            prompt = head + _cut(self._ids, range(resumed, tokens.spans[reply].start)) + self._opening
            transcript.tokens = (len(prompt) + len(written)) // 4
            yield from (*asked, _Sent(turn, prompt, written))
            asked.clear()


def _unedited(lengths: Column, cached: Column, made: Column, turns: Column) -> Requests:
    """Of requests with no operations."""
    none = np.zeros_like(lengths)
    return Requests(lengths - cached, cached, none, none, made, lengths, lengths, lengths + made, turns)


def stand_in_summary(turn: int, tokens: int) -> str:
    """Text of about so many tokens, which like a real summary differs from the last one at its start."""
    return str(turn) + " a" * (tokens - 1)


def _cut(ids: bytes, span: range) -> bytes:
    return ids[4 * span.start : 4 * span.stop]
