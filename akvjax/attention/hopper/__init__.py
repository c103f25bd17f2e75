"""Segment-batch attention for the H100, in Pallas Mosaic GPU. `schedule` deals out the work and `kernel` does it."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from akvjax.attention import reference
from akvjax.attention.hopper import kernel
from akvjax.attention.hopper.schedule import SLAB, collect, make_schedule
from akvjax.attention.plan import Plan
from akvjax.rope import Rope

__all__ = ["attend"]

_H100_MULTIPROCESSORS = 132
_DTYPES = "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"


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
    if pool.dtype.name not in _DTYPES:
        raise ValueError(f"the Hopper kernel takes a pool of {' or '.join(_DTYPES)}, not {pool.dtype}")
    if dim not in (64, 128):
        raise ValueError(f"the Hopper kernel takes a head size of 64 or 128, not {dim}")
    if heads % kv_heads:
        raise ValueError(f"the Hopper kernel cannot share {kv_heads} KV heads evenly among {heads} query heads")
    if rope.width % 16:
        raise ValueError(f"the Hopper kernel takes a rotary width that is a multiple of 16, not {rope.width}")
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
    means, log_totals = kernel.run(_lay_out(query, pool, rope), pool, schedule, window, group, blocks)
    return collect(schedule, means, log_totals, sinks, group).reshape(query.shape)


def _lay_out(query: Float[Array, "token head dim"], pool: reference.Pool, rope: Rope) -> kernel.Queries:
    (tokens, _, dim), kv_heads = query.shape, pool.shape[1]
    scaled = (query * (dim**-0.5 / math.log(2))).astype(pool.dtype if pool.dtype.itemsize == 2 else jnp.float16)
    rows = scaled.reshape(tokens, kv_heads, -1, dim).swapaxes(0, 1).reshape(kv_heads, -1, dim)
    return kernel.Queries(jnp.pad(rows, [(0, 0), (0, SLAB), (0, 0)]), *map(jnp.asarray, rope.fixed_point()))
