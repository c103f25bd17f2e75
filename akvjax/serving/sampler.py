"""Choosing tokens on the device. Every option is data, so no request compiles anything."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from akvjax.serving.request import MAX_TOP_LOGPROBS, Sampling

_COLDEST = 1e-6  # lower temperatures are greedy


class Effort(IntEnum):
    """The most that any row asks for. Each includes those before it."""

    DRAW, LIMIT, RANK = range(3)


class Options(NamedTuple):
    """One row for each request, padded with zeros, which are greedy."""

    numbers: Float[Array | np.ndarray, "row 6"]
    """Temperature, top_p, top_k, min_p, repetition_penalty and top_logprobs."""
    draws: UInt32[Array | np.ndarray, "row 3"]
    """The two halves of the seed, and how many tokens the request has so far."""

    @classmethod
    def of(cls, requests: list[tuple[Sampling, int, int]], rows: int) -> Self:
        """From each request's sampling, seed and count of tokens."""
        numbers, draws = np.zeros((rows, 6), np.float32), np.zeros((rows, 3), np.uint32)
        for row, (asked, seed, count) in enumerate(requests):
            filters = asked.top_p, min(asked.top_k, 2**31), asked.min_p
            numbers[row] = asked.temperature, *filters, asked.repetition_penalty, asked.top_logprobs
            draws[row] = *divmod(seed, 2**32), count
        return cls(numbers, draws)

    @property
    def effort(self) -> Effort:
        return Effort.RANK if self.numbers[:, -1].any() else Effort.LIMIT if _limited(self) else Effort.DRAW


class Steer(NamedTuple):
    """What changes the choice of a token, but not the log-probabilities."""

    bias: Float[Any, "row vocab"]
    repeated: Bool[Any, "row vocab"]

    @classmethod
    def none(cls, rows: int, vocab_size: int) -> Self:
        return cls(np.zeros((rows, vocab_size), np.float32), np.zeros((rows, vocab_size), bool))


class Choices(NamedTuple):
    """Column 0 is the chosen token. The rest are the likeliest ones, if any row asked for them."""

    ids: Int[Array, "row choice"]
    logprobs: Float[Array, "row choice"]


def sample(logits: Float[Array, "row vocab"], options: Options, steer: Steer, effort: Effort | None = None) -> Choices:
    """Work that no row needs is skipped by branching, or if `effort` is given, as that says."""

    def branch(least: Effort, needed: Array, do: Callable[[], Array], skip: Callable[[], Array]) -> Array:
        return lax.cond(needed, do, skip) if effort is None else do() if effort >= least else skip()

    temperature, *_, repetition, top_logprobs = options.numbers.T

    def steered() -> Float[Array, "row vocab"]:
        penalty = jnp.where(steer.repeated, repetition[:, None], 1)
        return jnp.where(logits > 0, logits / penalty, logits * penalty) + steer.bias

    peak = logits.max(-1, keepdims=True)
    log_total = jnp.log(jnp.exp(logits - peak).sum(-1, keepdims=True))
    scores = branch(
        Effort.DRAW, (temperature >= _COLDEST).any(), lambda: _perturbed(steered(), options, branch), steered
    )
    shape = len(logits), min(MAX_TOP_LOGPROBS, logits.shape[1])
    top = branch(
        Effort.RANK, top_logprobs.any(), lambda: lax.top_k(logits, shape[1])[1], lambda: jnp.zeros(shape, jnp.int32)
    )
    ids = jnp.concatenate([_argmax(scores), top], axis=1)
    return Choices(ids, jnp.take_along_axis(logits, ids, axis=1) - peak - log_total)


def _argmax(scores: Float[Array, "row vocab"]) -> Int[Array, "row 1"]:
    """As two plain reductions, which XLA vectorises on a CPU. A row with a NaN gives its last column."""
    last = scores.shape[1] - 1
    columns = jnp.where(scores == scores.max(-1, keepdims=True), jnp.arange(last + 1, dtype=jnp.float32), last)
    return columns.min(-1, keepdims=True).astype(jnp.int32)


def _limited(options: Options) -> Any:
    """Whether any row draws from only its likeliest tokens."""
    temperature, top_p, top_k, *_ = options.numbers.T
    return ((temperature >= _COLDEST) & ((top_p < 1) | (top_k > 0))).any()


def _perturbed(
    logits: Float[Array, "row vocab"], options: Options, branch: Callable[..., Array]
) -> Float[Array, "row vocab"]:
    """Scores whose argmax is a draw. Unlike a search of cumulative sums, rounding changes it only at a near tie."""
    temperature, top_p, top_k, min_p, *_ = options.numbers.T[..., None]
    drawn = temperature >= _COLDEST
    scaled = (logits - logits.max(-1, keepdims=True)) / jnp.where(drawn, temperature, 1)
    odds = jnp.exp(scaled)  # against the likeliest token
    least = branch(Effort.LIMIT, _limited(options), lambda: _least_kept(odds, top_p, top_k), lambda: 0 * top_p)

    def noise(draw: UInt32[Array, "3"]) -> Float[Array, "vocab"]:
        key = jax.random.fold_in(jax.random.wrap_key_data(draw[:2], impl="threefry2x32"), draw[2])
        return jax.random.gumbel(key, logits.shape[1:], jnp.float32)

    scores = jnp.where(
        odds >= jnp.maximum(least, min_p), scaled + jax.vmap(noise)(jnp.asarray(options.draws)), -jnp.inf
    )
    return jnp.where(drawn, scores, logits)


def _least_kept(odds: Float[Array, "row vocab"], top_p: Array, top_k: Array) -> Float[Array, "row 1"]:
    """The highest threshold that keeps `top_p` of the mass or `top_k` tokens, found bit by bit with no sort."""
    mass = jnp.where(top_p < 1, top_p * odds.sum(-1, keepdims=True), jnp.inf)
    count = jnp.where(top_k > 0, top_k, jnp.inf)

    def try_bit(step: Array, bits: Array) -> Array:
        raised = bits | (1 << 29) >> step  # positive floats are ordered as their bits are, and 1.0 is below 2**30
        threshold = raised.view(jnp.float32)
        kept = odds >= threshold
        enough = (jnp.where(kept, odds, 0).sum(-1, keepdims=True) >= mass) | (kept.sum(-1, keepdims=True) >= count)
        return jnp.where(enough & (threshold <= 1), raised, bits)

    return lax.fori_loop(jnp.int32(0), jnp.int32(30), try_bit, jnp.zeros(top_p.shape, jnp.int32)).view(jnp.float32)
