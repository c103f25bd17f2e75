"""What a request adds to its logits: biases, penalties, and a constraint's mask."""

from typing import Protocol

import numpy as np
from jaxtyping import Bool, Float

from akvjax.serving.generation import Sampling


class Constraint(Protocol):
    """Limits a request's tokens, as a grammar does."""

    allowed: Bool[np.ndarray, "vocab"]
    """Which tokens may come next. At least one may."""

    def accept(self, token_id: int) -> bool:
        """Move past this token. Gives whether the reply is complete."""


class Steering:
    def __init__(self, sampling: Sampling, constraint: Constraint | None) -> None:
        self._sampling, self._constraint = sampling, constraint
        self._offsets, self._seen = dict(sampling.logit_bias), set[int]()

    def __bool__(self) -> bool:
        """Whether it ever changes a logit."""
        asked = self._sampling
        penalties = asked.frequency_penalty, asked.presence_penalty, asked.repetition_penalty
        return bool(self._constraint or asked.logit_bias or penalties != (0, 0, 1))

    def accept(self, token_id: int) -> bool:
        """Note a generated token. Gives whether that completes the reply."""
        if penalty := self._sampling.frequency_penalty + self._sampling.presence_penalty * (token_id not in self._seen):
            self._offsets[token_id] = self._offsets.get(token_id, 0) - penalty
        self._seen.add(token_id)
        return self._constraint is not None and self._constraint.accept(token_id)

    def write(self, bias: Float[np.ndarray, "vocab"], repeated: Bool[np.ndarray, "vocab"]) -> None:
        """Fill in this request's row of a `Steer`, which starts as zeros."""
        if self._constraint:
            with np.errstate(divide="ignore"):  # 0 or minus infinity, several times as fast as a masked copy
                np.log(self._constraint.allowed, out=bias, dtype=np.float32)
        bias[list(self._offsets)] += list(self._offsets.values())
        repeated[list(self._seen)] = True
