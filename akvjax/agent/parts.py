"""The triggers and selectors that policies are made of. Any function of a `Context` can stand in for one."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import get_args

from akvjax.agent.context import Context, Target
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
        _require_target(self.target)

    def __call__(self, context: Context) -> Iterator[int]:
        last = context.turn - self.keep
        return takewhile(lambda index: context.turn_of(index) <= last, context.candidates(self.target))


@dataclass(frozen=True)
class KeepTokens:
    """The oldest targets, until the active cache is no larger than `tokens`."""

    tokens: int
    target: Target = "results"

    def __post_init__(self) -> None:
        require_number("tokens", self.tokens, 0, math.inf)
        _require_target(self.target)

    def __call__(self, context: Context) -> Iterator[int]:
        excess = context.active_tokens - self.tokens
        for index in context.candidates(self.target):
            if excess <= 0:
                return
            excess -= context.tokens(index)
            yield index


def _require_target(target: object) -> None:
    if target not in get_args(Target):
        raise InputError(f"target is {target!r:.80}. Use {', '.join(get_args(Target))}.", param="target")
