"""`CachePolicy`: which operations a conversation gets. It runs alike in a client and in the server."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

from akvjax.agent import spelling
from akvjax.agent.cache_tools import LABEL, CacheTool
from akvjax.agent.context import Context, Measure, result_flags
from akvjax.agent.parts import EachResult, KeepResults, PositionAbove, Selector, Trigger
from akvjax.chat.messages import Json, Message, read_messages
from akvjax.chat.operations import MessageOperation
from akvjax.errors import InputError

_EACH_RESULT, _LATEST_12, _NEAR_THE_LIMIT = EachResult(), KeepResults(12), PositionAbove()


@dataclass(frozen=True)
class CachePolicy:
    """After each message: if `trigger` holds, drop what `selector` gives; then, if `reposition` holds, repos.

    That makes at most one operation, which fires after that message, so no turn changes what was cached before it. A
    result that the model has not yet replied to is never dropped. The default is the paper's rolling drop.
    """

    trigger: Trigger = _EACH_RESULT
    selector: Selector = _LATEST_12
    reposition: Trigger = _NEAR_THE_LIMIT
    """Asked only while drops have left a gap. A repos that the model asks a cache tool for happens in any case."""
    roles: Sequence[str] = ("tool",)
    """Those of the messages that hold results. The first user message is the task, and never one."""

    def __post_init__(self) -> None:
        for name in "trigger", "selector", "reposition":
            if not callable(part := getattr(self, name)) or isinstance(part, type):
                raise InputError(
                    f"{name} is {part!r:.80}. Give a function of a Context, such as KeepTurns(4).", param=name
                )
        roles = self.roles if isinstance(self.roles, list | tuple) else ()
        if not roles or any(role not in ("tool", "user") for role in roles):
            raise InputError(f'roles is {self.roles!r:.80}. Give a list of "tool", "user" or both.', param="roles")
        object.__setattr__(self, "roles", tuple(dict.fromkeys(roles)))

    @classmethod
    def from_json(cls, value: Any) -> Self:
        """From a request's `cache_policy`, or the text of `--cache-policy`."""
        return spelling.read(value, cls)

    def to_json(self) -> Json:
        """As a request's `cache_policy`. Its parts must be the built-in ones."""
        return spelling.write(self)

    def operations(
        self, messages: Sequence[Any], spans: Sequence[range] | None = None, position_limit: int | None = None
    ) -> list[MessageOperation]:
        """The `cache` field for these messages. Parts that count tokens need their `spans` and the model's limit."""
        return self.decide(read_messages(messages), None if spans is None else Measure(spans, position_limit))

    def decide(
        self,
        messages: list[Message],
        measure: Measure | None,
        earlier: Sequence[MessageOperation] = (),
        settled: int = 0,
    ) -> list[MessageOperation]:
        """All operations, where the first `settled` messages have had theirs: `earlier`."""
        operations = list(earlier)
        for context in self._walk(messages, measure, earlier):
            if context.now >= settled:
                drop = self._select(context) if self.trigger(context) else []
                operation: MessageOperation = {"after": context.now, "drop": drop, "reposition": False}
                context.apply(operation)
                asked = context.repos_requested and not context.requested
                if context.has_gap and (asked or self.reposition(context)):
                    operation["reposition"] = True
                    context.apply(operation | {"drop": []})
                operations += [operation] * bool(drop or operation["reposition"])
        return operations

    def prepare(self, messages: list[Message], tools: list[Json]) -> tuple[list[Message], list[Json]]:
        """The messages and tools that the model gets. A cache tool adds itself, and labels the results."""
        if not isinstance(tool := self.selector, CacheTool):
            return messages, tools
        read = read_messages(messages)
        labelled = [
            messages[index] | {"content": LABEL.format(index) + read[index]["content"]}
            if is_result
            else messages[index]
            for index, is_result in enumerate(result_flags(read, self.roles))
        ]
        offered = any(other["function"]["name"] == tool.name for other in tools)
        return labelled, tools if offered else [*tools, tool.schema]

    def answer(self, messages: list[Message], operations: Sequence[MessageOperation], call: Json) -> str | None:
        """The result of a call in the last assistant message, if it is the cache tool's to answer."""
        if not isinstance(self.selector, CacheTool):
            return None
        *_, context = self._walk(messages, None, operations)
        return self.selector.answer(context, call)

    def _walk(
        self, messages: list[Message], measure: Measure | None, earlier: Sequence[MessageOperation]
    ) -> Iterator[Context]:
        """The context after each message."""
        context = Context(messages, self.roles, measure)
        fired = {operation["after"]: operation for operation in earlier}
        for index in range(len(messages)):
            context.advance()
            if isinstance(self.selector, CacheTool):
                self.selector.observe(context)
            if index in fired:
                context.apply(fired[index])
            yield context

    def _select(self, context: Context) -> list[int]:
        chosen = list(self.selector(context))
        for index in chosen:
            if isinstance(index, bool) or not isinstance(index, Integral) or not 0 <= int(index) <= context.now:
                problem = f"The selector gave {index!r:.80} after message {context.now}. Give indices from 0 to that."
                raise InputError(problem, param="cache_policy")
        return sorted(index for index in set(map(int, chosen)) - context.dropped if not context.is_unread(index))
