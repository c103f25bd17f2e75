"""The decoder. It is handed its attention, so the functional cache and the engine share it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from akvjax.models.config import Config
from akvjax.rope import Turn, rotate

Read = Callable[[str, tuple[int, ...]], Array]
"""Gives the tensor that has this name in a Hugging Face checkpoint, and this shape."""


class Linear(nnx.Module):
    """A product with weights of any dtype, accumulated in float32."""

    def __init__(self, weight: Float[Array, "output input"], bias: Float[Array, "output"] | None = None) -> None:
        self.weight = nnx.Param(weight)
        self.bias = None if bias is None else nnx.Param(bias)

    def __call__(self, x: Float[Array, "token input"]) -> Float[Array, "token output"]:
        product = self.product(x)
        return product if self.bias is None else product + self.bias[...]

    def product(self, x: Float[Array, "token input"]) -> Float[Array, "token output"]:
        weight = self.weight[...]
        # Unless told otherwise, a GPU rounds float32 operands to 10 bits.
        precision = "highest" if weight.dtype == jnp.float32 else None
        return jnp.einsum(
            "ti,oi->to", x.astype(weight.dtype), weight, precision=precision, preferred_element_type=jnp.float32
        )

    def rows(self, which: Int[Array, "token"]) -> Float[Array, "token input"]:
        """The weights of these outputs: an embedding lookup."""
        return self.weight[...][which].astype(jnp.float32)


class Norm(nnx.Module):
    """RMS normalisation of the last axis."""

    def __init__(self, scale: Float[Array, "hidden"], eps: float) -> None:
        self.scale = nnx.Param(scale.astype(jnp.float32))
        self.eps = eps

    def __call__(self, x: Float[Array, "... hidden"]) -> Float[Array, "... hidden"]:
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.eps) * self.scale[...]


class Layer(nnx.Module):
    """Attention, then a gated MLP. The residual stream is float32 whatever the weights are."""

    def __init__(self, config: Config, index: int, read: Read) -> None:
        def linear(outputs: Mapping[str, int], inputs: int, bias: bool) -> Linear:
            """Projections of the same input, stacked into one product."""
            names = {f"model.layers.{index}.{name}_proj": size for name, size in outputs.items()}
            weight = jnp.concatenate([read(f"{name}.weight", (size, inputs)) for name, size in names.items()])
            if not bias:
                return Linear(weight)
            return Linear(weight, jnp.concatenate([read(f"{name}.bias", (size,)) for name, size in names.items()]))

        def norm(name: str, size: int) -> Norm:
            return Norm(read(f"model.layers.{index}.{name}.weight", (size,)), config.norm_eps)

        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.config, self.window = config, config.windows[index]
        self.attention_norm = norm("input_layernorm", hidden)
        self.qkv = linear({"self_attn.q": queries, "self_attn.k": keys, "self_attn.v": keys}, hidden, config.qkv_bias)
        self.query_norm = norm("self_attn.q_norm", config.head_dim) if config.qk_norm else None
        self.key_norm = norm("self_attn.k_norm", config.head_dim) if config.qk_norm else None
        self.output = linear({"self_attn.o": hidden}, queries, config.output_bias)
        self.mlp_norm = norm("post_attention_layernorm", hidden)
        self.gate_up = linear({"mlp.gate": inner, "mlp.up": inner}, hidden, config.mlp_bias)
        self.down = linear({"mlp.down": hidden}, inner, config.mlp_bias)

    # Layers of one shape share a trace. Outside any other jit they share a compilation too, so that a notebook
    # waits for one layer to compile and not for all.
    @jax.jit
    def __call__(
        self, x: Float[Array, "token hidden"], turn: Turn, attend: jax.tree_util.Partial, state: Any
    ) -> tuple[Float[Array, "token hidden"], Any]:
        config = self.config
        heads = self.qkv(self.attention_norm(x)).reshape(len(x), -1, config.head_dim)
        query, key, value = jnp.split(heads, [config.heads, config.heads + config.kv_heads], axis=1)
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        mixed, state = attend(
            rotate(query, turn), rotate(key, turn), value, state, rope=config.rope, window=self.window
        )
        x += self.output(mixed.reshape(len(x), -1))
        gate, up = jnp.split(self.gate_up(self.mlp_norm(x)), 2, axis=-1)
        return x + self.down(jax.nn.silu(gate) * up), state


class Decoder(nnx.Module):
    """Llama, Qwen2 or Qwen3. It is a pytree, so it can be an argument under `jit`, `vmap` and `grad`."""

    def __init__(self, config: Config, read: Read) -> None:
        shape = config.vocab_size, config.hidden_size
        self.config = config
        self.embedding = Linear(read("model.embed_tokens.weight", shape))
        self.layers = nnx.List([Layer(config, index, read) for index in range(config.layers)])
        self.norm = Norm(read("model.norm.weight", (config.hidden_size,)), config.norm_eps)
        self.head = None if config.tied_embeddings else Linear(read("lm_head.weight", shape))

    def __call__(
        self,
        token_ids: Int[Array, "token"],
        real: Bool[Array, "token"],
        angles: Int[Array, "token"],
        attend: jax.tree_util.Partial,
        states: Iterable[Any],
    ) -> tuple[Float[Array, "token hidden"], list[Any]]:
        """The last layer's output, and each layer's new attention state.

        Tokens that are not `real` are padding, and enter as zeros. Queries and keys are rotated by `angles`, in
        positions. Each layer calls `attend(query, key, value, state, rope=, window=)` for its output and new state.
        """
        x, turn = _enter(self.embedding, self.config, token_ids, real, angles)
        new_states = []
        for layer, state in zip(self.layers, states, strict=True):
            x, state = layer(x, turn, attend, state)
            new_states.append(state)
        return x, new_states

    def logits(self, hidden: Float[Array, "token hidden"]) -> Float[Array, "token vocab"]:
        return _leave(self.norm, self.embedding if self.head is None else self.head, hidden)


@jax.jit(static_argnames="config")
def _enter(embedding: Linear, config: Config, token_ids: Array, real: Array, angles: Array) -> tuple[Array, Turn]:
    cos, sin = config.rope.turn(angles[:, None])
    amplitude = config.rope.amplitude
    return jnp.where(real[:, None], embedding.rows(token_ids), 0), (cos * amplitude, sin * amplitude)


@jax.jit
def _leave(norm: Norm, head: Linear, hidden: Array) -> Array:
    return head(norm(hidden))
