"""The packed formats of weights, and what they stand for. No card needs either format in hardware.

MXFP4 has two 4-bit floats in a byte, the earlier one in the low half, and one power of two for each 32 along a row.
Block-scaled FP8 has an e4m3 float in a byte, and one float32 for each square of 128 × 128.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped, UInt8

MXFP4_BLOCK, FP8_BLOCK = 32, 128


def planes(codes: Shaped[Array, "output _"], scales: Shaped[Array, "_ _"]) -> list[Float[Array, "output _"]]:
    """A packed matrix in float32. MXFP4 gives its even columns and its odd ones, since XLA is slow to interleave."""
    if codes.dtype != jnp.uint8:
        blocks = codes.astype(jnp.float32).reshape(len(scales), FP8_BLOCK, -1, FP8_BLOCK)
        return [(blocks * scales[:, None, :, None]).reshape(codes.shape)]
    powers = (scales.astype(jnp.uint32) << 23).view(jnp.float32)  # a scale is a float32's exponent field
    both = codes.reshape(*scales.shape, -1)
    return [(_fp4(half) * powers[..., None]).reshape(codes.shape) for half in (both & 15, both >> 4)]


def _fp4(nibbles: UInt8[Array, "..."]) -> Float[Array, "..."]:
    """A sign, then 0, 0.5, 1, 1.5, 2, 3, 4 or 6. From 1 up, the bits are a float32's with another bias."""
    order = (nibbles & 7).astype(jnp.uint32)
    size = jnp.where(order < 2, order.astype(jnp.float32) / 2, (order + 252 << 22).view(jnp.float32))
    return jnp.where(nibbles & 8, -size, size)
