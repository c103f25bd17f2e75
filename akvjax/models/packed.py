"""A decoder whose products run in the CPU kernel, which reads 16-bit weights at the speed of memory."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, Float, Int

from akvjax.attention.backends import require_close
from akvjax.cpu.product import pack, product
from akvjax.cpu.simd import LANES
from akvjax.models.decoder import Decoder, Linear


class PackedLinear(Linear):
    """A `Linear` in the kernel's layout. It has no gradient."""

    def __init__(self, linear: Linear) -> None:
        weight = linear.weight[...]
        super().__init__(pack(weight), None if linear.bias is None else linear.bias[...])
        self.outputs, self.dtype = len(weight), weight.dtype

    def product(self, x: Float[Array, "token input"]) -> Float[Array, "token output"]:
        return product(x, self.weight[...])[:, : self.outputs]

    def rows(self, which: Int[Array, "token"]) -> Float[Array, "token input"]:
        return self.weight[...][which // LANES, :, which % LANES].view(self.dtype).astype(jnp.float32)


def pack_in_place(model: Decoder) -> None:
    """Replace each `Linear` in turn, so that the weights are never held twice."""
    for module in (model, *model.layers):
        for name in [name for name, child in vars(module).items() if type(child) is Linear]:
            setattr(module, name, PackedLinear(getattr(module, name)))


def check_product(dtype: DTypeLike) -> None:
    """Raise unless the kernel equals NumPy on a small case."""
    random = np.random.default_rng(0)
    weight, x = random.standard_normal((100, 40)).astype(dtype), random.standard_normal((11, 40), np.float32)
    found = jax.jit(PackedLinear.__call__)(PackedLinear(Linear(jnp.asarray(weight))), x)
    require_close(found, x @ weight.astype(np.float32).T, 1e-4, "product")
