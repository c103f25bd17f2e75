"""`Workload`: the conversations that a benchmark plays. They are made up, in the paper's shape, or recorded."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from akvjax.agent.baselines import CHARACTERS_A_TOKEN
from akvjax.chat.messages import Message
from akvjax.errors import InputError, require_number
from akvjax.study.trajectories import Trajectory, read_trajectories

CALL_TOKENS = 20
"""About what a template makes of a made-up message's tool call."""
MADE_UP = "system", "task", "message", "result", "turns"
"""The fields that recorded trajectories have no use for."""

# Each is one token in the usual vocabularies, and with its space has the characters that a token is taken to have.
_WORDS = np.array(
    "the and for you not are but can all one our out day get has him his how man new now old see two way who boy did "
    "its let put say she too use big car dog end eye far few fit fun got hot job key law lot low map may mix net off "
    "oil own pay per red row run sea set sit six sun tax ten top try war why win yet add age air arm art ask".split()
)
_SIZES = "system", "task", "message", "result", "reply", "summary_at", "summary"
_PAPER_SCALE = 16
_MOST_TOKENS = 2**24  # in a made-up conversation


@dataclass(frozen=True)
class Workload:
    """Sizes are in tokens. By default they are a sixteenth of the paper's deep research, for 8K positions."""

    system: int = 150
    """The prompt that all conversations share."""
    task: int = 40
    message: int = 30
    """An assistant's, with its tool call. It is the mean of a log-normal size, as `result` is."""
    result: int = 160
    reply: int | None = 32
    """What each request asks the model for. None is the length of the message that it stands for."""
    summary_at: int = 3000
    summary: int = 128
    turns: int = 36
    keep: int = 12
    """The results that dropping and trimming leave."""
    seed: int = 0
    trajectories: Sequence[Trajectory] = field(default=(), repr=False)
    """Played in place of made-up conversations."""

    def __post_init__(self) -> None:
        for name in *_SIZES, "turns", "keep":
            if (value := getattr(self, name)) is not None or name != "reply":
                require_number(name, value, 1, _MOST_TOKENS)
        require_number("seed", self.seed, 0, math.inf)
        if (size := self.system + self.task + self.turns * (self.message + self.result)) > _MOST_TOKENS:
            raise InputError(f"A conversation would have {size:,} tokens. Give a shape of {_MOST_TOKENS:,} at most.")

    @classmethod
    def recorded(cls, sources: Any) -> Self:
        """Trajectories, or files and folders of them, with replies of their own lengths and the paper's summaries."""
        if not (trajectories := read_trajectories(sources)):
            raise InputError("There is no trajectory. Give at least one.")
        return replace(cls().scaled(_PAPER_SCALE), reply=None, trajectories=trajectories)

    def scaled(self, scale: float) -> Self:
        """With every size times `scale`. 16 gives the paper's."""
        require_number("scale", scale, 0.001, 1000)
        sizes: dict[str, Any] = {name: max(1, round(size * scale)) for name in _SIZES if (size := getattr(self, name))}
        return replace(self, **sizes)

    def conversation(self, number: int) -> Trajectory:
        """Recorded ones come round again. Made-up ones depend on the seed and on `number` alone."""
        if self.trajectories:
            return self.trajectories[number % len(self.trajectories)]
        random = np.random.default_rng([self.seed, 1, number])

        def sizes(mean: int, sigma: float) -> list[int]:
            """With just this mean, so that all conversations are equally long."""
            drawn = random.lognormal(0, sigma, self.turns)
            return np.maximum(np.rint(drawn * mean / drawn.mean()), 1).astype(int).tolist()

        messages: list[Message] = [
            {"role": "system", "content": words(self.system, np.random.default_rng([self.seed, 0]))},
            {"role": "user", "content": words(self.task, random)},
        ]
        for turn, (said, found) in enumerate(zip(sizes(self.message, 0.25), sizes(self.result, 0.5), strict=True)):
            call = {"id": f"call{turn:05}", "type": "function", "function": {"name": "search", "arguments": "{}"}}
            thought = words(max(said - CALL_TOKENS, 1), random)
            messages.append({"role": "assistant", "content": thought, "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": words(found, random)})
        return Trajectory([*messages, {"role": "assistant", "content": words(self.message, random)}])

    def reply_tokens(self, recorded: list[Message]) -> int:
        """How many to ask for where the conversation has these messages."""
        texts = (m["content"] + m.get("reasoning_content", "") + json.dumps(m.get("tool_calls", "")) for m in recorded)
        return self.reply or max(1, sum(map(len, texts)) // CHARACTERS_A_TOKEN)


def words(count: int, random: np.random.Generator) -> str:
    return " ".join(random.choice(_WORDS, count).tolist())
