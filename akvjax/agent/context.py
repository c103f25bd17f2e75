"""`Context`: a conversation as a policy sees it, just after one message."""

import json
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from heapq import heappop, heappush, merge
from itertools import islice
from typing import Literal, NamedTuple, Protocol, get_args

from akvjax.chat.messages import Json, Message, calls_answered
from akvjax.chat.operations import MessageOperation, droppable
from akvjax.errors import InputError

Target = Literal["results", "assistant", "both"]
_TARGETS = get_args(Target)


class Measure(NamedTuple):
    """What token-based policies go by."""

    spans: Sequence[range]
    """The tokens of each message."""
    position_limit: int | None


class NotMeasuredError(InputError):
    """A policy asked about tokens where it was given no `Measure`."""


def require_target(target: object) -> None:
    if target not in _TARGETS:
        raise InputError(f"target is {target!r:.80}. Use {', '.join(_TARGETS)}.", param="target")


def result_flags(messages: Sequence[Message], roles: Sequence[str]) -> list[bool]:
    """Which messages are results: those in one of these roles, other than the task."""
    task = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    return [message["role"] in roles and index != task for index, message in enumerate(messages)]


class Scheduled(Protocol):
    """A hashable selector that knows of each message when it is to go."""

    def schedule(self, context: "Context", index: int) -> Iterable[tuple[int, int]]:
        """Given a new result or assistant's message: pairs of a turn, and a message that is due from that turn on."""
        ...


@dataclass
class _Agenda:
    seen: int = 0
    later: list[tuple[int, int]] = field(default_factory=list)  # a heap
    due: list[int] = field(default_factory=list)  # sorted


