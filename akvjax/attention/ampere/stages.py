"""The ring of stages through which a thread block reads keys and values, a few steps ahead of its products."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from akvjax.attention.mosaic.launch import Operands
from akvjax.attention.mosaic.schedule import Job
from akvjax.attention.mosaic.softmax import swizzled
from akvjax.attention.mosaic.walk import Ref, Step
from akvjax.attention.plan import PAGE
from akvjax.cache.timeline import NEVER

BAND = 32
"""The columns that are swizzled together. A copy takes at least four tiles of 8 rows, and a page has two in a band."""
_STAGE_BYTES = 16 * 1024


def step_for(dim: int) -> int:
    """The slices whose 16-bit keys and values fill a stage."""
    return _STAGE_BYTES // (2 * PAGE * dim * 2)


def in_rows(shape: tuple[int, ...]) -> Any:
    """The layout in which a thread moves 8 neighbouring entries at once."""
    return plgpu.Layout.SMEM_GMEM_COPY(shape, jnp.float16, swizzle=2 * BAND)


def shared_memory(room: int, dim: int, stored: Any, wide: Any) -> dict[str, Any]:
    """As many stages as fit in `room` bytes, one of them for widened entries if the pool has 8 bits."""
    stage, stages = (2 * step_for(dim) * PAGE, dim), room // _STAGE_BYTES
    if stored == wide:
        return {"ring": swizzled((stages, *stage), wide, BAND)}
    return {"ring": swizzled((2 * (stages - 1), *stage), stored, BAND), "widened": swizzled(stage, wide, BAND)}


class Cursor(NamedTuple):
    """How far a job's copies have got."""

    next_slice: Array
    steps: Array


@dataclass(frozen=True)
class Stages:
    operands: Operands
    job: Job
    kv_head: Array
    ring: Ref
    """A stage is a step's pages of keys, then its pages of values."""
    widened: Ref | None

    def start(self) -> Cursor:
        """Request all stages but one."""
        first = Cursor(self.job.first_slice, jnp.int32(0))
        return lax.fori_loop(1, self.ring.shape[0], lambda _, cursor: self._request(cursor), first)

    def receive(self, step: Step, cursor: Cursor) -> tuple[Ref, Ref, Cursor]:
        """Await a step's keys and values, and request another step's into the stage of the one before."""
        later = self.ring.shape[0] - 2
        # A wait leaves a fixed number of copies in flight. It ends with a barrier, past which no warp reads that stage.
        lax.cond(
            cursor.steps - step.number > later,
            lambda: plgpu.wait_gmem_to_smem(later * 2 * self.operands.walk.step),
            lambda: plgpu.wait_gmem_to_smem(0),
        )
        cursor, stage = self._request(cursor), self.ring.at[lax.rem(step.number, self.ring.shape[0])]
        if self.widened is not None:
            self.widened[...], stage = widen(stage), self.widened
        half = stage.shape[0] // 2
        keys, values = stage.at[pl.ds(0, half)], stage.at[pl.ds(half, half)]
        pl.when(~step.whole)(lambda: self._zero_dead(step, values))
        return keys, values, cursor

    def _request(self, cursor: Cursor) -> Cursor:
        walk, first = self.operands.walk, cursor.next_slice

        def copy() -> Cursor:
            slices, stage = walk.slices_from(first, self.job), lax.rem(cursor.steps, self.ring.shape[0])
            for index, slot in enumerate(walk.slots(first, slices)):
                for which, page in enumerate(self.operands.page_pair(self.kv_head, slot)):
                    rows = self.ring.at[stage, pl.ds((which * walk.step + index) * PAGE, PAGE)]
                    plgpu.copy_gmem_to_smem(page, rows, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
            return Cursor(first + slices, cursor.steps + 1)

        return lax.cond(first < self.job.stop_slice, copy, lambda: cursor)

    def _zero_dead(self, step: Step, values: Ref) -> None:
        """A dead row may hold NaN, which a weight of zero would not remove."""
        walk, shape = self.operands.walk, (PAGE, values.shape[1])

        @pl.loop(0, walk.step)
        def _(page: Array) -> None:
            rows, layout = pl.ds(page * PAGE, PAGE), in_rows(shape)
            positions = walk.positions(step, page, plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=layout))
            values[rows] = jnp.where(positions < NEVER, plgpu.load(values.at[rows], layout=layout), 0)


def widen(stage: Ref) -> Array:
    """8-bit floats as float16, which an sm_80 has no instruction for. Their fields are moved into place."""
    entries = plgpu.load(stage, layout=in_rows(stage.shape), optimized=False)
    top = lax.bitcast_convert_type(entries, jnp.int8).astype(jnp.int16) << 8
    if entries.dtype == jnp.float8_e5m2:
        return lax.bitcast_convert_type(top, jnp.float16)
    # The exponent is one bit shorter, and its bias is less by 8.
    return lax.bitcast_convert_type(top >> 1 & ~0x4000, jnp.float16) * 2**8
