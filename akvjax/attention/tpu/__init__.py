"""Segment-batch attention for TPUs, in Pallas. This lays out the operands, and `kernel` does the work.

A *row* is one query head of one token, and the heads that share a KV head are neighbouring rows. The grid runs over
*blocks* of tokens, and over a few KV heads at a time, since one head's page is too small a copy.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from akvjax.attention import reference
from akvjax.attention.plan import FIRST_QUERY, FIRST_SLICE, PAGE, QUERIES, STOP_SLICE, Plan
from akvjax.attention.tpu.kernel import CHUNK, LANES, STEP, SUBLANES, Refs, Visit, attend_block
from akvjax.rope import Rope

__all__ = ["attend"]

_DTYPES = "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2"
# With these, a block's buffers fit in the 16 MiB of vector memory that every generation allows a kernel.
_MOST_KV_HEADS, _MOST_ROWS, _MOST_ROWS_OF_ALL_HEADS = 8, 512, 2048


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
) -> tuple[Float[Array, "token head dim"], reference.Pool]:
    """See `reference.attend`. Pages are copied in rows of 128, so a narrower pool is first padded, as a whole."""
    (_, heads, dim), kv_heads = query.shape, pool.shape[1]
    if pool.dtype.name not in _DTYPES:
        raise ValueError(f"the TPU kernel takes a pool of {' or '.join(_DTYPES)}, not {pool.dtype}")
    if dim > LANES:
        raise ValueError(f"the TPU kernel takes a head size of up to {LANES}, not {dim}")
    if heads % kv_heads:
        raise ValueError(f"the TPU kernel takes equally many query heads for each KV head, not {heads} for {kv_heads}")
    pool = reference.write(pool, key, value, jnp.asarray(plan.slots))
    with jax.enable_x64(False):  # a kernel's integers have 32 bits
        return _read(query, pool, plan, sinks, rope, window), pool


# Jitted so that the kernel is traced and lowered once for all of a model's layers.
@partial(jax.jit, static_argnames=("rope", "window"))
def _read(
    query: Float[Array, "token head dim"],
    pool: reference.Pool,
    plan: Plan,
    sinks: Float[Array, "head"] | None,
    rope: Rope,
    window: int | None,
) -> Float[Array, "token head dim"]:
    (tokens, heads, dim), kv_heads = query.shape, pool.shape[1]
    group, at_once = heads // kv_heads, max(n for n in range(1, _MOST_KV_HEADS + 1) if kv_heads % n == 0)
    most_tokens = min(_MOST_ROWS, _MOST_ROWS_OF_ALL_HEADS // at_once // pl.cdiv(pool.dtype.itemsize, 2)) // group
    block = SUBLANES * max(1, min(most_tokens // SUBLANES, pl.cdiv(tokens, SUBLANES)))
    blocks, rows = pl.cdiv(tokens, block), block * group

    queries = _padded(query * dim**-0.5, block, 1, LANES).reshape(-1, kv_heads, group, LANES).swapaxes(0, 1)
    floors = jnp.full(heads, reference.HIDDEN) if sinks is None else sinks
    by_row = pl.BlockSpec((at_once, rows, LANES), lambda heads, block: (heads, block, 0))
    whole = pl.BlockSpec((1, LANES), lambda *_: (0, 0))
    operands, specs = zip(
        (_visits(plan, block), pl.BlockSpec((None, 4, block), lambda _, block: (block, 0, 0), memory_space=pltpu.SMEM)),
        (_padded(plan.slices, CHUNK, 1).reshape(-1, CHUNK, 4).swapaxes(1, 2), pl.BlockSpec(memory_space=pl.ANY)),
        (_padded(pool, 1, 1, 1, LANES).reshape(2, kv_heads, -1, PAGE, LANES), pl.BlockSpec(memory_space=pl.ANY)),
        (queries.reshape(kv_heads, -1, LANES), by_row),
        (
            jnp.tile(floors.astype(jnp.float32).reshape(kv_heads, group, 1), (1, block, 1)),
            pl.BlockSpec((at_once, rows, 1), lambda heads, _: (heads, 0, 0)),
        ),
        *((_padded(np.tile(part, (1, 2)), 1, LANES), whole) for part in rope.fixed_point()),
        strict=True,
    )
    mixed = pl.pallas_call(
        lambda *refs: attend_block(Refs(*refs), group, rope.width // 2, window),
        out_shape=jax.ShapeDtypeStruct((kv_heads, blocks * rows, LANES), jnp.float32),
        grid=(kv_heads // at_once, blocks),
        in_specs=specs,
        out_specs=by_row,
        scratch_shapes=(
            *[pltpu.VMEM((at_once, rows, 1), jnp.float32)] * 2,
            pltpu.VMEM((at_once, rows, LANES), jnp.float32),
            pltpu.SMEM((4, CHUNK), jnp.int32),
            pltpu.VMEM((2, 2, at_once, STEP, PAGE, LANES), pool.dtype),
            pltpu.SemaphoreType.DMA((2,)),
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
        name="paged_attention",
    )(*operands)
    return mixed.reshape(kv_heads, -1, group, LANES).swapaxes(0, 1).reshape(-1, heads, LANES)[:tokens, :, :dim]


def _visits(plan: Plan, block: int) -> Int[Array, "_ 4 _"]:
    """For each token of each block, the fields of the `Visit` that would start with it."""
    tiles, positions = jnp.asarray(plan.tiles), _padded(plan.positions, block)
    starts = jnp.zeros_like(positions).at[tiles[:, FIRST_QUERY]].add(jnp.minimum(tiles[:, QUERIES], 1))
    own, real = tiles[jnp.cumsum(starts) - 1], jnp.arange(len(positions)) < tiles[:, QUERIES].sum()
    first, stop = (jnp.where(real, own[:, column], -1).reshape(-1, block) for column in (FIRST_SLICE, STOP_SLICE))
    # The tiles of a segment have the same first slice, and the last of them sees the most.
    together = first[:, :, None] == first[:, None]
    visits = Visit(together.sum(2), first, jnp.where(together, stop[:, None], -1).max(2), positions.reshape(-1, block))
    return jnp.stack(visits, axis=1, dtype=jnp.int32)


def _padded(array: Array | np.ndarray, *multiples: int) -> Array:
    return jnp.pad(array, [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=True)])
