"""The Mosaic GPU kernel: one thread block on each multiprocessor, working through its share of the jobs.

A block has four warpgroups. Two are those of `pipeline`. The other two are *scorers*, which each take one slab of a
job's rows through an online softmax, against the same stages.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from akvjax.attention.hopper.pipeline import BAND, KEYS, MATRIX, PER_COLUMN, PER_ROW, Pipeline, Ref, Ring, Step, across
from akvjax.attention.hopper.schedule import JOB_ROWS, NEVER, SLAB, STEP, Job, Schedule
from akvjax.attention.plan import PAGE, SHIFT
from akvjax.attention.reference import HIDDEN, Pool

_SCORERS = JOB_ROWS // SLAB
_RING_BYTES = 192 * 1024
_WIDENED_STAGES = 2
# A block starts with 128 registers a thread. What the others give up is exactly what the scorers take.
_LOADER_REGISTERS, _TIDIER_REGISTERS, _SCORER_REGISTERS = 24, 40, 224


class Queries(NamedTuple):
    rows: Float[Array, "kv_head _ dim"]
    """In 16 bits, scaled so that scores are in base 2. A slab of padding follows, since slabs are read whole."""
    frequencies: Int[Array, "pair"]
    """With `remainders`, `Rope.fixed_point`."""
    remainders: Float[Array, "pair"]


class _Softmax(NamedTuple):
    peak: Array
    total: Array
    mixed: Array


def run(
    queries: Queries, pool: Pool, schedule: Schedule, window: int | None, group: int, blocks: int
) -> tuple[Float[Array, "kv_head _ dim"], Float[Array, "kv_head _"]]:
    """For each row of each slab, the weighted mean of the values that it saw and the logarithm of their weight."""
    (_, kv_heads, _, dim), dtype = pool.shape, queries.rows.dtype
    operands, structure = jax.tree.flatten((queries, schedule.work, pool.reshape(-1, PAGE, dim)))

    def paged_attention(*refs: Ref, landing: Ring | Ref, ready: Ring, positions: Ref, slabs: Ref) -> None:
        *inputs, means, log_totals = refs
        queries, work, pages = jax.tree.unflatten(structure, inputs)
        landing = landing if isinstance(landing, Ring) else ready._replace(filled=landing)
        pipeline = Pipeline(work, pages, landing, ready, positions, kv_heads, group, window, blocks)
        warpgroup = lax.axis_index("warpgroup")

        @pl.when(warpgroup < _SCORERS)
        def _() -> None:
            plgpu.set_max_registers(_SCORER_REGISTERS, action="increase")
            _Scorer(pipeline, queries, means, log_totals, slabs.at[warpgroup], warpgroup).score()

        @pl.when(warpgroup == _SCORERS)
        def _() -> None:
            plgpu.set_max_registers(_TIDIER_REGISTERS, action="decrease")
            pipeline.tidy()

        @pl.when(warpgroup == _SCORERS + 1)
        def _() -> None:
            plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")
            pipeline.load()

    means, log_totals = plgpu.kernel(
        paged_attention,
        out_type=(
            jax.ShapeDtypeStruct((kv_heads * schedule.slabs, SLAB, dim), dtype),
            jax.ShapeDtypeStruct((kv_heads * schedule.slabs, SLAB), jnp.float32),
        ),
        scratch_types=_shared_memory(dim, pool.dtype, dtype),
        grid=(blocks,),
        grid_names=("block",),
        num_threads=_SCORERS + 2,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(
            # The approximate sine is good to 5e-7 within half a revolution of zero, where angles are reduced to.
            approx_math=True,
            reduction_scratch_bytes=0,
            # A warp rewrites only its own rows of a matrix, and all else is handed over through barriers and fences.
            unsafe_no_auto_barriers=True,
        ),
    )(*operands)
    return means.reshape(kv_heads, -1, dim), log_totals.reshape(kv_heads, -1)


def _shared_memory(dim: int, stored: Any, wide: Any) -> dict[str, Any]:
    def matrices(count: int, height: int, dtype: Any) -> Any:
        swizzled = plgpu.TilingTransform((8, BAND)), plgpu.SwizzleTransform(BAND * dtype.itemsize)
        return plgpu.SMEM((count, height, dim), dtype, transforms=swizzled)

    def ring(stages: int, dtype: Any, writers: int, readers: int) -> Ring:
        barriers = (plgpu.Barrier(num_arrivals=arrivals, num_barriers=stages) for arrivals in (writers, readers))
        return Ring(*[matrices(stages, KEYS, dtype)] * 2, *barriers)

    stages, copies = _RING_BYTES // (2 * KEYS * dim * wide.itemsize), 2 * STEP
    if stored == wide:
        landing = ring(stages, stored, copies, _SCORERS).filled
    else:
        landing, stages = ring(2 * (stages - _WIDENED_STAGES), stored, copies, 1), _WIDENED_STAGES
    return {
        "landing": landing,
        "ready": ring(stages, wide, 1, _SCORERS),
        "positions": plgpu.SMEM((stages, KEYS), jnp.int32),
        "slabs": matrices(_SCORERS, SLAB, wide),
    }


@dataclass(frozen=True)
class _Scorer:
    pipeline: Pipeline
    queries: Queries
    means: Ref
    log_totals: Ref
    slab: Ref
    """In shared memory: the turned queries, and at the end of a job their means."""
    index: Array

    def score(self) -> None:
        """A scorer's whole life."""
        ring = self.pipeline.ready

        def pass_step(step: Step, _: None) -> None:
            plgpu.barrier_arrive(ring.released.at[ring.receive(step.number)])

        def score_job(job: Job, kv_head: Array, count: Array) -> Array:
            # A scorer with no rows still passes every barrier, or it would lose count of their phases.
            return lax.cond(
                self.index * SLAB < job.rows,
                lambda: self._score_slab(job, kv_head, count),
                lambda: self.pipeline.each_step(job, count, pass_step)[0],
            )

        self.pipeline.each_job(score_job)

    def _score_slab(self, job: Job, kv_head: Array, count: Array) -> Array:
        pipeline, ring, first = self.pipeline, self.pipeline.ready, self.index * SLAB
        queries = _read(self.queries.rows.at[kv_head, pl.ds(job.first_row + first, SLAB)], MATRIX)

        def score_step(step: Step, state: tuple[Array, _Softmax]) -> tuple[Array, _Softmax]:
            (turned_by, softmax), shift = state, pipeline.work.slices[step.first_slice, SHIFT]
            pl.when(shift != turned_by)(lambda: self._turn_back(queries, shift))
            stage = ring.receive(step.number)

            def take(keys: int) -> _Softmax:
                rows = stage, pl.ds(0, keys)
                scores = multiply(self.slab, ring.keys.at[rows])
                mask = partial(self._mask, scores, job.place + first, pipeline.positions.at[rows])
                scores = lax.cond(step.whole, lambda: scores, mask) if keys == KEYS else mask()
                return _absorb(softmax, scores, ring.values.at[rows])

            # The tidier has skipped any half of the stage that the step does not reach.
            softmax = lax.cond(step.slices * PAGE <= SLAB, partial(take, SLAB), partial(take, KEYS))
            # Both products have been awaited, so nothing reads the stage any more.
            plgpu.barrier_arrive(ring.released.at[stage])
            return shift, softmax

        empty = _Softmax(
            plgpu.layout_cast(jnp.full(SLAB, HIDDEN, jnp.float32), PER_ROW),
            plgpu.layout_cast(jnp.zeros(SLAB, jnp.float32), PER_ROW),
            plgpu.layout_cast(jnp.zeros(self.slab.shape, jnp.float32), MATRIX),
        )
        count, (_, softmax) = pipeline.each_step(job, count, score_step, (jnp.int32(NEVER), empty))
        destination = kv_head * (self.means.shape[0] // pipeline.kv_heads) + job.first_slab + self.index
        self._store(softmax, destination, jnp.minimum(job.rows - first, SLAB))
        return count

    def _turn_back(self, queries: Array, shift: Array) -> None:
        """Fill the slab with the queries, turned back by `shift` in float32 with the angles of `Rope.turn`."""
        frequencies, remainders = (_read(ref, PER_COLUMN) for ref in self.queries[1:])
        angle = (shift * frequencies).astype(jnp.float32) + shift.astype(jnp.float32) * remainders
        angle *= math.tau / 2**32
        # Columns a multiple of 8 apart are in the same thread, so this moves no data.
        pairs = len(angle)
        first, second = (queries[:, start : start + pairs].astype(jnp.float32) for start in (0, pairs))
        cos, sin = (lax.broadcast_in_dim(function(angle), first.shape, [1]) for function in (jnp.cos, jnp.sin))
        parts = [part.astype(queries.dtype) for part in (first * cos + second * sin, second * cos - first * sin)]
        self.slab[...] = _side_by_side([*parts, queries[:, 2 * pairs :]] if 2 * pairs < queries.shape[1] else parts)
        plgpu.commit_smem()

    def _mask(self, scores: Array, place: Array, positions: Ref) -> Array:
        """Hide the scores of invisible keys."""
        group, window = self.pipeline.group, self.pipeline.window
        queries = lax.div(place + plgpu.broadcasted_iota(jnp.int32, scores.shape, 0, layout=MATRIX), group)
        keys = lax.broadcast_in_dim(_read(positions, PER_COLUMN), scores.shape, [1])
        visible = keys <= queries if window is None else (keys <= queries) & (keys > queries - window)
        return jnp.where(visible, scores, -jnp.inf)

    def _store(self, softmax: _Softmax, destination: Array, rows: Array) -> None:
        # A row that saw any key has a total of 1 or more. One that saw none gets a mean of 0 and a weight of none.
        total = jnp.maximum(softmax.total, 1)
        self.slab[...] = (softmax.mixed * across(1 / total, softmax.mixed)).astype(self.slab.dtype)
        plgpu.commit_smem()

        @pl.loop(0, lax.div(rows + 7, 8))
        def _(index: Array) -> None:
            eight = pl.ds(index * 8, 8)
            plgpu.copy_smem_to_gmem(self.slab.at[eight], self.means.at[destination, eight])

        self.log_totals[destination] = softmax.peak * math.log(2) + jnp.log(total)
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


def _absorb(softmax: _Softmax, scores: Array, values: Ref) -> _Softmax:
    """One step of the online softmax: what was summed so far is rescaled to the new peak."""
    peak = jnp.maximum(softmax.peak, scores.max(axis=1))
    kept, weights = jnp.exp2(softmax.peak - peak), jnp.exp2(scores - across(peak, scores))
    total = softmax.total * kept + weights.sum(axis=1)
    mixed = accumulate(softmax.mixed * across(kept, softmax.mixed), weights.astype(values.dtype), values)
    return _Softmax(peak, total, mixed)


def _read(ref: Ref, layout: Any) -> Array:
    """Load straight into registers, which unlike a tiled copy may start at any row."""
    index = [()] if jax.__version_info__ < (0, 11) else []  # required before 0.11, and gone in 0.12
    return plgpu.load(ref, *index, layout=layout, optimized=False)


def _side_by_side(parts: list[Array]) -> Array:
    if jax.__version_info__ >= (0, 11):
        return jnp.concatenate(parts, axis=1)
    joined = plgpu.ShapeDtypeStruct((SLAB, sum(part.shape[1] for part in parts)), parts[0].dtype, layout=MATRIX)

    @plgpu.inline_mgpu(arg_types=(MATRIX,) * len(parts), return_type=joined)
    def join(_: Any, *parts: Any) -> Any:
        registers = np.concatenate([part.registers for part in parts], axis=1)
        return type(parts[0])(_registers=registers, _layout=parts[0].layout, _is_signed=None)

    return join(*parts)
