"""A decoder whose products run in the CPU kernel, which reads 16-bit weights at the speed of memory."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from akvjax.attention.backends import require_close
from akvjax.cpu.product import pack, packed_bytes, product
from akvjax.cpu.simd import LANES
from akvjax.models.decoder import Decoder, Linear

_ALIGNMENT = 64  # XLA copies a buffer that is aligned less


class PackedLinear(Linear):
    """A `Linear` whose weights are in the kernel's layout. It has no gradient."""

    outputs: int = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)

    @classmethod
    def of(cls, linear: Linear, memory: np.ndarray) -> Self:
        return cls(pack(linear.weight, memory), linear.bias, len(linear.weight), linear.weight.dtype)

    def product(self, x: Float[Array, "token input"]) -> Float[Array, "token output"]:
        return product(x, self.weight)[:, : self.outputs]

    def rows(self, which: Int[Array, "token"]) -> Float[Array, "token input"]:
        return self.weight[which // LANES, :, which % LANES].view(self.dtype).astype(jnp.float32)


def packed(model: Decoder) -> Decoder:
    """The model with each `Linear` packed. If the caller keeps no reference to it, no weight is ever held twice."""
    parts, tree = jax.tree.flatten(model, lambda part: isinstance(part, Linear))
    del model
    sizes = {at: packed_bytes(part.weight) for at, part in enumerate(parts) if isinstance(part, Linear)}
    # NumPy asks for huge pages for so large a block, and products stream from them a fifth faster.
    memory = np.empty(sum(sizes.values()) + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    for at, size in sizes.items():
        parts[at] = PackedLinear.of(parts[at], memory[start : start + size])
        start += size
    return jax.tree.unflatten(tree, parts)


def check_product(dtype: str) -> None:
    """Raise unless the kernel equals NumPy on a small case."""
    random = np.random.default_rng(0)
    weight, x = jnp.asarray(random.standard_normal((100, 40)), dtype), random.standard_normal((11, 40), np.float32)
    linear = PackedLinear.of(Linear(weight, None), np.empty(packed_bytes(weight), np.uint8))
    require_close(jax.jit(PackedLinear.__call__)(linear, x), x @ np.float32(weight).T, 1e-4, "product")
