"""The Mosaic GPU kernel: one thread block on each multiprocessor, working through its share of the jobs.

A block has three warpgroups. The *loader* copies pages into a ring of stages and runs ahead, from one job into the
next. Two *scorers* each take one slab of a job's rows, against the same stages. All three walk the same steps, and
count them: the count names the stage.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from akvjax.attention.hopper.schedule import JOB_ROWS, NEVER, SLAB, STEP, Jobs, Schedule, Work
from akvjax.attention.plan import LENGTH, PAGE, POSITION, SHIFT, SLOT
from akvjax.attention.reference import HIDDEN, Pool

Ref = Any
State = TypeVar("State")

_KEYS = STEP * PAGE
_SCORERS = JOB_ROWS // SLAB
_SWIZZLE_WIDTH = 64  # 16-bit columns in the 128 bytes that are swizzled together
_RING_BYTES = 128 * 1024
# A block starts with 168 registers a thread. What the loader gives up is exactly what the scorers take.
_LOADER_REGISTERS, _SCORER_REGISTERS = 40, 232

_MATRIX = plgpu.Layout.WGMMA
_PER_ROW, _PER_COLUMN = _MATRIX.reduce(1), _MATRIX.reduce(0)


class Queries(NamedTuple):
    """Rows scaled so that scores are in base 2, and followed by a slab of padding, since slabs are read whole."""

    straight: Float[Array, "kv_head _ dim"]
    quarter_turned: Float[Array, "kv_head _ dim"]
    """With this, any turn is elementwise, and needs no shuffle between a dimension and its pair."""
    frequencies: Int[Array, "dim"]
    """With `remainders`, `Rope.fixed_point` for each dimension: zero past the rotary width."""
    remainders: Float[Array, "dim"]


class _Softmax(NamedTuple):
    peak: Array
    total: Array
    mixed: Array


def run(
    queries: Queries, pool: Pool, schedule: Schedule, window: int | None, group: int, blocks: int
) -> tuple[Float[Array, "kv_head _ dim"], Float[Array, "kv_head _"]]:
    """For each row of each slab, the weighted mean of the values that it saw and the logarithm of their weight."""
    _, kv_heads, _, dim = pool.shape
    stages = _RING_BYTES // (2 * _KEYS * dim * pool.dtype.itemsize)
    operands, structure = jax.tree.flatten((queries, schedule.work, pool.reshape(-1, PAGE, dim)))

    def paged_attention(*refs: Ref, **scratch: Ref) -> None:
        *inputs, means, log_totals = refs
        queries, work, pages = jax.tree.unflatten(structure, inputs)
        block = _Block(queries, work, pages, means, log_totals, window=window, group=group, blocks=blocks, **scratch)
        warpgroup = lax.axis_index("warpgroup")
        pl.when(warpgroup < _SCORERS)(lambda: block.score(warpgroup))
        pl.when(warpgroup == _SCORERS)(block.load)

    def matrices(count: int, height: int) -> Any:
        swizzled = plgpu.TilingTransform((8, _SWIZZLE_WIDTH)), plgpu.SwizzleTransform(128)
        return plgpu.SMEM((count, height, dim), pool.dtype, transforms=swizzled)

    means, log_totals = plgpu.kernel(
        paged_attention,
        out_type=(
            jax.ShapeDtypeStruct((kv_heads * schedule.slabs, SLAB, dim), pool.dtype),
            jax.ShapeDtypeStruct((kv_heads * schedule.slabs, SLAB), jnp.float32),
        ),
        scratch_types={
            "keys": matrices(stages, _KEYS),
            "values": matrices(stages + _SCORERS, _KEYS),
            "slabs": matrices(_SCORERS, SLAB),
            "slab_totals": plgpu.SMEM((_SCORERS, SLAB), jnp.float32),
            "landed": plgpu.Barrier(num_arrivals=2 * STEP, num_barriers=stages),
            "released": plgpu.Barrier(num_arrivals=_SCORERS, num_barriers=stages),
        },
        grid=(blocks,),
        grid_names=("block",),
        num_threads=_SCORERS + 1,
        thread_name="warpgroup",
        # The approximate sine is good to 5e-7 within half a revolution of zero, which is where angles are reduced to.
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(*operands)
    return means.reshape(kv_heads, -1, dim), log_totals.reshape(kv_heads, -1)


@dataclass(frozen=True)
class _Block:
    """One thread block's view of memory."""

    # In global memory.
    queries: Queries
    work: Work
    pages: Ref
    means: Ref
    log_totals: Ref

    # In shared memory.
    keys: Ref
    values: Ref
    """The ring, then one buffer for each scorer's copy of a stage with its dead rows zeroed."""
    slabs: Ref
    """Each scorer's turned queries, and at the end of a job its means."""
    slab_totals: Ref
    landed: Ref
    """A stage's barrier, passed when its copies have arrived."""
    released: Ref
    """A stage's barrier, passed when both scorers have finished with it."""

    window: int | None
    group: int
    blocks: int

    @property
    def kv_heads(self) -> int:
        return self.queries.straight.shape[0]

    @property
    def stages(self) -> int:
        return self.keys.shape[0]

    def load(self) -> None:
        """The loader's whole life."""
        plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")
        pages_per_head = self.pages.shape[0] // (2 * self.kv_heads)

        def load_job(job: Jobs, kv_head: Array, step: Array) -> Array:
            def load_step(first: Array, stop: Array, step: Array, _: None) -> None:
                stage = lax.rem(step, self.stages)
                # A barrier counts a fixed number of copies, so a short step repeats its last page.
                slots = [self.work.slices[jnp.minimum(first + index, stop - 1), SLOT] for index in range(STEP)]
                pl.when(step >= self.stages)(lambda: plgpu.barrier_wait(self.released.at[stage]))
                for ring, head in ((self.keys, kv_head), (self.values, self.kv_heads + kv_head)):
                    for index, slot in enumerate(slots):
                        page = self.pages.at[head * pages_per_head + lax.div(slot, PAGE)]
                        plgpu.copy_gmem_to_smem(page, ring.at[stage, pl.ds(index * PAGE, PAGE)], self.landed.at[stage])

            return self._each_step(job, step, load_step, None)[0]

        steps = self._each_job(load_job)
        # Every phase of a barrier must be awaited before it is freed.
        pl.loop(0, jnp.minimum(steps, self.stages))(lambda stage: plgpu.barrier_wait(self.released.at[stage]))

    def score(self, scorer: Array) -> None:
        """A scorer's whole life."""
        plgpu.set_max_registers(_SCORER_REGISTERS, action="increase")

        def pass_step(_first: Array, _stop: Array, step: Array, _: None) -> None:
            stage = lax.rem(step, self.stages)
            plgpu.barrier_wait(self.landed.at[stage])
            plgpu.barrier_arrive(self.released.at[stage])

        def score_job(job: Jobs, kv_head: Array, step: Array) -> Array:
            # A scorer with no rows still passes every barrier, or it would lose count of their phases.
            return lax.cond(
                scorer * SLAB < job.rows,
                lambda: self._score_slab(job, kv_head, step, scorer),
                lambda: self._each_step(job, step, pass_step, None)[0],
            )

        self._each_job(score_job)

    def _each_job(self, do: Callable[[Jobs, Array, Array], Array]) -> Array:
        """Thread the count of steps through this block's jobs."""
        block, count = lax.axis_index("block"), self.work.job_count[0] * self.kv_heads

        def dealt(lap: Array) -> Array:
            # Jobs come longest first, so dealing them back and forth evens out the blocks' totals.
            return lap * self.blocks + jnp.where(lax.rem(lap, 2) == 0, block, self.blocks - 1 - block)

        def do_lap(lap: Array, step: Array) -> Array:
            index, kv_head = lax.div(dealt(lap), self.kv_heads), lax.rem(dealt(lap), self.kv_heads)
            return do(Jobs(*(column[index] for column in self.work.jobs)), kv_head, step)

        laps = lax.div(count, self.blocks)
        return lax.fori_loop(0, jnp.where(dealt(laps) < count, laps + 1, laps), do_lap, jnp.int32(0))

    def _each_step(
        self,
        job: Jobs,
        step: Array,
        do: Callable[[Array, Array, Array, State], State],
        state: State,
        begin_run: Callable[[Array], None] = lambda first: None,
    ) -> tuple[Array, State]:
        """Call `do(first slice, end of its run, step, state)` for each step. No step crosses the end of a run."""

        def do_run(carried: tuple[Array, Array, State]) -> tuple[Array, Array, State]:
            first, step, state = carried
            stop = jnp.minimum(self.work.run_stops[first], job.stop_slice)
            steps = lax.div(stop - first + STEP - 1, STEP)
            begin_run(first)
            state = lax.fori_loop(0, steps, lambda i, state: do(first + i * STEP, stop, step + i, state), state)
            return stop, step + steps, state

        return lax.while_loop(lambda carried: carried[0] < job.stop_slice, do_run, (job.first_slice, step, state))[1:]

    def _score_slab(self, job: Jobs, kv_head: Array, step: Array, scorer: Array) -> Array:
        slab, place = self.slabs.at[scorer], job.place + scorer * SLAB
        rows = pl.ds(job.first_row + scorer * SLAB, SLAB)

        def begin_run(first: Array) -> None:
            shift = self.work.slices[first, SHIFT]
            # The whole width at once, beside the running sums, would spill registers.
            for columns in (pl.ds(start, _SWIZZLE_WIDTH) for start in range(0, slab.shape[1], _SWIZZLE_WIDTH)):
                slab[:, columns] = self._turned_back(kv_head, rows, columns, shift).astype(slab.dtype)
            plgpu.commit_smem()

        def score_step(first: Array, stop: Array, step: Array, softmax: _Softmax) -> _Softmax:
            stage, spare = lax.rem(step, self.stages), self.stages + scorer
            whole = self._sees_whole_step(place, first, stop)
            plgpu.barrier_wait(self.landed.at[stage])
            scores = multiply(slab, self.keys.at[stage])
            scores = lax.cond(whole, lambda: scores, lambda: self._mask(scores, place, first, stop, stage, spare))
            softmax = _absorb(softmax, scores, self.values.at[jnp.where(whole, stage, spare)])
            # Both products have been awaited, so nothing reads the stage any more.
            plgpu.barrier_arrive(self.released.at[stage])
            return softmax

        empty = _Softmax(
            plgpu.layout_cast(jnp.full(SLAB, HIDDEN, jnp.float32), _PER_ROW),
            plgpu.layout_cast(jnp.zeros(SLAB, jnp.float32), _PER_ROW),
            plgpu.layout_cast(jnp.zeros(slab.shape, jnp.float32), _MATRIX),
        )
        step, softmax = self._each_step(job, step, score_step, empty, begin_run)
        self._store(softmax, kv_head * (self.means.shape[0] // self.kv_heads) + job.first_slab + scorer, scorer)
        return step

    def _turned_back(self, kv_head: Array, rows: Any, columns: Any, shift: Array) -> Array:
        """Float32 queries, turned back by `shift` with the angles of `Rope.turn`."""
        frequencies, remainders = (_read(ref.at[columns], _PER_COLUMN) for ref in self.queries[2:])
        angle = (shift * frequencies).astype(jnp.float32) + shift.astype(jnp.float32) * remainders
        angle *= math.tau / 2**32
        straight, quarter_turned = (_read(ref.at[kv_head, rows, columns], _MATRIX) for ref in self.queries[:2])
        cos, sin = (lax.broadcast_in_dim(function(angle), straight.shape, [1]) for function in (jnp.cos, jnp.sin))
        return straight * cos - quarter_turned * sin

    def _sees_whole_step(self, place: Array, first: Array, stop: Array) -> Array:
        """Whether every row of a slab sees every row of a step's pages, so that nothing need be masked."""
        whole = (first + STEP <= stop) & (self.work.whole_from[first] <= lax.div(place, self.group))
        if self.window is None:
            return whole
        return whole & (lax.div(place + SLAB - 1, self.group) - self.work.slices[first, POSITION] < self.window)

    def _mask(self, scores: Array, place: Array, first: Array, stop: Array, stage: Array, spare: Array) -> Array:
        """Hide the scores of invisible keys, and copy the stage's values to `spare` with dead rows zeroed."""
        stretches = []
        for index in range(STEP):
            row = jnp.minimum(first + index, stop - 1)
            slot, length, position = (self.work.slices[row, column] for column in (SLOT, LENGTH, POSITION))
            stretches.append((lax.rem(slot, PAGE), jnp.where(first + index < stop, length, 0), position))

        def key_positions(shape: tuple[int, ...], axis: int) -> Array:
            key = plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=_MATRIX)
            positions = plgpu.layout_cast(jnp.full(shape, NEVER, jnp.int32), _MATRIX)
            for index, (start, length, position) in enumerate(stretches):
                # A register's page is known when compiling, so all but one of these tests fold away.
                within = (key & (PAGE - 1)) - start
                live = (key & -PAGE == index * PAGE) & (within >= 0) & (within < length)
                positions = jnp.where(live, position + within, positions)
            return positions

        # A dead row may hold NaN, which a weight of zero would not remove. The other scorer is reading the stage.
        values = self.values[stage]
        self.values[spare] = jnp.where(key_positions(values.shape, 0) < NEVER, values, 0)
        # This orders the write before the product that reads it, and the read before the copy that refills the stage.
        plgpu.commit_smem()

        places = place + plgpu.broadcasted_iota(jnp.int32, scores.shape, 0, layout=_MATRIX)
        distance = lax.div(places, self.group) - key_positions(scores.shape, 1)
        visible = distance >= 0 if self.window is None else (distance >= 0) & (distance < self.window)
        return jnp.where(visible, scores, -jnp.inf)

    def _store(self, softmax: _Softmax, destination: Array, scorer: Array) -> None:
        # A row that saw any key has a total of 1 or more. One that saw none gets a mean of 0 and a weight of none.
        total = jnp.maximum(softmax.total, 1)
        self.slabs[scorer] = (softmax.mixed * _across(1 / total, softmax.mixed)).astype(self.slabs.dtype)
        self.slab_totals[scorer] = softmax.peak * math.log(2) + jnp.log(total)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(self.slabs.at[scorer], self.means.at[destination])
        plgpu.copy_smem_to_gmem(self.slab_totals.at[scorer], self.log_totals.at[destination])
        # The next job's queries go to the same buffer.
        plgpu.wait_smem_to_gmem(0)


def multiply(queries: Ref, keys: Ref) -> Array:
    """`queries @ keys.T` on the tensor cores. Reading the accumulator awaits the product."""

    def product(accumulator: Ref) -> Array:
        plgpu.wgmma(accumulator, queries, keys.transpose((1, 0)))
        return accumulator[...]

    return pl.run_scoped(product, plgpu.ACC((SLAB, _KEYS), jnp.float32))


def accumulate(mixed: Array, weights: Array, values: Ref) -> Array:
    """`mixed + weights @ values` on the tensor cores. Leaving `run_state` awaits the product."""
    return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, weights, values))(plgpu.ACC.init(mixed))


def _absorb(softmax: _Softmax, scores: Array, values: Ref) -> _Softmax:
    """One step of the online softmax: what was summed so far is rescaled to the new peak."""
    peak = jnp.maximum(softmax.peak, scores.max(axis=1))
    kept, weights = jnp.exp2(softmax.peak - peak), jnp.exp2(scores - _across(peak, scores))
    total = softmax.total * kept + weights.sum(axis=1)
    mixed = accumulate(softmax.mixed * _across(kept, softmax.mixed), weights.astype(values.dtype), values)
    return _Softmax(peak, total, mixed)


def _across(per_row: Array, matrix: Array) -> Array:
    return lax.broadcast_in_dim(per_row, matrix.shape, [0])


def _read(ref: Ref, layout: Any) -> Array:
    """Load from global memory straight into registers, which unlike a tiled copy may start at any row."""
    index = [()] if jax.__version_info__ < (0, 11) else []  # required before 0.11, and gone in 0.12
    return plgpu.load(ref, *index, layout=layout, optimized=False)
