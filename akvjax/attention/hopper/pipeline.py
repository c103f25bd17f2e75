"""How a thread block walks through its jobs, and the two warpgroups that bring it keys and values.

The *loader* copies pages into a ring of stages and runs ahead, from one job into the next. The *tidier* makes each
stage fit for the tensor cores. Every warpgroup walks the same steps, and counts them: the count names the stage.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from akvjax.attention.hopper.schedule import NEVER, SLAB, STEP, Job, Work
from akvjax.attention.plan import LENGTH, PAGE, POSITION, SLOT

Ref = Any

KEYS = STEP * PAGE
"""The rows of a stage."""
BAND = 64
"""The columns that are swizzled together, and that the tidier holds at once."""
MATRIX = plgpu.Layout.WGMMA
PER_ROW, PER_COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)


class Ring(NamedTuple):
    """Stages of keys and values in shared memory, with two barriers for each."""

    keys: Ref
    values: Ref
    filled: Ref
    released: Ref

    def claim(self, count: Array) -> Array:
        """The stage for a step's writer, once the readers have finished with what it held."""
        stage = lax.rem(count, self.keys.shape[0])
        pl.when(count >= self.keys.shape[0])(lambda: plgpu.barrier_wait(self.released.at[stage]))
        return stage

    def receive(self, count: Array) -> Array:
        """The stage for a step's reader, once the writer has filled it."""
        stage = lax.rem(count, self.keys.shape[0])
        plgpu.barrier_wait(self.filled.at[stage])
        return stage

    def close(self, count: Array) -> None:
        """The writer's last act: every phase of a barrier must be awaited before it is freed."""
        pl.loop(0, jnp.minimum(count, self.keys.shape[0]))(lambda stage: plgpu.barrier_wait(self.released.at[stage]))


class Step(NamedTuple):
    number: Array
    first_slice: Array
    slices: Array
    whole: Array
    """Whether it has `STEP` pages and each of the job's rows sees all of them, so that nothing need be masked."""


