"""What a warpgroup does in its registers for one slab of rows: turning queries, masking and the online softmax."""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from akvjax.attention.mosaic.schedule import SLAB
from akvjax.attention.mosaic.walk import Ref, Walk
from akvjax.attention.reference import HIDDEN
from akvjax.rope import angle

MATRIX = plgpu.Layout.WGMMA
"""How threads share a matrix of sums. It is the same for `wgmma` and for `mma`."""
PER_ROW, PER_COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)


class Queries(NamedTuple):
    rows: Float[Array, "kv_head _ dim"]
    """In 16 bits, scaled so that scores are in base 2. A slab of padding follows, since slabs are read whole."""
    frequencies: Int[Array, "pair"]
    """With `remainders`, `Rope.fixed_point`."""
    remainders: Float[Array, "pair"]

    def slab(self, kv_head: Array, first_row: Array) -> Array:
        return read(self.rows.at[kv_head, pl.ds(first_row, SLAB)], MATRIX)

    def turned_back(self, slab: Array, shift: Array) -> Array:
        """Turn in float32. The approximate sine is good to 5e-7 within half a revolution of zero, as angles are."""
        angles = angle(shift, read(self.frequencies, PER_COLUMN), read(self.remainders, PER_COLUMN))
        # Columns a multiple of 8 apart are in the same thread, so this moves no data.
        pairs = len(angles)
        first, second = (slab[:, start : start + pairs].astype(jnp.float32) for start in (0, pairs))
        cos, sin = (lax.broadcast_in_dim(function(angles), first.shape, [1]) for function in (jnp.cos, jnp.sin))
        parts = [part.astype(slab.dtype) for part in (first * cos + second * sin, second * cos - first * sin)]
        return side_by_side([*parts, slab[:, 2 * pairs :]] if 2 * pairs < slab.shape[1] else parts)


def masked(scores: Array, keys: Array, place: Array, walk: Walk) -> Array:
    """Hide the scores of invisible keys, given each one's key's position. `place` is the first row's, as in a `Job`."""
    queries = lax.div(place + plgpu.broadcasted_iota(jnp.int32, scores.shape, 0, layout=MATRIX), walk.group)
    visible = keys <= queries if walk.window is None else (keys <= queries) & (keys > queries - walk.window)
    return jnp.where(visible, scores, -jnp.inf)


class Softmax(NamedTuple):
    peak: Array
    total: Array
    mixed: Array

    @classmethod
    def empty(cls, dim: int) -> Self:
        return cls(
            plgpu.layout_cast(jnp.full(SLAB, HIDDEN, jnp.float32), PER_ROW),
            plgpu.layout_cast(jnp.zeros(SLAB, jnp.float32), PER_ROW),
            plgpu.layout_cast(jnp.zeros((SLAB, dim), jnp.float32), MATRIX),
        )

    def absorb(self, scores: Array) -> tuple["Softmax", Array]:
        """Rescale what was summed so far to the new peak. The caller adds the weights times the values to `mixed`."""
        peak = jnp.maximum(self.peak, scores.max(axis=1))
        kept, weights = jnp.exp2(self.peak - peak), jnp.exp2(scores - across(peak, scores))
        return Softmax(peak, self.total * kept + weights.sum(axis=1), self.mixed * across(kept, self.mixed)), weights

    def means(self) -> Array:
        return self.mixed * across(1 / self._total(), self.mixed)

    def log_totals(self) -> Array:
        return self.peak * math.log(2) + jnp.log(self._total())

    def _total(self) -> Array:
        # A row that saw any key has a total of 1 or more. One that saw none gets a mean of 0 and a weight of none.
        return jnp.maximum(self.total, 1)


def across(per_row: Array, matrix: Array) -> Array:
    return lax.broadcast_in_dim(per_row, matrix.shape, [0])


def read(ref: Ref, layout: Any) -> Array:
    """Load straight into registers, which unlike a tiled copy may start at any row."""
    index = [()] if jax.__version_info__ < (0, 11) else []  # required before 0.11, and gone in 0.12
    return plgpu.load(ref, *index, layout=layout, optimized=False)


def side_by_side(parts: list[Array]) -> Array:
    if jax.__version_info__ >= (0, 11):
        return jnp.concatenate(parts, axis=1)
    joined = plgpu.ShapeDtypeStruct((SLAB, sum(part.shape[1] for part in parts)), parts[0].dtype, layout=MATRIX)

    @plgpu.inline_mgpu(arg_types=(MATRIX,) * len(parts), return_type=joined)
    def join(_: Any, *parts: Any) -> Any:
        registers = np.concatenate([part.registers for part in parts], axis=1)
        return type(parts[0])(_registers=registers, _layout=parts[0].layout, _is_signed=None)

    return join(*parts)


def swizzled(shape: tuple[int, ...], dtype: Any, band: int) -> Any:
    """Matrices in shared memory, with each `band` of columns arranged so that reading it causes no bank conflict."""
    transforms = plgpu.TilingTransform((8, band)), plgpu.SwizzleTransform(band * jnp.dtype(dtype).itemsize)
    return plgpu.SMEM(shape, dtype, transforms=transforms)
