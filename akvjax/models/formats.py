"""The packed formats of weights, and what they stand for. No card needs either format in hardware.

MXFP4 has two 4-bit floats in a byte, the earlier one in the low half, and one power of two for each 32 along a row.
Block-scaled FP8 has an e4m3 float in a byte, and one float32 for each square of 128 × 128.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

MXFP4_BLOCK, FP8_BLOCK = 32, 128


def widened(codes: Shaped[Array, "output _"], scales: Shaped[Array, "_ _"]) -> Float[Array, "output input"]:
    """A packed matrix in float32."""
    if codes.dtype == jnp.uint8:
        nibbles = jnp.stack([codes & 15, codes >> 4], axis=-1).reshape(*scales.shape, MXFP4_BLOCK)
        eighths = nibbles & 7  # 0, 0.5, 1, 1.5, 2, 3, 4, 6
        halves = jnp.where(eighths < 4, eighths, (2 + (eighths & 1)) << ((eighths >> 1) - 1)).astype(jnp.float32)
        powers = (scales.astype(jnp.uint32) << 23).view(jnp.float32)  # a scale is a float32's exponent field
        return (jnp.where(nibbles < 8, halves, -halves) / 2 * powers[..., None]).reshape(len(codes), -1)
    blocks = codes.astype(jnp.float32).reshape(len(scales), FP8_BLOCK, -1, FP8_BLOCK)
    return (blocks * scales[:, None, :, None]).reshape(codes.shape)
