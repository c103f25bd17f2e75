"""The paper's baselines, which edit the text. Each keeps as long a prefix as it can, since that is what is cached."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from akvjax.agent.context import Context
from akvjax.agent.steps import Steps
from akvjax.agent.transcript import Transcript
from akvjax.chat.messages import Message, plain, read_messages
from akvjax.errors import InputError, require_number

Write = Callable[[list[Message]], Steps[str]]
"""Has the model reply to these messages in words."""

_INSTRUCTION = (
    "Your context is nearly full. Write a summary from which you can finish the task: what you have found, with exact "
    "names and values, what you have tried that failed, and what is left to do. Call no tools."
)
CHARACTERS_A_TOKEN = 4


@dataclass(frozen=True)
class FullContext:
    """Sends everything."""

    def edit(self, transcript: Transcript, write: Write) -> Steps[list[Message]]:
        """The messages to send."""
        yield from ()
        return self.apply(transcript.messages)

    def apply(self, messages: list[Message]) -> list[Message]:
        return list(messages)


@dataclass(frozen=True)
class Trim(FullContext):
    """Keeps the latest `keep` turns whole. Older ones lose their results, or with `target="both"`, are removed.

    Each trim makes the server compute all later text again, so `every` lets that many turns pile up first.
    """

    keep: int = 12
    target: Literal["results", "both"] = "results"
    every: int = 1
    placeholder: str = "[removed]"
    roles: Sequence[str] = ("tool",)

    def __post_init__(self) -> None:
        require_number("keep", self.keep, 1, math.inf)
        require_number("every", self.every, 1, math.inf)
        if self.target not in ("results", "both"):
            raise InputError(f"target is {self.target!r:.80}. Use results or both.", param="target")

    def apply(self, messages: list[Message]) -> list[Message]:
        context = Context(messages := list(map(plain, messages)), self.roles, None)
        for _ in messages:
            context.advance()
        old = self.trimmed(context)
        if self.target == "results":
            return [m | {"content": self.placeholder} if index in old else m for index, m in enumerate(messages)]
        return [message for index, message in enumerate(messages) if index not in old]

    def trimmed(self, context: Context) -> set[int]:
        """The messages that are replaced or removed."""
        old = set(context.until_turn((context.turn - self.keep) // self.every * self.every, self.target))
        if self.target == "results":
            return old
        # An answer, which no result follows, stays with the question that it answers.
        return {index for index in old if context.messages[index]["role"] != "assistant" or index + 1 in old}


@dataclass(frozen=True)
class Summarise(FullContext):
    """Past `at` tokens, the model's own summary replaces all but the task and the latest `keep` assistant messages on.

    The summary is asked for at the end of the same prompt, so that nearly all of that request is a cache hit.
    """

    at: int = 48_000
    keep: int = 1
    instruction: str = _INSTRUCTION

    def __post_init__(self) -> None:
        require_number("at", self.at, 1, math.inf)
        require_number("keep", self.keep, 1, math.inf)

    def edit(self, transcript: Transcript, write: Write) -> Steps[list[Message]]:
        replies = [index for index, message in enumerate(transcript.messages) if message["role"] == "assistant"]
        fresh = len(replies) > self.keep and replies[-self.keep] > transcript.summarised
        if fresh and _prompt_tokens(transcript, replies[-1]) > self.at:
            summary = yield from write([*_summarised(transcript), {"role": "user", "content": self.instruction}])
            if summary.strip():  # or all that it was to replace would be lost
                transcript.summary, transcript.summarised = summary, replies[-self.keep]
        return _summarised(transcript)


def _prompt_tokens(transcript: Transcript, last_reply: int) -> float:
    """The server's count up to the last reply, and an estimate for the messages since."""
    since = transcript.messages[last_reply + 1 :] if transcript.tokens else _summarised(transcript)
    return transcript.tokens + len(json.dumps(since, ensure_ascii=False)) / CHARACTERS_A_TOKEN


def _summarised(transcript: Transcript) -> list[Message]:
    messages = transcript.messages
    if not transcript.summarised:
        return list(messages)
    head = messages[: next(index for index, message in enumerate(messages) if message["role"] == "assistant")]
    task = read_messages(head[-1:] or [{"role": "user", "content": ""}])[0]
    task["content"] += f"\n\nYour summary of the work so far:\n{transcript.summary}"
    asked = [message for message in messages[len(head) : transcript.summarised] if message["role"] == "user"]
    if asked:  # it may be a new task
        task["content"] += f"\n\nThe latest message that it covers, in full:\n{read_messages(asked[-1:])[0]['content']}"
    return [*head[:-1], task, *messages[transcript.summarised :]]
