"""The product of grouped rows with their experts' weights, for the A800 and the H100 alike.

A thread block takes one tile of rows and a few bands of one expert's outputs, and streams their words through shared
memory. The weights are the tall operand of `mma` and the rows the narrow one, so a tile of 8 rows wastes little.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith, memref
from jaxtyping import Array, Float, Int, UInt8

from akvjax.gpu.chip import multiprocessors
from akvjax.gpu.fragments import BY_THREAD, UNIT, WORDS, Format, as_operand, fragments

Ref = Any

ALIGNMENT = 8
"""A swizzled copy starts at a multiple of this many rows."""
HEIGHTS = 8, 16, 32, 64
_HEADROOM = 32  # packed weights stay smaller by this power of two until the end, so that no scale overflows


class Blocking(NamedTuple):
    bands: int
    """In a thread block. More of them read the rows less often, and fewer make more blocks."""
    units: int
    """Of each band, in a stage."""
    stages: int


def blocking_for(bands: int, units: int, bits: int, tiles: int, height: int) -> Blocking:
    # Narrow weights need more bands to outweigh the rows, as far as there are registers for the sums.
    choices = range(1, min(16 // bits, 128 // height) + 1)
    bands = max(n for n in choices if bands % n == 0 and (n == 1 or tiles * bands // n >= 4 * multiprocessors()))
    unit_bytes = UNIT * (bands * UNIT * bits // 8 + 2 * height)
    units = max(n for n in range(1, 9) if units % n == 0 and (n == 1 or n * unit_bytes <= 16 * 1024))
    return Blocking(bands, units, stages=3 if height < 64 else 2)


def lay_out_scales(scales: UInt8[Array, "expert output block"]) -> UInt8[Array, "_ 64"]:
    """MXFP4's scales by expert, band and block, and then some padding, since a stage may read past its own."""
    experts, _, blocks = scales.shape
    return jnp.pad(scales.reshape(experts, -1, UNIT, blocks).swapaxes(2, 3).reshape(-1, UNIT), [(0, 8), (0, 0)])


