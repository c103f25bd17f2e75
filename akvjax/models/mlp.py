"""Products with weights, and the gated MLP."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from akvjax.models.config import Config


def times(x: Float[Array, "... input"], weight: Float[Array, "output input"]) -> Float[Array, "... output"]:
    """A product in the weights' dtype, accumulated in float32."""
    # Unless told otherwise, a GPU rounds float32 operands to 10 bits.
    precision = "highest" if weight.dtype == jnp.float32 else None
    return jnp.einsum(
        "...i,oi->...o", x.astype(weight.dtype), weight, precision=precision, preferred_element_type=jnp.float32
    )


class Linear(struct.PyTreeNode):
    weight: Float[Array, "output input"]
    bias: Float[Array, "output"] | None

    def __call__(self, x: Float[Array, "token input"]) -> Float[Array, "token output"]:
        product = self.product(x)
        return product if self.bias is None else product + self.bias

    def product(self, x: Float[Array, "token input"]) -> Float[Array, "token output"]:
        return times(x, self.weight)

    def rows(self, which: Int[Array, "token"]) -> Float[Array, "token input"]:
        """The weights of these outputs: an embedding lookup."""
        return self.weight[which].astype(jnp.float32)


def gated(gate_up: Float[Array, "token _"], config: Config) -> Float[Array, "token inner"]:
    """SwiGLU of the two halves."""
    gate, up = jnp.split(gate_up, 2, axis=-1)
    if config.swiglu is None:
        return jax.nn.silu(gate) * up
    gain, limit = config.swiglu
    gate = jnp.minimum(gate, limit)
    return gate * jax.nn.sigmoid(gain * gate) * (jnp.clip(up, -limit, limit) + 1)


class Mlp(struct.PyTreeNode):
    config: Config = struct.field(pytree_node=False)
    gate_up: Linear
    down: Linear

    def __call__(self, x: Float[Array, "token hidden"], real: Bool[Array, "token"]) -> Float[Array, "token hidden"]:
        """This device's part of the sum."""
        return self.down(gated(self.gate_up(x), self.config))
