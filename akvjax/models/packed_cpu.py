"""A decoder whose products run in the CPU kernels, which read weights at the speed of memory."""

from typing import Any

import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from akvjax.cpu import grouped
from akvjax.cpu.memory import Arena
from akvjax.cpu.product import pack, product, unpack
from akvjax.models.experts import Stack
from akvjax.models.loader import Pack, as_it_is
from akvjax.models.mlp import Linear


class PackedLinear(Linear):
    """A `Linear` whose weights are in the kernel's layout. It has no gradient."""

    outputs: int = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)

    def product(self, x: Float[Array, "token input"]) -> Float[Array, "token output"]:
        return product(x, self.weight)[:, : self.outputs]

    def rows(self, which: Int[Array, "token"]) -> Float[Array, "token input"]:
        return unpack(self.weight, which, self.dtype)


class PackedStack(Stack):
    """Likewise for a `Stack`."""

    outputs: int = struct.field(pytree_node=False)

    def product(self, x: Float[Array, "_ input"], tiles: Int[Array, "tile 3"], height: int) -> Float[Array, "_ output"]:
        return grouped.product(x, tiles, self.weight, self.scales)[:, : self.outputs]


def packer() -> Pack:
    """Packs the parts of one model."""
    arena = Arena()

    def packed(part: Any, device: Any) -> Any:
        if isinstance(part, Linear):
            part = PackedLinear(pack(part.weight, arena), part.bias, len(part.weight), part.weight.dtype)
        elif isinstance(part, Stack):
            outputs, scales = part.weight.shape[1], part.scales
            if scales is not None:  # one for each output, whatever the format's blocks
                scales = pack(np.repeat(np.asarray(scales), outputs // scales.shape[1], axis=1), arena)
            part = PackedStack(pack(part.weight, arena), scales, part.bias, part.dtype, outputs)
        return as_it_is(part, device)

    return packed
