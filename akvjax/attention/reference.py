"""Segment-batch attention in plain JAX: what every kernel must equal, and the path that gradients take."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, DTypeLike, Float, Int

from akvjax.attention.plan import PAGE, TILE, Plan
from akvjax.rope import Rope, rotate

Pool = Float[Array, "2 kv_head slot dim"]
"""One layer's keys and values. For the reference and for TPUs, its rows may be padded beyond a head's size."""

HIDDEN = -1e30  # the score of an invisible key: finite, so that a query that sees nothing yields no NaN
_BLOCK = 32  # slices gathered at once, so that memory does not grow with the context


def score(
    query: Float[Array, "token head dim"],
    keys: Float[Array, "kv_head slot dim"],
    distance: Int[Array, "token slot"],
    live: Bool[Array, "slot"],
    window: int | None,
    few: bool = False,
) -> Float[Array, "token head slot"]:
    """Scaled dot products, or `HIDDEN` where the key is dead, ahead of the query, or out of its window.

    With `few`, the queries are transposed and the keys are not, which for one token is several times as fast on a CPU.
    """
    tokens, heads, dim = query.shape
    grouped = query.reshape(tokens, keys.shape[0], -1, dim) * dim**-0.5
    if few:
        scores = lax.optimization_barrier(jnp.einsum("ksd,tkgd->kstg", keys, grouped, precision="highest"))
        scores = scores.transpose(2, 0, 3, 1)
    else:
        scores = jnp.einsum("tkgd,ksd->tkgs", grouped, keys, precision="highest")
    visible = live & (distance >= 0) & (True if window is None else distance < window)
    return jnp.where(visible[:, None], scores.reshape(tokens, heads, -1), HIDDEN)


def mix(
    weights: Float[Array, "token head slot"], values: Float[Array, "kv_head slot dim"]
) -> Float[Array, "token head dim"]:
    """The weighted sum of values."""
    tokens, heads, slots = weights.shape
    grouped = weights.reshape(tokens, values.shape[0], -1, slots)
    return jnp.einsum("tkgs,ksd->tkgd", grouped, values, precision="highest").reshape(tokens, heads, -1)


def rounded(entries: Float[Array, "..."], dtype: DTypeLike) -> Float[Array, "..."]:
    """Keys or values as a pool of `dtype` holds them. An 8-bit pool clamps what is past its range."""
    limit = float(jnp.finfo(dtype).max)
    return (jnp.clip(entries, -limit, limit) if jnp.finfo(dtype).bits == 8 else entries).astype(dtype)


def write(pool: Pool, key: Float[Array, "token kv_head dim"], value: Array, slots: Int[Array, "token"]) -> Pool:
    """Store each token's key and value at its slot."""
    rows = rounded(jnp.stack([key, value]).swapaxes(1, 2), pool.dtype)
    rows = jnp.pad(rows, [(0, 0)] * 3 + [(0, pool.shape[3] - key.shape[2])])
    # Every leading axis is indexed, so that XLA scatters whole rows in place and does not transpose the pool.
    # Only padding shares a slot, and nothing reads that one, so the stores need not be atomic.
    return jnp.asarray(pool).at[jnp.ix_(jnp.arange(2), jnp.arange(pool.shape[1]), slots)].set(rows, unique_indices=True)


def attend(
    query: Float[Array, "token head dim"],
    key: Float[Array, "token kv_head dim"],
    value: Float[Array, "token kv_head dim"],
    pool: Pool,
    plan: Plan,
    *,
    rope: Rope,
    window: int | None = None,
    sinks: Float[Array, "head"] | None = None,
) -> tuple[Float[Array, "token head dim"], Pool]:
    """Write the new keys and values, then attend as planned. Padding tokens get zeros.

    If the pool holds them already, `key`, `value` and the plan's `slots` may all be empty.
    Inputs and the result are float32. A sink is one more logit in a head's softmax, with a value of zero.
    """
    pool = write(pool, key, value, jnp.asarray(plan.slots))
    return read(query, pool, plan, rope=rope, window=window, sinks=sinks), pool


def read(
    query: Float[Array, "token head dim"],
    pool: Pool,
    plan: Plan,
    *,
    rope: Rope,
    window: int | None = None,
    sinks: Float[Array, "head"] | None = None,
    bias: Float[Array, "*tile slot"] | None = None,
) -> Float[Array, "token head dim"]:
    """Attend to a pool that already holds every key.

    `bias`, which no kernel takes, is added to every score against a slot, and may differ from tile to tile.
    """
    tokens, heads, dim = query.shape
    query, pool, bias, positions, slices = jax.tree.map(jnp.asarray, (query, pool, bias, plan.positions, plan.slices))
    height, nowhere = min(TILE, tokens), pool.shape[2]

    def attend_tile(outputs: Array, inputs: tuple) -> tuple[Array, None]:
        (first_query, queries, first_slice, stop_slice), bias = inputs
        if window is not None:  # each slice has a position of its own, so any earlier ones are behind the window
            first_slice = jnp.maximum(first_slice, stop_slice - window - queries)
        rows = jnp.where(jnp.arange(height) < queries, first_query + jnp.arange(height), tokens)
        blocks = -((first_slice - stop_slice) // _BLOCK)

        def attend_block(block: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            peak, total, mixed = state
            chosen = first_slice + block * _BLOCK + jnp.arange(_BLOCK)
            slot, length, position, shift = slices[chosen].T[..., None]
            within = jnp.arange(PAGE)
            live = ((within < length) & (chosen < stop_slice)[:, None]).ravel()
            slots = jnp.where(live, (slot + within).ravel(), nowhere)
            # Dead rows are read as zeros: the pool may hold NaN there, and 0 × NaN is NaN.
            everything = jnp.ix_(jnp.arange(2), jnp.arange(pool.shape[1]), slots)
            keys, values = pool.at[everything].get(mode="fill", fill_value=0)[..., :dim].astype(jnp.float32)
            keys = rotate(keys.reshape(len(keys), _BLOCK, PAGE, -1), rope.turn(shift)).reshape(keys.shape)
            scores = score(query[rows], keys, positions[rows, None] - (position + within).ravel(), live, window)
            if bias is not None:
                scores += bias[slots]
            # The online softmax: what was summed so far is rescaled to the new peak.
            new_peak = lax.stop_gradient(jnp.maximum(peak, scores.max(-1, keepdims=True)))
            kept, added = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
            return new_peak, total * kept + added.sum(-1, keepdims=True), mixed * kept + mix(added, values)

        @jax.checkpoint
        def attend_if_any(block: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            return lax.cond(block < blocks, attend_block, lambda _, state: state, block, state)

        sink = jnp.broadcast_to(HIDDEN if sinks is None else sinks[:, None], (height, heads, 1)).astype(jnp.float32)
        floor = lax.stop_gradient(sink)
        state = floor, jnp.exp(sink - floor), jnp.zeros_like(query[rows])
        if plan.reach is None:
            _, total, mixed = lax.fori_loop(0, blocks, attend_block, state)
        else:
            _, total, mixed = lax.fori_loop(0, -(-plan.reach // _BLOCK), attend_if_any, state)
        return outputs.at[rows].set(mixed / total), None

    biases = None if bias is None else jnp.broadcast_to(bias, (len(plan.tiles), nowhere))
    return lax.scan(jax.checkpoint(attend_tile), jnp.zeros_like(query), (jnp.asarray(plan.tiles), biases))[0]
