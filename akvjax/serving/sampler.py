"""Choosing tokens on the device. Every option is data, so no request compiles anything."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from akvjax.serving.generation import MAX_TOP_LOGPROBS, Sampling

_COLDEST = 1e-6  # lower temperatures are greedy
_BLOCK = 256  # tokens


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
        return Effort.RANK if self.numbers[:, -1].any() else Effort.LIMIT if _limited(self).any() else Effort.DRAW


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
    branch, (temperature, *_, repetition, top_logprobs) = partial(_branch, effort), options.numbers.T

    def steered() -> Float[Array, "row vocab"]:
        penalty = jnp.where(steer.repeated, repetition[:, None], 1)
        return jnp.where(logits > 0, logits / penalty, logits * penalty) + steer.bias

    peak = logits.max(-1, keepdims=True)
    log_total = jnp.log(jnp.exp(logits - peak).sum(-1, keepdims=True))
    drawn = (temperature >= _COLDEST).any()
    chosen = branch(Effort.DRAW, drawn, lambda: _chosen(steered(), options, effort), lambda: _argmax(steered()))
    shape = len(logits), min(MAX_TOP_LOGPROBS, logits.shape[1])
    top = branch(
        Effort.RANK, top_logprobs.any(), lambda: lax.top_k(logits, shape[1])[1], lambda: jnp.zeros(shape, jnp.int32)
    )
    ids = jnp.concatenate([chosen, top], axis=1)
    return Choices(ids, jnp.take_along_axis(logits, ids, axis=1) - peak - log_total)


def _branch(
    effort: Effort | None, least: Effort, needed: Array, do: Callable[[], Array], skip: Callable[[], Array]
) -> Array:
    return lax.cond(needed, do, skip) if effort is None else do() if effort >= least else skip()


def _argmax(scores: Float[Array, "row vocab"]) -> Int[Array, "row 1"]:
    """As two plain reductions, which XLA vectorises on a CPU. A row with a NaN gives its last column."""
    last = scores.shape[1] - 1
    columns = jnp.where(scores == scores.max(-1, keepdims=True), jnp.arange(last + 1, dtype=jnp.float32), last)
    return columns.min(-1, keepdims=True).astype(jnp.int32)


def _limited(options: Options) -> Any:
    """Which rows draw from only their likeliest tokens."""
    temperature, top_p, top_k, *_ = options.numbers.T
    return (temperature >= _COLDEST) & ((top_p < 1) | (top_k > 0))


def _chosen(scores: Float[Array, "row vocab"], options: Options, effort: Effort | None) -> Int[Array, "row 1"]:
    temperature, _, _, min_p, *_ = options.numbers.T[..., None]
    drawn = temperature >= _COLDEST
    odds = jnp.exp((scores - scores.max(-1, keepdims=True)) / jnp.where(drawn, temperature, 1))  # against the likeliest
    limit = partial(_least_kept, odds, options, effort is None)
    least = _branch(effort, Effort.LIMIT, _limited(options).any(), limit, lambda: 0 * min_p)
    return jnp.where(drawn, _draw(jnp.where(odds < jnp.maximum(least, min_p), 0, odds), options), _argmax(scores))


def _draw(odds: Float[Array, "row vocab"], options: Options) -> Int[Array, "row 1"]:
    """A block of tokens and then one of those, each by Gumbel noise, so that little noise is needed.

    Unlike a search of cumulative sums, rounding changes such a draw only at a near tie.
    """
    rows, vocab = odds.shape
    blocks = jnp.pad(odds, [(0, 0), (0, -vocab % _BLOCK)]).reshape(rows, -1, _BLOCK)

    def noise(draw: UInt32[Array, "3"]) -> Float[Array, "_"]:
        key = jax.random.fold_in(jax.random.wrap_key_data(draw[:2], impl="threefry2x32"), draw[2])
        return jax.random.gumbel(key, (_BLOCK + blocks.shape[1],), jnp.float32)

    of_tokens, of_blocks = jnp.split(jax.vmap(noise)(jnp.asarray(options.draws)), [_BLOCK], axis=1)
    block = _argmax(jnp.log(blocks.sum(-1)) + of_blocks)
    within = _argmax(jnp.log(blocks[jnp.arange(rows), block[:, 0]]) + of_tokens)
    return jnp.minimum(block * _BLOCK + within, vocab - 1)


def _least_kept(odds: Float[Array, "row vocab"], options: Options, may_branch: bool) -> Float[Array, "row 1"]:
    """The highest threshold that keeps `top_p` of the mass or `top_k` tokens."""
    _, top_p, top_k, *_ = options.numbers.T[..., None]
    wanted = jnp.where(top_p < 1, top_p * odds.sum(-1, keepdims=True), jnp.inf), jnp.where(top_k > 0, top_k, jnp.inf)
    if not may_branch or odds.shape[1] <= _BLOCK:
        return _threshold(odds, *wanted)
    # It is nearly always among the likeliest few, and only a row for which it is not searches them all.
    near = _threshold(lax.top_k(odds, _BLOCK)[0], *wanted)
    rows = _limited(options) & (near[:, 0] == 0), near, (odds, *wanted)
    return lax.map(lambda row: lax.cond(row[0], lambda: _threshold(*row[2]), lambda: row[1]), rows)


def _threshold(odds: Float[Array, "... vocab"], mass: Array, count: Array) -> Float[Array, "... 1"]:
    """Found bit by bit, with no sort. It is zero if all the odds are too few."""

    def try_bit(step: Array, bits: Array) -> Array:
        raised = bits | (1 << 29) >> step  # positive floats are ordered as their bits are, and 1.0 is below 2**30
        threshold = raised.view(jnp.float32)
        weight, number = (jnp.where(odds >= threshold, each, 0).sum(-1, keepdims=True) for each in (odds, 1.0))
        return jnp.where(((weight >= mass) | (number >= count)) & (threshold <= 1), raised, bits)

    return lax.fori_loop(jnp.int32(0), jnp.int32(30), try_bit, jnp.zeros(mass.shape, jnp.int32)).view(jnp.float32)
