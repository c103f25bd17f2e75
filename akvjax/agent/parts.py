"""The triggers and selectors that policies are made of. Any function of a `Context` can stand in for one."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from akvjax.agent.context import Context, Target, require_target
from akvjax.errors import InputError, require_number

Trigger = Callable[[Context], bool]
"""Whether to act after the newest message: to drop, or as a reposition rule, to repos."""
Selector = Callable[[Context], Iterable[int]]
"""The messages to drop."""


@dataclass(frozen=True)
class EachResult:
    def __call__(self, context: Context) -> bool:
        return context.is_result


@dataclass(frozen=True)
class EveryTurns:
    """At the end of every so many turns."""

    turns: int = 1

    def __post_init__(self) -> None:
        require_number("turns", self.turns, 1, math.inf)

    def __call__(self, context: Context) -> bool:
        return context.ends_turn and context.turn % self.turns == 0


@dataclass(frozen=True)
class TokensAbove:
    """Once the active cache is larger than this."""

    tokens: int

    def __post_init__(self) -> None:
        require_number("tokens", self.tokens, 0, math.inf)

    def __call__(self, context: Context) -> bool:
        return context.active_tokens > self.tokens


@dataclass(frozen=True)
class PositionAbove:
    """Once the next position passes this, or by default 75% of the model's limit."""

    position: int | None = None

    def __post_init__(self) -> None:
        require_number("position", 0 if self.position is None else self.position, 0, math.inf)

    def __call__(self, context: Context) -> bool:
        return context.next_position > (0.75 * context.position_limit if self.position is None else self.position)


@dataclass(frozen=True)
class ModelAsks:
    """Once the model has asked a cache tool for a drop."""

    def __call__(self, context: Context) -> bool:
        return bool(context.requested)


@dataclass(frozen=True)
class Never:
    def __call__(self, context: Context) -> bool:
        return False


@dataclass(frozen=True)
class KeepResults:
    """All results but the latest `keep`."""

    keep: int = 12

    def __post_init__(self) -> None:
        require_number("keep", self.keep, 0, math.inf)

    def __call__(self, context: Context) -> Iterator[int]:
        return islice(context.candidates(), max(len(context.results) - self.keep, 0))


@dataclass(frozen=True)
class KeepTurns:
    """The targets of all turns but the latest `keep`."""

    keep: int = 12
    target: Target = "results"

    def __post_init__(self) -> None:
        require_number("keep", self.keep, 0, math.inf)
        require_target(self.target)

    def __call__(self, context: Context) -> Iterator[int]:
        return context.until_turn(context.turn - self.keep, self.target)


@dataclass(frozen=True)
class KeepTokens:
    """The oldest targets, until the active cache is no larger than `tokens`."""

    tokens: int
    target: Target = "results"

    def __post_init__(self) -> None:
        require_number("tokens", self.tokens, 0, math.inf)
        require_target(self.target)

    def __call__(self, context: Context) -> Iterator[int]:
        excess = context.active_tokens - self.tokens
        for index in context.candidates(self.target):
            if excess <= 0:
                return
            excess -= context.tokens(index)
            yield index


@dataclass(frozen=True)
class KeepReads:
    """Each message whose tokens times its age in turns pass its kind's allowance, so that long ones go first.

    A kind with no allowance stays, as do the latest `keep` turns. With `repeats`, one that comes again goes too.
    """

    results: int | None = None
    assistant: int | None = None
    keep: int = 1
    repeats: bool = False

    def __post_init__(self) -> None:
        for name in "results", "assistant", "keep":
            if (value := getattr(self, name)) is not None or name == "keep":
                require_number(name, value, 0, math.inf)
        if not isinstance(self.repeats, bool):
            raise InputError(f"repeats is {self.repeats!r:.80}. Give true or false.", param="repeats")

    def __call__(self, context: Context) -> list[int]:
        return context.due(self)

    def schedule(self, context: Context, index: int) -> Iterator[tuple[int, int]]:
        """A message is due once its age is too great, and makes due the one that it repeats."""
        born = context.turn_of(index)
        allowance = self.assistant if context.messages[index]["role"] == "assistant" else self.results
        if allowance is not None and (tokens := context.tokens(index)):
            yield born + max(self.keep, allowance // tokens + 1), index
        if self.repeats and (earlier := context.repeated_by(index)) is not None:
            yield context.turn_of(earlier) + self.keep, earlier