@dataclass(frozen=True)
class Pipeline:
    work: Work
    pages: Ref
    landing: Ring
    """From the loader to the tidier. For a 16-bit pool it is `ready` under another `filled`, and is tidied in place."""
    ready: Ring
    """From the tidier to the scorers."""
    positions: Ref
    """For each stage of `ready` whose step is not whole, its keys' positions: `NEVER` for dead rows."""

    kv_heads: int
    group: int
    window: int | None
    blocks: int

    def each_job(self, do: Callable[[Job, Array, Array], Array]) -> Array:
        """Call `do(job, KV head, count of steps)` for each of this block's jobs. It gives the new count."""
        block, jobs = lax.axis_index("block"), self.work.jobs

        def deal(lap: Array) -> tuple[Job, Array]:
            # Jobs come longest first, so dealing them back and forth evens out the blocks' totals.
            dealt = lap * self.blocks + jnp.where(lax.rem(lap, 2) == 0, block, self.blocks - 1 - block)
            index = jnp.minimum(lax.div(dealt, self.kv_heads), jobs.shape[0] - 1)
            return Job(*(jobs[index, field] for field in range(jobs.shape[1]))), lax.rem(dealt, self.kv_heads)

        def do_lap(carried: tuple[Job, Array, Array, Array]) -> tuple[Job, Array, Array, Array]:
            job, kv_head, lap, count = carried
            count = do(job, kv_head, count)
            return *deal(lap + 1), lap + 1, count

        zero = jnp.int32(0)
        return lax.while_loop(lambda carried: carried[0].rows > 0, do_lap, (*deal(zero), zero, zero))[-1]

    def each_step(self, job: Job, count: Array, do: Callable[[Step, Any], Any], state: Any = None) -> tuple[Array, Any]:
        """Thread `state` through a job's steps. Give the new count of steps, and the last state."""
        earliest, latest = lax.div(job.place, self.group), lax.div(job.place + job.rows - 1, self.group)

        def do_step(carried: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            first, count, state = carried
            slices = jnp.minimum(self.work.step_slices[first], job.stop_slice - first)
            whole = (slices == STEP) & (self.work.whole_from[first] <= earliest)
            if self.window is not None:
                whole &= latest - self.work.slices[first, POSITION] < self.window
            return first + slices, count + 1, do(Step(count, first, slices, whole), state)

        return lax.while_loop(lambda carried: carried[0] < job.stop_slice, do_step, (job.first_slice, count, state))[1:]

    def load(self) -> None:
        """The loader's whole life."""
        pages_per_head, ring = self.pages.shape[0] // (2 * self.kv_heads), self.landing

        def load_step(kv_head: Array, step: Step, _: None) -> None:
            # A barrier counts a fixed number of copies, so a short step repeats its first page.
            slots = [self.work.slices[step.first_slice + index, SLOT] for index in range(STEP)]
            stage = ring.claim(step.number)
            for index, slot in enumerate(slots):
                # A signed division would take registers that the loader does not have.
                page = jnp.where(index < step.slices, slot, slots[0]) >> (PAGE.bit_length() - 1)
                for stages, head in ((ring.keys, kv_head), (ring.values, self.kv_heads + kv_head)):
                    rows = stages.at[stage, pl.ds(index * PAGE, PAGE)]
                    plgpu.copy_gmem_to_smem(self.pages.at[head * pages_per_head + page], rows, ring.filled.at[stage])

        ring.close(self.each_job(lambda job, head, count: self.each_step(job, count, partial(load_step, head))[0]))

    def tidy(self) -> None:
        """The tidier's whole life."""

        def in_place(step: Step, _: None) -> None:
            stage = self.landing.receive(step.number)
            pl.when(~step.whole)(lambda: self._rewrite(step, stage, stage))
            plgpu.barrier_arrive(self.ready.filled.at[stage])

        def widening(step: Step, _: None) -> None:
            source, stage = self.landing.receive(step.number), self.ready.claim(step.number)
            self._rewrite(step, source, stage)
            plgpu.barrier_arrive(self.ready.filled.at[stage])
            plgpu.barrier_arrive(self.landing.released.at[source])

        tidy_step = widening if self._widens else in_place
        count = self.each_job(lambda job, _, count: self.each_step(job, count, tidy_step)[0])
        if self._widens:
            self.ready.close(count)

    @property
    def _widens(self) -> bool:
        return self.landing.keys.dtype != self.ready.keys.dtype

    def _rewrite(self, step: Step, source: Array, stage: Array) -> None:
        """Note the keys' positions, zero the values of dead rows, and widen entries of 8 bits."""

        @pl.loop(0, lax.div(step.slices * PAGE + SLAB - 1, SLAB))
        def _(part: Array) -> None:
            rows = pl.ds(part * SLAB, SLAB)
            self.positions[stage, rows] = positions = self._key_positions(step, part * (SLAB // PAGE))

            def landed(stages: Ref, columns: Any) -> Array:
                return plgpu.layout_cast(stages[source, rows, columns], MATRIX).astype(self.ready.keys.dtype)

            @pl.loop(0, self.ready.keys.shape[2] // BAND)
            def _(band: Array) -> None:
                columns = pl.ds(band * BAND, BAND)
                if self._widens:
                    self.ready.keys[stage, rows, columns] = landed(self.landing.keys, columns)
                # A dead row may hold NaN, which a weight of zero would not remove.
                values = landed(self.landing.values, columns)
                self.ready.values[stage, rows, columns] = jnp.where(across(positions, values) < NEVER, values, 0)

        # This orders the writes before the products, and the reads before the copy that refills the stage.
        plgpu.commit_smem()

    def _key_positions(self, step: Step, first_page: Array) -> Array:
        """The positions of `SLAB` keys of a step, or `NEVER` for dead rows."""
        key = plgpu.broadcasted_iota(jnp.int32, (SLAB, 8), 0, layout=MATRIX).max(axis=1)
        positions = plgpu.layout_cast(jnp.full(SLAB, NEVER, jnp.int32), PER_ROW)
        for page in range(SLAB // PAGE):
            row = step.first_slice + first_page + page
            slot, length, position = (self.work.slices[row, column] for column in (SLOT, LENGTH, POSITION))
            within = key - (page * PAGE + (slot & (PAGE - 1)))
            live = (within >= 0) & (within < jnp.where(first_page + page < step.slices, length, 0))
            positions = jnp.where(live, position + within, positions)
        return positions


def across(per_row: Array, matrix: Array) -> Array:
    return lax.broadcast_in_dim(per_row, matrix.shape, [0])
