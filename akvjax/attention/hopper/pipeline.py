"""The two warpgroups that bring a thread block its keys and values.

The *loader* copies pages into a ring of stages and runs ahead, from one job into the next. The *tidier* makes each
stage fit for the tensor cores. Every warpgroup walks the same steps, and counts them: the count names the stage.
"""

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from akvjax.attention.mosaic.launch import Operands
from akvjax.attention.mosaic.schedule import SLAB
from akvjax.attention.mosaic.softmax import MATRIX, across
from akvjax.attention.mosaic.walk import Ref, Step
from akvjax.attention.plan import PAGE
from akvjax.cache.timeline import NEVER

STEP = 8
"""The most slices in a step."""
KEYS = STEP * PAGE
"""The rows of a stage."""
BAND = 64
"""The columns that are swizzled together, and that the tidier holds at once."""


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


@dataclass(frozen=True)
class Pipeline:
    operands: Operands
    landing: Ring
    """From the loader to the tidier. For a 16-bit pool it is `ready` under another `filled`, and is tidied in place."""
    ready: Ring
    """From the tidier to the scorers."""
    positions: Ref
    """For each stage of `ready` whose step is not whole, its keys' positions: `NEVER` for dead rows."""

    def load(self) -> None:
        """The loader's whole life."""
        walk, ring = self.operands.walk, self.landing

        def load_step(kv_head: Array, step: Step, _: None) -> None:
            slots, stage = walk.slots(step.first_slice, step.slices), ring.claim(step.number)
            for index, slot in enumerate(slots):
                for stages, page in zip((ring.keys, ring.values), self.operands.page_pair(kv_head, slot), strict=True):
                    plgpu.copy_gmem_to_smem(page, stages.at[stage, pl.ds(index * PAGE, PAGE)], ring.filled.at[stage])

        ring.close(walk.each_job(lambda job, head, count: walk.each_step(job, count, partial(load_step, head))[0]))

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

        walk, tidy_step = self.operands.walk, widening if self._widens else in_place
        count = walk.each_job(lambda job, _, count: walk.each_step(job, count, tidy_step)[0])
        if self._widens:
            self.ready.close(count)

    @property
    def _widens(self) -> bool:
        return self.landing.keys.dtype != self.ready.keys.dtype

    def _rewrite(self, step: Step, source: Array, stage: Array) -> None:
        """Note the keys' positions, zero the values of dead rows, and widen entries of 8 bits."""

        @pl.loop(0, lax.div(step.slices * PAGE + SLAB - 1, SLAB))
        def _(part: Array) -> None:
            rows, pages = pl.ds(part * SLAB, SLAB), SLAB // PAGE
            keys = plgpu.broadcasted_iota(jnp.int32, (SLAB, 8), 0, layout=MATRIX).max(axis=1)
            by_page = (self.operands.walk.positions(step, part * pages + at, keys - at * PAGE) for at in range(pages))
            self.positions[stage, rows] = positions = reduce(jnp.minimum, by_page)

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
