"""Weights laid out as the tensor cores' registers want them, and widened there with a few integer operations.

A *unit* is 64 outputs × 64 inputs. A product reads it as four *fragments* of 16 inputs. Each of a warpgroup's 128
threads holds four registers of a fragment, and a register holds two weights. Weights of fewer than 16 bits share a
32-bit *word*: each half has one weight for each of several fragments, the first fragment's highest.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, DTypeLike, Int, Shaped

UNIT = 64
WORDS = 4, 128
"""The shape of the words that a warpgroup loads at once: four neighbours for each thread."""
BY_THREAD = plgpu.Layout.WG_STRIDED(WORDS, vec_size=4)


class Format(NamedTuple):
    bits: int
    exponent_bits: int

    @property
    def deficit(self) -> int:
        """A code that is moved into bfloat16's fields comes out smaller by this power of two."""
        return 128 - 2 ** (self.exponent_bits - 1)


FORMATS = {"uint8": Format(4, 2), "float8_e4m3fn": Format(8, 4), "bfloat16": Format(16, 8), "float16": Format(16, 5)}


@jax.jit
def to_words(weight: Shaped[Array, "expert output _"]) -> Int[Array, "expert band unit load 4 128"]:
    """A *band* is 64 outputs. Its units follow one another, so that a thread block reads one stretch of memory."""
    bits = FORMATS[weight.dtype.name].bits

    def of_expert(matrix: Array) -> Array:
        codes = matrix.view(f"uint{max(bits, 8)}")
        if bits == 4:
            codes = jnp.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1)
        bands, units, sharing = codes.shape[0] // UNIT, codes.shape[1] // UNIT, 16 // bits
        # Outputs are by band, Warp, Register and Quad; inputs by unit, load, fragment, register, thread and half.
        codes = codes.reshape(bands, 4, 2, 8, units, 4 // sharing, sharing, 2, 4, 2).astype(jnp.uint32)
        shifts = (16 - bits * np.arange(1, sharing + 1))[:, None, None, None] + np.array([0, 16])
        words = jnp.einsum("bWRQulfrth->bulWQtrR", codes << shifts.astype(np.uint32))
        return words.reshape(bands, units, -1, *WORDS).view(jnp.int32)

    return jax.lax.map(of_expert, weight)


def fragments(words: Array, form: Format) -> list[Array]:
    """The registers of each fragment that shares these words. Small floats are moved into bfloat16's fields."""
    if form.bits == 16:
        return [words]
    signs = _in_both_halves(0x8000)
    magnitudes = _in_both_halves((2 ** (form.bits - 1) - 1) << 8 + form.exponent_bits - form.bits)
    tops = (words << shift for shift in range(0, 16, form.bits))
    return [top & signs | top >> 8 - form.exponent_bits & magnitudes for top in tops]


def as_operand(registers: list[Array], dtype: DTypeLike) -> Array:
    """Some fragments side by side, as the left operand of `plgpu.mma`. No data moves."""
    layout, shape = plgpu.Layout.MMA_LHS(dtype), (UNIT, 16 * len(registers))

    @plgpu.inline_mgpu(arg_types=[BY_THREAD] * len(registers), return_type=plgpu.ShapeDtypeStruct(shape, dtype, layout))
    def relabel(_: Any, *arrays: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        target = layout.to_mgpu()
        pair = target.registers_element_type(mgpu.utils.dtype_to_ir_type(dtype))
        words = (mgpu.utils.vector_slice(array.registers.item(), slice(i, i + 1)) for array in arrays for i in range(4))
        pairs = np.array([mgpu.utils.bitcast(word, pair) for word in words], dtype=object)
        return mgpu.FragmentedArray(
            _registers=pairs.reshape(target.registers_shape(shape)), _layout=target, _is_signed=None
        )

    return relabel(*registers)


def _in_both_halves(mask: int) -> np.int32:
    return np.uint32(mask * 0x10001).view(np.int32)