class Context:
    """Messages go by their index."""

    def __init__(self, conversation: list[Message], roles: Sequence[str], measure: Measure | None) -> None:
        self._conversation, self._measure = conversation, measure
        self._is_result = result_flags(conversation, roles)
        self._turns: list[int] = []
        self._replied = -1  # the last assistant message
        self._before_repos, self._dropped_tokens = 0, 0
        self._assistant: list[int] = []
        self._agendas: dict[Scheduled, _Agenda] = defaultdict(_Agenda)
        self.messages: list[Message] = []
        """Those so far. Content is a string, and the arguments of calls are parsed."""
        self.results: list[int] = []
        """The results that have not been dropped, oldest first."""
        self.dropped: set[int] = set()
        self.turn = 0
        """How many turns have had a result. A turn is an assistant's message with all of its results."""
        self.has_gap = False
        """Whether anything has been dropped since the last repos."""
        self.requested: set[int] = set()
        """The results that the model has asked a cache tool to drop, and that are still there."""
        self.repos_requested = False
        self.notes: dict[str, str] = {}
        """The answers that a cache tool keeps for repeats of calls."""

    @property
    def now(self) -> int:
        """The newest message. An operation fires after it."""
        return len(self.messages) - 1

    @property
    def is_result(self) -> bool:
        return self._is_result[self.now]

    @property
    def ends_turn(self) -> bool:
        return self.is_result and not any(self._is_result[self.now + 1 : self.now + 2])

    @property
    def active_tokens(self) -> int:
        return self._measured.spans[self.now].stop - self._dropped_tokens

    @property
    def next_position(self) -> int:
        return self._measured.spans[self.now].stop - self._before_repos

    @property
    def position_limit(self) -> int:
        if not (limit := self._measured.position_limit):
            raise InputError("The model's position limit is not known. Give it, or give PositionAbove a position.")
        return limit

    def tokens(self, index: int) -> int:
        """How many tokens dropping this message frees."""
        return len(droppable(self._measured.spans[index]))

    def turn_of(self, index: int) -> int:
        """The turn that a message belongs to, from 1."""
        return self._turns[index]

    def call_of(self, index: int) -> Json | None:
        """The `name` and `arguments` of the call that this result answers."""
        return self._calls[index]["function"] if index in self._calls else None

    def candidates(self, target: Target = "results") -> Iterator[int]:
        """The messages of this kind that are still there and come before the model's last reply, oldest first."""
        return self._before(self._replied, target)

    def until_turn(self, turn: int, target: Target = "results") -> Iterator[int]:
        """The candidates that belong to this turn or an earlier one."""
        return self._before(min(self._replied, bisect_right(self._turns, turn)), target)

    def due(self, selector: Scheduled) -> list[int]:
        """The candidates whose turn has come. The selector sees each message once, so those that stay cost nothing."""
        agenda = self._agendas[selector]
        for index in range(agenda.seen, len(self.messages)):
            if self._is_target(index):
                for entry in selector.schedule(self, index):
                    heappush(agenda.later, entry)
        agenda.seen = len(self.messages)
        while agenda.later and agenda.later[0][0] <= self.turn:
            insort(agenda.due, heappop(agenda.later)[1])
        read = bisect_left(agenda.due, self._replied)
        agenda.due[:read] = due = sorted(set(agenda.due[:read]) - self.dropped)
        return due

    def repeated_by(self, index: int) -> int | None:
        """The last result or assistant's message before this one with the same role, text and calls."""
        return self._repeated.get(index)

    def is_repeated(self, index: int) -> bool:
        """Whether a later message so far has the same role, text and calls."""
        return self._repeats[index] <= self.now

    def is_candidate(self, index: int) -> bool:
        """Whether this is one of `candidates("results")`."""
        return 0 <= index < self._replied and self._is_result[index] and index not in self.dropped

    def is_unread(self, index: int) -> bool:
        """Whether this is a result that the model has not yet replied to."""
        return self._is_result[index] and index > self._replied

    def advance(self) -> None:
        """Move on to the next message."""
        self.messages.append(self._conversation[now := len(self.messages)])
        if is_result := self._is_result[now]:
            self.turn += not (now and self._is_result[now - 1])
            self.results.append(now)
        elif self.messages[now]["role"] == "assistant":
            self._replied = now
            self._assistant.append(now)
        self._turns.append(self.turn + (not is_result))

    def apply(self, operation: MessageOperation) -> None:
        for index in operation["drop"]:
            kind = self.results if self._is_result[index] else self._assistant
            if kind[(at := bisect_left(kind, index)) : at + 1] == [index]:
                del kind[at]
            self.requested.discard(index)
            self.dropped.add(index)
            self._dropped_tokens += self.tokens(index) if self._measure else 0
        self.has_gap = (self.has_gap or bool(operation["drop"])) and not operation["reposition"]
        if operation["reposition"]:
            self._before_repos = self._dropped_tokens
            self.repos_requested &= bool(self.requested)

    def _is_target(self, index: int) -> bool:
        return self._is_result[index] or self._conversation[index]["role"] == "assistant"

    def _before(self, stop: int, target: Target) -> Iterator[int]:
        require_target(target)
        if target == "both":
            return merge(self._before(stop, "results"), self._before(stop, "assistant"))
        kind = self.results if target == "results" else self._assistant
        return islice(kind, bisect_left(kind, stop))

    @cached_property
    def _calls(self) -> dict[int, Json]:
        return calls_answered(self._conversation)

    @cached_property
    def _repeats(self) -> list[int]:
        """For each message, the next one like it, or else the conversation's length."""
        repeats, latest = [len(self._conversation)] * len(self._conversation), dict[tuple[str, ...], int]()
        for index, message in enumerate(self._conversation):
            calls = json.dumps([call["function"] for call in message.get("tool_calls", ())])
            if (key := (message["role"], message["content"], message.get("reasoning_content", ""), calls)) in latest:
                repeats[latest[key]] = index
            latest[key] = index
        return repeats

    @cached_property
    def _repeated(self) -> dict[int, int]:
        return {later: earlier for earlier, later in enumerate(self._repeats) if self._is_target(earlier)}

    @property
    def _measured(self) -> Measure:
        if self._measure is None:
            raise NotMeasuredError("This policy counts tokens. Give it the messages' spans and the position limit.")
        return self._measure
