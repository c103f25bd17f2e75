"""Two thread blocks on each multiprocessor, so that one computes while the other waits.

A block is one warpgroup. It takes both slabs of a job through an online softmax, so that they share each load of keys
and values from shared memory, which would otherwise be the bottleneck.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from akvjax.attention.ampere.stages import BAND, Cursor, Stages, in_rows, shared_memory
from akvjax.attention.mosaic.launch import Operands
from akvjax.attention.mosaic.schedule import JOB_ROWS, SLAB, Job
from akvjax.attention.mosaic.softmax import MATRIX, Softmax, masked, swizzled
from akvjax.attention.mosaic.walk import Ref, Step
from akvjax.attention.plan import PAGE
from akvjax.cache.timeline import NEVER

_BLOCK_BYTES = 80 * 1024  # a multiprocessor has 164 KiB of shared memory, and keeps 1 KiB for each block


def options(dim: int, stored: Any, wide: Any) -> dict[str, Any]:
    if jax.__version_info__ < (0, 11):
        raise ValueError("the Ampere kernel needs jax 0.11 or later, and so Python 3.12")
    stages = shared_memory(_BLOCK_BYTES - JOB_ROWS * dim * wide.itemsize, dim, stored, wide)
    return {
        "scratch_types": stages | {"slabs": swizzled((JOB_ROWS // SLAB, SLAB, dim), wide, BAND)},
        "compiler_params": plgpu.CompilerParams(
            approx_math=True, reduction_scratch_bytes=0, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    }


def body(operands: Operands, *, slabs: Ref, ring: Ref, widened: Ref | None = None) -> None:
    def do_job(job: Job, kv_head: Array, count: Array) -> Array:
        scorer = _Scorer(operands, job, kv_head, Stages(operands, job, kv_head, ring, widened), slabs)
        lax.cond(job.rows > SLAB, partial(scorer.score, 2), partial(scorer.score, 1))
        return count

    operands.walk.each_job(do_job)


@dataclass(frozen=True)
class _Scorer:
    operands: Operands
    job: Job
    kv_head: Array
    stages: Stages
    slabs: Ref
    """In shared memory: the turned queries, and at the end their means."""

    def score(self, slabs: int) -> None:
        """Do a job of this many slabs."""
        walk = self.operands.walk

        def score_step(step: Step, state: tuple[Array, Cursor, list[Softmax]]) -> tuple[Array, Cursor, list[Softmax]]:
            (turned_by, cursor, softmaxes), shift = state, walk.shift(step)
            pl.when(shift != turned_by)(lambda: pl.loop(0, slabs)(partial(self._turn_back, shift)))
            keys, values, cursor = self.stages.receive(step, cursor)
            scores = _multiply([self.slabs.at[slab] for slab in range(slabs)], keys)
            scores = lax.cond(step.whole, lambda: scores, partial(self._mask, step, scores))
            rescaled, weights = zip(*map(Softmax.absorb, softmaxes, scores), strict=True)
            return shift, cursor, _accumulate(rescaled, weights, values)

        state = jnp.int32(NEVER), self.stages.start(), [Softmax.empty(self.slabs.shape[2])] * slabs
        for slab, softmax in enumerate(walk.each_step(self.job, jnp.int32(0), score_step, state)[1][2]):
            self._store(slab, softmax)

    def _turn_back(self, shift: Array, slab: Array) -> None:
        # The queries are read again for each run, since the sums leave no registers to keep them in.
        queries = self.operands.queries
        self.slabs[slab] = queries.turned_back(queries.slab(self.kv_head, self.job.first_row + slab * SLAB), shift)

    def _mask(self, step: Step, scores: list[Array]) -> list[Array]:
        walk = self.operands.walk
        rows = plgpu.broadcasted_iota(jnp.int32, (SLAB, PAGE), 1, layout=MATRIX)
        positions = jnp.concatenate([walk.positions(step, page, rows) for page in range(walk.step)], axis=1)
        return [masked(own, positions, self.job.place + slab * SLAB, walk) for slab, own in enumerate(scores)]

    def _store(self, slab: int, softmax: Softmax) -> None:
        destination = self.operands.destination(self.kv_head, self.job.first_slab + slab)
        self.operands.log_totals[destination] = softmax.log_totals()
        self.slabs[slab] = softmax.means().astype(self.slabs.dtype)

        @pl.loop(0, lax.div(jnp.minimum(self.job.rows - slab * SLAB, SLAB) + PAGE - 1, PAGE))
        def _(index: Array) -> None:
            rows, layout = pl.ds(index * PAGE, PAGE), in_rows((PAGE, self.slabs.shape[2]))
            self.operands.means[destination, rows] = plgpu.load(self.slabs.at[slab, rows], layout=layout)


def _multiply(slabs: list[Ref], keys: Ref) -> list[Array]:
    """`queries @ keys.T` for each slab, a band at a time to save registers."""
    (count, dim), dtype = keys.shape, keys.dtype
    scores = [plgpu.layout_cast(jnp.zeros((SLAB, count), jnp.float32), MATRIX)] * len(slabs)
    for band in (pl.ds(first, BAND) for first in range(0, dim, BAND)):
        right = plgpu.load(keys.at[:, band].T, layout=plgpu.Layout.MMA_RHS(dtype))
        lefts = (plgpu.load(slab.at[:, band], layout=plgpu.Layout.MMA_LHS(dtype)) for slab in slabs)
        scores = [plgpu.mma(sums, left, right) for sums, left in zip(scores, lefts, strict=True)]
    return scores


def _accumulate(softmaxes: tuple[Softmax, ...], weights: tuple[Array, ...], values: Ref) -> list[Softmax]:
    """Add `weights @ values` to each slab's sums, a page at a time to save registers."""
    mixed = [softmax.mixed for softmax in softmaxes]
    for first in range(0, values.shape[0], PAGE):
        right = plgpu.load(values.at[pl.ds(first, PAGE)], layout=plgpu.Layout.MMA_RHS(values.dtype))
        lefts = (as_left(own[:, first : first + PAGE].astype(values.dtype)) for own in weights)
        mixed = [plgpu.mma(sums, left, right) for sums, left in zip(mixed, lefts, strict=True)]
    return [softmax._replace(mixed=sums) for softmax, sums in zip(softmaxes, mixed, strict=True)]


def as_left(weights: Array) -> Array:
    """A product's result as the left operand of another. Each thread holds the right entries already."""
    layout = plgpu.Layout.MMA_LHS(weights.dtype)

    @plgpu.inline_mgpu(arg_types=[MATRIX], return_type=plgpu.ShapeDtypeStruct(weights.shape, weights.dtype, layout))
    def relabel(_: Any, array: Any) -> Any:
        target = layout.to_mgpu()
        registers = array.registers.reshape(target.registers_shape(array.shape))
        return type(array)(_registers=registers, _layout=target, _is_signed=None)

    return relabel(weights)
