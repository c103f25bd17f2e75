"""What goes into the engine, and what comes out."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from akvjax.errors import require_number, require_type

MAX_TOP_LOGPROBS = 20
RANGES: dict[str, tuple[float, float]] = {
    "max_tokens": (1, 2**63),
    "temperature": (0.0, 100),
    "top_p": (0.0, 1),
    "top_k": (-1, math.inf),
    "min_p": (0.0, 1),
    "seed": (-(2**63), math.inf),
    "top_logprobs": (0, MAX_TOP_LOGPROBS),
    "frequency_penalty": (-2.0, 2),
    "presence_penalty": (-2.0, 2),
    "repetition_penalty": (0.01, 2),
}


@dataclass(frozen=True)
class Sampling:
    """How to continue a history. `top_k`, `top_p` and `min_p` each filter the distribution at `temperature`."""

    max_tokens: int | None = None
    """None allows as many as the model's positions and the pool have room for."""
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = -1
    """-1 or 0 keeps every token."""
    min_p: float = 0.0
    seed: int | None = None
    """With a seed, the draws depend on nothing else: not on the batch, nor on what was cached."""
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    top_logprobs: int = 0
    frequency_penalty: float = 0.0
    """Taken from a token's logit for each time that this request has generated it."""
    presence_penalty: float = 0.0
    """Taken from a token's logit once this request has generated it."""
    repetition_penalty: float = 1.0
    """Divides the positive logits, and multiplies the negative ones, of tokens that this request has generated."""
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    """Added to the logits of these token ids."""

    def __post_init__(self) -> None:
        for name, (low, high) in RANGES.items():
            if (value := getattr(self, name)) is not None or name not in ("max_tokens", "seed"):
                require_number(name, value, low, high)
        require_type(self.logit_bias, Mapping, "Give logit_bias as a dict from token ids to numbers")
        for bias in self.logit_bias.values():
            require_number("logit_bias", bias, -100.0, 100)


class Token(NamedTuple):
    """A generated token. Log-probabilities are the model's own, before biases, temperature and filters."""

    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest ids with their log-probabilities, as many as `top_logprobs` asked for."""


class Usage(NamedTuple):
    """What became of the prompt's tokens. The four counts are disjoint, and add up to its length."""

    drop_skipped_tokens: int
    """Dropped, and neither read nor computed."""
    cached_tokens: int
    """Read from the cache."""
    repos_tokens: int
    """Read from the cache after a repos beyond the matched prefix had moved them."""
    computed_tokens: int


@dataclass(frozen=True)
class Completion:
    tokens: tuple[Token, ...]
    """The stop token, if one ended it, is left out."""
    finish_reason: Literal["stop", "length"]
    usage: Usage

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def logprobs(self) -> list[float]:
        return [token.logprob for token in self.tokens]
