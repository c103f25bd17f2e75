"""The work around a GPU kernel: writing the pool, laying out queries, scheduling, and merging the results."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from akvjax.attention import reference
from akvjax.attention.mosaic.schedule import SLAB, collect, make_schedule
from akvjax.attention.mosaic.softmax import Queries
from akvjax.attention.mosaic.walk import Ref, Walk
from akvjax.attention.plan import PAGE, Plan
from akvjax.gpu.chip import multiprocessors
from akvjax.rope import Rope

_DTYPES = "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"


@dataclass(frozen=True)
class Operands:
    """What a kernel reads and writes in global memory."""

    walk: Walk
    queries: Queries
    pages: Ref
    """The pool: every KV head's pages of keys, then every one's pages of values."""
    means: Ref
    """For each row of each slab, the weighted mean of the values that it saw."""
    log_totals: Ref
    """And the logarithm of their weight."""

    def page_pair(self, kv_head: Array, slot: Array) -> tuple[Ref, Ref]:
        """The keys and the values of the page that holds `slot`."""
        kv_heads, pages = self.walk.kv_heads, self.pages
        # A signed division would take registers that Hopper's loader does not have.
        page, pages_per_head = slot >> (PAGE.bit_length() - 1), pages.shape[0] // (2 * kv_heads)
        return pages.at[kv_head * pages_per_head + page], pages.at[(kv_heads + kv_head) * pages_per_head + page]

    def destination(self, kv_head: Array, slab: Array) -> Array:
        """Where a slab's results go in `means` and `log_totals`."""
        return kv_head * (self.means.shape[0] // self.walk.kv_heads) + slab


@dataclass(frozen=True)
class Kernel:
    name: str
    body: Callable[..., None]
    """A thread block's work. It takes the `Operands`, and its shared memory by keyword."""
    options: Callable[[int, Any, Any], dict[str, Any]]
    """More arguments of `plgpu.kernel`, from the head size, the pool's dtype and the products' dtype."""
    step: Callable[[int], int]
    """The most slices that it takes at once, from the head size."""
    blocks_per_multiprocessor: int

    def attend(
        self,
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
        """See `reference.attend`. `blocks` is the number of thread blocks: by default, as many as run at once."""
        (_, heads, dim), kv_heads, takes = query.shape, pool.shape[1], f"the {self.name} kernel takes"
        if pool.dtype.name not in _DTYPES:
            raise ValueError(f"{takes} a pool of {' or '.join(_DTYPES)}, not {pool.dtype}")
        if dim not in (64, 128):
            raise ValueError(f"{takes} a head size of 64 or 128, not {dim}")
        if heads % kv_heads:
            raise ValueError(f"{takes} equally many query heads for each KV head, not {heads} for {kv_heads}")
        if rope.width % 16:
            raise ValueError(f"{takes} a rotary width that is a multiple of 16, not {rope.width}")
        blocks = blocks or self.blocks_per_multiprocessor * multiprocessors()
        pool = reference.write(pool, key, value, jnp.asarray(plan.slots))
        with jax.enable_x64(False):  # a kernel's integers have 32 bits
            return _read(self, query, pool, plan, sinks, rope, window, blocks), pool


# Jitted so that the kernel is traced and lowered once for all of a model's layers.
@partial(jax.jit, static_argnames=("kernel", "rope", "window", "blocks"))
def _read(
    kernel: Kernel,
    query: Float[Array, "token head dim"],
    pool: reference.Pool,
    plan: Plan,
    sinks: Float[Array, "head"] | None,
    rope: Rope,
    window: int | None,
    blocks: int,
) -> Float[Array, "token head dim"]:
    _, kv_heads, _, dim = pool.shape
    group, step, queries = query.shape[1] // kv_heads, kernel.step(dim), _lay_out(query, pool, rope)
    schedule = make_schedule(plan, kv_heads, group, window, blocks, step)
    arrays, structure = jax.tree.flatten((schedule.work, queries, pool.reshape(-1, PAGE, dim)))

    def paged_attention(*refs: Ref, **shared_memory: Any) -> None:
        work, *inputs = jax.tree.unflatten(structure, refs[:-2])
        kernel.body(Operands(Walk(work, kv_heads, group, window, blocks, step), *inputs, *refs[-2:]), **shared_memory)

    means, log_totals = plgpu.kernel(
        paged_attention,
        out_type=(
            jax.ShapeDtypeStruct((kv_heads * schedule.slabs, SLAB, dim), queries.rows.dtype),
            jax.ShapeDtypeStruct((kv_heads * schedule.slabs, SLAB), jnp.float32),
        ),
        grid=(blocks,),
        grid_names=("block",),
        **kernel.options(dim, pool.dtype, queries.rows.dtype),
    )(*arrays)
    results = collect(schedule, means.reshape(kv_heads, -1, dim), log_totals.reshape(kv_heads, -1), sinks, group)
    return results.reshape(query.shape)


def _lay_out(query: Float[Array, "token head dim"], pool: reference.Pool, rope: Rope) -> Queries:
    (tokens, _, dim), kv_heads = query.shape, pool.shape[1]
    scaled = (query * (dim**-0.5 / math.log(2))).astype(pool.dtype if pool.dtype.itemsize == 2 else jnp.float16)
    rows = scaled.reshape(tokens, kv_heads, -1, dim).swapaxes(0, 1).reshape(kv_heads, -1, dim)
    return Queries(jnp.pad(rows, [(0, 0), (0, SLAB), (0, 0)]), *map(jnp.asarray, rope.fixed_point()))