@partial(jax.jit, static_argnames=("form", "height", "blocking"))
def product(
    x: Float[Array, "_ input"],
    tiles: Int[Array, "tile 3"],
    words: Int[Array, "expert band unit load 4 128"],
    scales: Array | None,
    form: Format,
    height: int,
    blocking: Blocking | None = None,
) -> Float[Array, "_ output"]:
    """Each tile's rows times its expert's weights, in float32. Other rows are not written.

    Copies read past a tile's own rows, so `x` must have the spare ones that `Groups` promises.
    """
    _, bands, units = words.shape[:3]
    blocking = blocking or blocking_for(bands, units, form.bits, len(tiles), height)
    blocks_per_tile = bands // blocking.bands

    def grouped_product(x: Ref, tiles: Ref, words: Ref, *others: Ref) -> None:
        *scales, out = others
        number = lax.axis_index("block")
        expert, first, count = (tiles[lax.div(number, blocks_per_tile), column] for column in range(3))
        own = [lax.rem(number, blocks_per_tile) * blocking.bands + band for band in range(blocking.bands)]
        block = _Block(
            x, words, scales[0] if scales else None, expert, first, own, form, height, bands, units, blocking
        )

        @pl.when(count > 0)
        def _() -> None:
            for band, sums in zip(own, block.multiply(), strict=True):
                _store_rows(out.at[pl.ds(first, height), pl.ds(band * UNIT, UNIT)], sums, count, x.dtype)

    return plgpu.kernel(
        grouped_product,
        out_type=jax.ShapeDtypeStruct((len(x), bands * UNIT), jnp.float32),
        grid=(len(tiles) * blocks_per_tile,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(x, tiles, words.reshape(-1, WORDS[1]), *jax.tree.leaves(scales))


@dataclass(frozen=True)
class _Block:
    """One thread block's work: the rows from `first`, against its `own` bands of `expert`."""

    x: Ref
    words: Ref
    scales: Ref | None
    expert: Array
    first: Array
    own: list[Array]
    form: Format
    height: int
    bands: int
    units: int
    blocking: Blocking

    def multiply(self) -> list[Array]:
        """For each band, its outputs × the tile's rows."""
        streams = self._streams()
        zeros = plgpu.layout_cast(jnp.zeros((UNIT, self.height), jnp.float32), plgpu.Layout.MMA_ACC(self.x.dtype))
        sums = plgpu.emit_pipeline(
            self._do_stage,
            grid=(self.units // self.blocking.units,),
            in_specs=[spec for _, spec in streams],
            max_concurrent_steps=self.blocking.stages,
            init_carry=[zeros] * len(self.own),
        )(*(ref for ref, _ in streams))
        return sums if self.scales is None else [total * 2.0**_HEADROOM for total in sums]

    def _streams(self) -> list[tuple[Ref, Any]]:
        """What a stage holds: the rows, each band's words, and for MXFP4 each band's scales.

        The A800 copies four swizzled tiles or 512 plain bytes at a time, and takes plain ones to be contiguous. So each
        band has its own copy, and some copies take more than the stage needs.
        """
        units, spec = self.blocking.units, partial(plgpu.BlockSpec, oob_fill_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)

        def of_band(ref: Ref, band: Array, unit_rows: int, least_units: int) -> tuple[Ref, Any]:
            start, rows = (self.expert * self.bands + band) * self.units, _round_up(units, least_units) * unit_rows
            return ref, spec((pl.Element(rows), ref.shape[1]), lambda stage: ((start + stage * units) * unit_rows, 0))

        rows = spec(
            (pl.Element(self.height), pl.Element(_round_up(units, pl.cdiv(4 * ALIGNMENT, self.height)) * UNIT)),
            lambda stage: (pl.multiple_of(self.first, ALIGNMENT), stage * (units * UNIT)),
            transforms=(plgpu.TilingTransform((ALIGNMENT, UNIT)), plgpu.SwizzleTransform(128)),
        )
        streams = [(self.x, rows), *(of_band(self.words, band, self.form.bits, 1) for band in self.own)]
        return streams + [of_band(self.scales, band, 2, 4) for band in self.own if self.form.bits == 4]

    def _do_stage(self, indices: tuple[Array], rows: Ref, *rest: Any) -> list[Array]:
        form, dtype, sums = self.form, self.x.dtype, rest[-1]
        for unit in range(self.blocking.units):
            right = plgpu.load(rows.at[:, pl.ds(unit * UNIT, UNIT)].T, layout=plgpu.Layout.MMA_RHS(dtype))
            for index, band in enumerate(self.own):
                starts = range(unit * form.bits, (unit + 1) * form.bits, WORDS[0])
                loads = (plgpu.load(rest[index].at[pl.ds(start, WORDS[0])], layout=BY_THREAD) for start in starts)
                left = as_operand([fragment for words in loads for fragment in fragments(words, form)], dtype)
                if form.bits == 4:
                    left *= _powers_of_two(rest[len(self.own) + index], 2 * unit, form)
                elif self.scales is not None:  # a block of FP8 is two bands by two units
                    scale = self.scales[self.expert, band >> 1, indices[0] * self.blocking.units + unit >> 1]
                    left = (left.astype(jnp.float32) * (scale * 2.0 ** (form.deficit - _HEADROOM))).astype(dtype)
                sums[index] = plgpu.mma(sums[index], left, right)
        return sums


def _round_up(count: int, multiple: int) -> int:
    return pl.cdiv(count, multiple) * multiple


def _powers_of_two(scales: Ref, block: int, form: Format) -> Array:
    """What each weight of a unit is multiplied by: its scale, times what its widening lost, less the headroom."""
    layout = plgpu.Layout.MMA_LHS(jnp.bfloat16)

    def of_block(block: int) -> Array:
        exponents = plgpu.load(scales.at[block], layout=layout.reduce(1), optimized=False).astype(jnp.int16)
        powers = lax.bitcast_convert_type((exponents + (form.deficit - _HEADROOM)) << 7, jnp.bfloat16)
        return plgpu.layout_cast(lax.broadcast_in_dim(powers, (UNIT, UNIT), [0]), layout)

    # A register's column is known when compiling, so this choice folds away.
    earlier = plgpu.broadcasted_iota(jnp.int32, (UNIT, UNIT), 1, layout=layout) < UNIT // 2
    return jnp.where(earlier, of_block(block), of_block(block + 1))


def _store_rows(out: Ref, sums: Array, count: Array, dtype: Any) -> None:
    """Write the first `count` columns of `sums` as rows. The next rows are another expert's."""
    types = plgpu.RefType(), plgpu.Layout.MMA_ACC(dtype), plgpu.Layout.WG_SPLAT(())

    @plgpu.inline_mgpu(arg_types=types)
    def store(_: Any, out: Any, sums: mgpu.FragmentedArray, count: mgpu.FragmentedArray) -> None:
        @sums.foreach
        def store_one(value: Any, index: tuple[Any, Any]) -> None:
            stop = arith.index_cast(index[1].type, count.registers.item())
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.slt, index[1], stop)):
                memref.store(value, out, index[::-1])

    store(out, sums, count)
