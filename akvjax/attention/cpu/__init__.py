"""Segment-batch attention for CPUs, in Numba. `schedule` deals out the work as jobs, `wide` or `narrow`."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from akvjax.attention import plan as plan_module
from akvjax.attention.cpu import job as job_module
from akvjax.attention.cpu import narrow, schedule, wide
from akvjax.attention.cpu.job import HIDDEN, Batch
from akvjax.attention.cpu.schedule import clear, make_jobs, merge, most_results, write
from akvjax.attention.plan import Plan
from akvjax.attention.reference import Pool, rounded
from akvjax.cache.timeline import NEVER
from akvjax.cpu import ffi, pairs
from akvjax.cpu.ffi import argument, result
from akvjax.cpu.simd import HAS_PAIRS, LANES
from akvjax.cpu.team import take_turn
from akvjax.rope import Rope

__all__ = ["attend"]

_WRITE, _JOBS, _MERGE = range(3)  # the phases
_FEW = 8  # tokens, whose write and merge take less time than waiting for a thread would
_TAIL = 16  # floats after the values in a row of results: two are used, and the rest keep rows on cache lines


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
    """See `reference.attend`."""
    tokens, heads, dim = query.shape
    if dim % LANES or rope.width % 16:
        raise ValueError(
            f"the CPU kernel takes head sizes in multiples of {LANES} and rotary widths in multiples of 16, "
            f"not {dim} and {rope.width}"
        )
    sinks = jnp.full(heads, HIDDEN) if sinks is None else sinks
    whole, remainder = rope.fixed_point()
    integers = whole, [window or NEVER], plan.slots, plan.positions, plan.tiles, plan.slices
    arguments = (  # the worker reads them by number
        pool,
        jnp.asarray(query, jnp.float32),
        *(rounded(x, pool.dtype) for x in (key, value)),
        *(jnp.asarray(x, jnp.float32) for x in (sinks, remainder)),
        *(jnp.asarray(x, jnp.int32) for x in integers),
    )
    results = most_results(tokens, heads, pool.shape[1], len(plan.slices))
    scratch = (tokens, heads, 2), (results, dim + _TAIL), (1,)
    shapes = [jax.ShapeDtypeStruct(pool.shape, pool.dtype)]
    shapes += [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (query.shape, *scratch)]
    # Pairs lose less accuracy than a 16-bit pool has lost already. A float32 pool is multiplied as it is.
    kernel = _kernel(ffi.storage(pool.dtype), HAS_PAIRS and pool.dtype != jnp.float32 and not dim % pairs.STRETCH)
    shared = 1 << _JOBS if tokens <= _FEW else -1
    pool, output, *_ = kernel(shapes, *arguments, aliases={0: 0}, shared=shared)
    return output, pool


@cache
def _kernel(dtype: np.dtype, paired: bool) -> ffi.Kernel:
    sources = ffi.fingerprint(job_module, narrow, wide, schedule, plan_module)

    def worker(frame: int, phase: int, share: int, shares: int) -> None:
        assert sources  # puts the fingerprint in the closure
        pool, output = result(frame, 0, dtype, 4), result(frame, 1, np.float32, 3)
        sums, results = result(frame, 2, np.float32, 3), result(frame, 3, np.float32, 2)
        counter = result(frame, 4, np.int32, 1)
        if phase == _WRITE:
            counter[0], slots = 0, argument(frame, 8, np.int32, 1)
            write(pool[0], argument(frame, 2, dtype, 3), slots, share, shares)
            write(pool[1], argument(frame, 3, dtype, 3), slots, share, shares)
            clear(output, sums, argument(frame, 4, np.float32, 1), share, shares)
            return
        batch = Batch(
            query=argument(frame, 1, np.float32, 3),
            pool=pool,
            positions=argument(frame, 9, np.int32, 1),
            slices=argument(frame, 11, np.int32, 2),
            whole=argument(frame, 6, np.int32, 1),
            remainder=argument(frame, 5, np.float32, 1),
            window=argument(frame, 7, np.int32, 1)[0],
        )
        jobs = make_jobs(batch, argument(frame, 10, np.int32, 2))
        if phase == _MERGE:
            for job in jobs:
                merge(output, sums, batch, job, results[job.first_result :], share, shares)
            return
        sizes, turn = (pool.shape[3], len(batch.whole)), take_turn(counter)
        narrow_work = narrow.make_scratch(*sizes)
        while turn < len(jobs):
            job = jobs[-1 - turn]  # a prefill's last tiles are its longest, so they go first
            if job.wide:
                work, in_pairs = wide.make_scratch(*sizes)
                if paired:
                    wide.do(batch, job, work, in_pairs, results[job.first_result :])
                else:
                    wide.do(batch, job, work, None, results[job.first_result :])
            else:
                narrow.do(batch, job, narrow_work, results[job.first_result :])
            turn = take_turn(counter)

    return ffi.Kernel(worker, phases=3)
