"""The paper's deep-research workload as token ids, and the requests that each way of managing context makes of it."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Int

from akvjax.cache.history import History

Ids = Int[np.ndarray, "token"]


class Turn(NamedTuple):
    message: Ids
    result: Ids


class Conversation(NamedTuple):
    head: Ids
    """The system prompt, which all conversations share, and then the task."""
    turns: list[Turn]
    instruction: Ids
    """What asks for a summary."""


@dataclass(frozen=True)
class Workload:
    """Counts of tokens, at the paper's scale by default. A message's and a result's are means."""

    system: int = 2400
    task: int = 640
    message: int = 480
    result: int = 2560
    reply: int = 512
    """What each turn asks the model for."""
    summary_at: int = 48_000
    instruction: int = 64
    summary: int = 2048
    turns: int = 36
    keep: int = 12
    """The tool results that dropping and trimming leave."""
    seed: int = 0

    def scaled(self, scale: float) -> Self:
        counts = "system", "task", "message", "result", "reply", "summary_at", "instruction", "summary"
        return replace(self, **{name: max(1, round(getattr(self, name) * scale)) for name in counts})

    def conversation(self, vocab_size: int, script: int, *identity: int) -> Conversation:
        """Its lengths depend on the number of its `script` alone, and its tokens on its `identity` too."""
        shared, lengths, own = (
            np.random.default_rng([self.seed, *key]) for key in ([0], [1, script], [2, script, *identity])
        )

        def tokens(mean: int, sigma: float) -> Ids:
            return own.integers(vocab_size, size=max(1, round(mean * lengths.lognormal(-(sigma**2) / 2, sigma))))

        head = np.append(shared.integers(vocab_size, size=self.system), own.integers(vocab_size, size=self.task))
        turns = [Turn(tokens(self.message, 0.25), tokens(self.result, 0.5)) for _ in range(self.turns)]
        return Conversation(head, turns, shared.integers(vocab_size, size=self.instruction))


class Call(NamedTuple):
    """One request. A turn ends with the one call that is `useful`."""

    history: History
    max_tokens: int
    useful: bool = True


Calls = Generator[Call, list[int], None]
"""It is sent the tokens that each call generated. Replies are discarded, so that every mode has the same script."""
Mode = Callable[[Workload, Conversation], Calls]


def full(workload: Workload, conversation: Conversation) -> Calls:
    history = History().append(conversation.head)
    for turn in conversation.turns:
        history = history.append(np.concatenate(turn))
        yield Call(history, workload.reply)


def drop(workload: Workload, conversation: Conversation) -> Calls:
    """Everything, with a drop and a repos after each result past those that are kept."""
    history, results = History().append(conversation.head), []
    for turn in conversation.turns:
        history = history.append(np.concatenate(turn))
        results.append(range(len(history) - len(turn.result), len(history)))
        if len(results) > workload.keep:
            history = history.drop(results.pop(0)).repos()
        yield Call(history, workload.reply)


def trim(workload: Workload, conversation: Conversation) -> Calls:
    """Older results are emptied in the text. All before the one that was emptied last is still a cached prefix."""
    parts, results = [conversation.head], []
    for turn in conversation.turns:
        parts += turn
        results.append(len(parts) - 1)
        if len(results) > workload.keep:
            parts[results.pop(0)] = turn.result[:0]
        yield Call(History().append(np.concatenate(parts)), workload.reply)


def summary(workload: Workload, conversation: Conversation) -> Calls:
    """Past the threshold, the model's summary replaces all between the task and the latest turn.

    It is asked for at the end of the same prompt, so that only the latest turn and the instruction are computed.
    """
    history = head = History().append(conversation.head)
    for turn in conversation.turns:
        history = history.append(np.concatenate(turn))
        if len(history) > workload.summary_at:
            written = yield Call(history.append(conversation.instruction), workload.summary, useful=False)
            history = head.append(written).append(np.concatenate(turn))
        yield Call(history, workload.reply)


MODES: dict[str, Mode] = {"drop": drop, "summary": summary, "trim": trim, "full": full}
