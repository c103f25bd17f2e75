"""One thread block on each multiprocessor, working through its share of the jobs.

A block has four warpgroups. Two are those of `pipeline`. The other two are *scorers*, which each take one slab of a
job's rows through an online softmax, against the same stages.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from akvjax.attention.hopper.pipeline import BAND, KEYS, STEP, Pipeline, Ring
from akvjax.attention.mosaic.launch import Operands
from akvjax.attention.mosaic.schedule import JOB_ROWS, SLAB, Job
from akvjax.attention.mosaic.softmax import PER_COLUMN, Softmax, masked, read, swizzled
from akvjax.attention.mosaic.walk import Ref, Step
from akvjax.attention.plan import PAGE
from akvjax.cache.timeline import NEVER

_SCORERS = JOB_ROWS // SLAB
_RING_BYTES = 192 * 1024
_WIDENED_STAGES = 2
# A block starts with 128 registers a thread. What the others give up is exactly what the scorers take.
_LOADER_REGISTERS, _TIDIER_REGISTERS, _SCORER_REGISTERS = 24, 40, 224


def options(dim: int, stored: Any, wide: Any) -> dict[str, Any]:
    def ring(stages: int, dtype: Any, writers: int, readers: int) -> Ring:
        barriers = (plgpu.Barrier(num_arrivals=arrivals, num_barriers=stages) for arrivals in (writers, readers))
        return Ring(*[swizzled((stages, KEYS, dim), dtype, BAND)] * 2, *barriers)

    stages, copies = _RING_BYTES // (2 * KEYS * dim * wide.itemsize), 2 * STEP
    if stored == wide:
        landing = ring(stages, stored, copies, _SCORERS).filled
    else:
        landing, stages = ring(2 * (stages - _WIDENED_STAGES), stored, copies, 1), _WIDENED_STAGES
    return {
        "scratch_types": {
            "landing": landing,
            "ready": ring(stages, wide, 1, _SCORERS),
            "positions": plgpu.SMEM((stages, KEYS), jnp.int32),
            "slabs": swizzled((_SCORERS, SLAB, dim), wide, BAND),
        },
        "num_threads": _SCORERS + 2,
        "thread_name": "warpgroup",
        # A warp rewrites only its own rows of a matrix, and all else is handed over through barriers and fences.
        "compiler_params": plgpu.CompilerParams(
            approx_math=True, reduction_scratch_bytes=0, unsafe_no_auto_barriers=True
        ),
    }


def body(operands: Operands, *, landing: Ring | Ref, ready: Ring, positions: Ref, slabs: Ref) -> None:
    landing = landing if isinstance(landing, Ring) else ready._replace(filled=landing)
    pipeline, warpgroup = Pipeline(operands, landing, ready, positions), lax.axis_index("warpgroup")

    @pl.when(warpgroup < _SCORERS)
    def _() -> None:
        plgpu.set_max_registers(_SCORER_REGISTERS, action="increase")
        _Scorer(operands, ready, positions, slabs.at[warpgroup], warpgroup).score()

    @pl.when(warpgroup == _SCORERS)
    def _() -> None:
        plgpu.set_max_registers(_TIDIER_REGISTERS, action="decrease")
        pipeline.tidy()

    @pl.when(warpgroup == _SCORERS + 1)
    def _() -> None:
        plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")
        pipeline.load()


@dataclass(frozen=True)
class _Scorer:
    operands: Operands
    ring: Ring
    positions: Ref
    slab: Ref
    """In shared memory: the turned queries, and at the end of a job their means."""
    index: Array

    def score(self) -> None:
        """A scorer's whole life."""
        walk, ring = self.operands.walk, self.ring

        def pass_step(step: Step, _: None) -> None:
            plgpu.barrier_arrive(ring.released.at[ring.receive(step.number)])

        def score_job(job: Job, kv_head: Array, count: Array) -> Array:
            # A scorer with no rows still passes every barrier, or it would lose count of their phases.
            return lax.cond(
                self.index * SLAB < job.rows,
                lambda: self._score_slab(job, kv_head, count),
                lambda: walk.each_step(job, count, pass_step)[0],
            )

        walk.each_job(score_job)

    def _score_slab(self, job: Job, kv_head: Array, count: Array) -> Array:
        walk, ring, first = self.operands.walk, self.ring, self.index * SLAB
        queries = self.operands.queries.slab(kv_head, job.first_row + first)

        def score_step(step: Step, state: tuple[Array, Softmax]) -> tuple[Array, Softmax]:
            (turned_by, softmax), shift = state, walk.shift(step)
            pl.when(shift != turned_by)(lambda: self._fill_slab(self.operands.queries.turned_back(queries, shift)))
            stage = ring.receive(step.number)

            def take(keys: int) -> Softmax:
                rows = stage, pl.ds(0, keys)
                scores = multiply(self.slab, ring.keys.at[rows])

                def mask() -> Array:
                    positions = lax.broadcast_in_dim(read(self.positions.at[rows], PER_COLUMN), scores.shape, [1])
                    return masked(scores, positions, job.place + first, walk)

                new, weights = softmax.absorb(lax.cond(step.whole, lambda: scores, mask) if keys == KEYS else mask())
                return new._replace(mixed=accumulate(new.mixed, weights.astype(self.slab.dtype), ring.values.at[rows]))

            # The tidier has skipped any half of the stage that the step does not reach.
            softmax = lax.cond(step.slices * PAGE <= SLAB, partial(take, SLAB), partial(take, KEYS))
            # Both products have been awaited, so nothing reads the stage any more.
            plgpu.barrier_arrive(ring.released.at[stage])
            return shift, softmax

        count, (_, softmax) = walk.each_step(
            job, count, score_step, (jnp.int32(NEVER), Softmax.empty(queries.shape[1]))
        )
        destination = self.operands.destination(kv_head, job.first_slab + self.index)
        self._store(softmax, destination, jnp.minimum(job.rows - first, SLAB))
        return count

    def _fill_slab(self, rows: Array) -> None:
        self.slab[...] = rows.astype(self.slab.dtype)
        plgpu.commit_smem()

    def _store(self, softmax: Softmax, destination: Array, rows: Array) -> None:
        self._fill_slab(softmax.means())

        @pl.loop(0, lax.div(rows + 7, 8))
        def _(index: Array) -> None:
            eight = pl.ds(index * 8, 8)
            plgpu.copy_smem_to_gmem(self.slab.at[eight], self.operands.means.at[destination, eight])

        self.operands.log_totals[destination] = softmax.log_totals()
        # The next job's queries go to the same buffer.
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def multiply(queries: Ref, keys: Ref) -> Array:
    """`queries @ keys.T` on the tensor cores. Reading the accumulator awaits the product."""

    def product(accumulator: Ref) -> Array:
        plgpu.wgmma(accumulator, queries, keys.transpose((1, 0)))
        return accumulator[...]

    return pl.run_scoped(product, plgpu.ACC((SLAB, keys.shape[0]), jnp.float32))


def accumulate(mixed: Array, weights: Array, values: Ref) -> Array:
    """`mixed + weights @ values` on the tensor cores. Leaving `run_state` awaits the product."""
    return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, weights, values))(plgpu.ACC.init(mixed))
