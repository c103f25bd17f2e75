"""Segment-batch attention for the H100, in Pallas Mosaic GPU. `schedule` deals out the work and `kernel` does it."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from akvjax.attention import reference
from akvjax.attention.hopper import kernel
from akvjax.attention.hopper.schedule import SLAB, collect, make_schedule
from akvjax.attention.plan import Plan
from akvjax.rope import Rope, rotate

__all__ = ["attend"]

_H100_MULTIPROCESSORS = 132


def attend(
    query: Float[Array, "token head dim"],
    key: Float[Array, "token kv_head dim"],
    value: Float[Array, "token kv_head dim"],
    pool: reference.Pool,
    plan: Plan,
    *,
    rope: Rope,
    window: int | None = None,
    sinks: Float[Array, "head"] | None = None,
    blocks: int | None = None,
) -> tuple[Float[Array, "token head dim"], reference.Pool]:
    """See `reference.attend`. `blocks` is the number of thread blocks: by default, one for each multiprocessor."""
    _, heads, dim = query.shape
    kv_heads = pool.shape[1]
    if pool.dtype not in (jnp.float16, jnp.bfloat16):
        raise ValueError(f"the Hopper kernel takes a float16 or bfloat16 pool, not {pool.dtype}")
    if dim not in (64, 128):
        raise ValueError(f"the Hopper kernel takes a head size of 64 or 128, not {dim}")
    if heads % kv_heads:
        raise ValueError(f"the Hopper kernel cannot share {kv_heads} KV heads evenly among {heads} query heads")
    if blocks is None:
        blocks = getattr(jax.devices()[0], "core_count", _H100_MULTIPROCESSORS)
    pool = reference.write(pool, key, value, jnp.asarray(plan.slots))
    return _read(query, pool, plan, sinks, rope, window, blocks), pool


# Jitted so that the kernel is traced and lowered once for all of a model's layers.
@partial(jax.jit, static_argnames=("rope", "window", "blocks"))
def _read(
    query: Float[Array, "token head dim"],
    pool: reference.Pool,
    plan: Plan,
    sinks: Float[Array, "head"] | None,
    rope: Rope,
    window: int | None,
    blocks: int,
) -> Float[Array, "token head dim"]:
    kv_heads = pool.shape[1]
    group = query.shape[1] // kv_heads
    schedule = make_schedule(plan, kv_heads, group, window, blocks)
    means, log_totals = kernel.run(_lay_out(query, kv_heads, rope), pool, schedule, window, group, blocks)
    return collect(schedule, means, log_totals, sinks, group).reshape(query.shape)


def _lay_out(query: Float[Array, "token head dim"], kv_heads: int, rope: Rope) -> kernel.Queries:
    tokens, _, dim = query.shape
    rows = query.astype(jnp.float32).reshape(tokens, kv_heads, -1, dim).swapaxes(0, 1).reshape(kv_heads, -1, dim)
    rows = jnp.pad(rows * (dim**-0.5 / math.log(2)), [(0, 0), (0, SLAB), (0, 0)])
    quarter_turn = jnp.zeros(rope.width // 2, jnp.float32), jnp.ones(rope.width // 2, jnp.float32)
    per_dimension = (jnp.asarray(np.pad(np.tile(part, 2), (0, dim - rope.width))) for part in rope.fixed_point())
    return kernel.Queries(rows, rotate(rows, quarter_turn), *per_dimension)
