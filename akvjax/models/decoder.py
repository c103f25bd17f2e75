"""The decoder. It is handed its attention, so the functional cache and the engine share it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from akvjax.models.config import Config
from akvjax.rope import Turn, rotate

Read = Callable[[str, tuple[int, ...]], Array]
"""Gives the tensor that has this name in a Hugging Face checkpoint, and this shape."""


class Linear(struct.PyTreeNode):
    """A product with weights of any dtype, accumulated in float32."""

    weight: Float[Array, "output input"]
    bias: Float[Array, "output"] | None

    def __call__(self, x: Float[Array, "token input"]) -> Float[Array, "token output"]:
        product = self.product(x)
        return product if self.bias is None else product + self.bias

    def product(self, x: Float[Array, "token input"]) -> Float[Array, "token output"]:
        weight = self.weight
        # Unless told otherwise, a GPU rounds float32 operands to 10 bits.
        precision = "highest" if weight.dtype == jnp.float32 else None
        return jnp.einsum(
            "ti,oi->to", x.astype(weight.dtype), weight, precision=precision, preferred_element_type=jnp.float32
        )

    def rows(self, which: Int[Array, "token"]) -> Float[Array, "token input"]:
        """The weights of these outputs: an embedding lookup."""
        return self.weight[which].astype(jnp.float32)


class Norm(struct.PyTreeNode):
    """RMS normalisation of the last axis."""

    scale: Float[Array, "hidden"]
    eps: float = struct.field(pytree_node=False)

    def __call__(self, x: Float[Array, "... hidden"]) -> Float[Array, "... hidden"]:
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.eps) * self.scale


class Layer(struct.PyTreeNode):
    """Attention, then a gated MLP. The residual stream is float32 whatever the weights are."""

    config: Config = struct.field(pytree_node=False)
    window: int | None = struct.field(pytree_node=False)
    attention_norm: Norm
    qkv: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    output: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear

    @classmethod
    def build(cls, config: Config, index: int, read: Read) -> Self:
        def linear(outputs: Mapping[str, int], inputs: int, bias: bool) -> Linear:
            """Projections of the same input, stacked into one product."""
            names = {f"model.layers.{index}.{name}_proj": size for name, size in outputs.items()}
            weights = [read(f"{name}.weight", (size, inputs)) for name, size in names.items()]
            biases = [read(f"{name}.bias", (size,)) for name, size in names.items() if bias]
            return Linear(jnp.concatenate(weights), jnp.concatenate(biases) if bias else None)

        def norm(name: str, size: int) -> Norm:
            return Norm(read(f"model.layers.{index}.{name}.weight", (size,)).astype(jnp.float32), config.norm_eps)

        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        return cls(
            config=config,
            window=config.windows[index],
            attention_norm=norm("input_layernorm", hidden),
            qkv=linear({"self_attn.q": queries, "self_attn.k": keys, "self_attn.v": keys}, hidden, config.qkv_bias),
            query_norm=norm("self_attn.q_norm", config.head_dim) if config.qk_norm else None,
            key_norm=norm("self_attn.k_norm", config.head_dim) if config.qk_norm else None,
            output=linear({"self_attn.o": hidden}, queries, config.output_bias),
            mlp_norm=norm("post_attention_layernorm", hidden),
            gate_up=linear({"mlp.gate": inner, "mlp.up": inner}, hidden, config.mlp_bias),
            down=linear({"mlp.down": hidden}, inner, config.mlp_bias),
        )

    # Layers of one shape share a trace. Outside any other jit they share a compilation too, so that a notebook
    # waits for one layer to compile and not for all.
    @jax.jit
    def __call__(
        self, x: Float[Array, "token hidden"], turn: Turn, attend: Partial, state: Any
    ) -> tuple[Float[Array, "token hidden"], Any]:
        config = self.config
        heads = self.qkv(self.attention_norm(x)).reshape(len(x), -1, config.head_dim)
        query, key, value = jnp.split(heads, [config.heads, config.heads + config.kv_heads], axis=1)
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        query, key = rotate(query, turn), rotate(key, turn)
        mixed, state = attend(query, key, value, state, rope=config.rope, window=self.window)
        x += self.output(mixed.reshape(len(x), -1))
        gate, up = jnp.split(self.gate_up(self.mlp_norm(x)), 2, axis=-1)
        return x + self.down(jax.nn.silu(gate) * up), state


class Decoder(struct.PyTreeNode):
    """Llama, Qwen2 or Qwen3. It is a frozen pytree, so it can be an argument under `jit`, `vmap` and `grad`."""

    config: Config = struct.field(pytree_node=False)
    embedding: Linear
    layers: tuple[Layer, ...]
    norm: Norm
    head: Linear | None
    """None if the embedding is the head too."""

    @classmethod
    def build(cls, config: Config, read: Read) -> Self:
        shape = config.vocab_size, config.hidden_size
        return cls(
            config=config,
            embedding=Linear(read("model.embed_tokens.weight", shape), None),
            layers=tuple(Layer.build(config, index, read) for index in range(config.layers)),
            norm=Norm(read("model.norm.weight", (config.hidden_size,)).astype(jnp.float32), config.norm_eps),
            head=None if config.tied_embeddings else Linear(read("lm_head.weight", shape), None),
        )

    def __repr__(self) -> str:
        weights = sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(self))
        return f"<Decoder of {self.config.layers} layers, {weights:,} weights in {self.config.dtype}>"

    def __call__(
        self,
        token_ids: Int[Array | np.ndarray, "token"],
        real: Bool[Array | np.ndarray, "token"],
        angles: Int[Array | np.ndarray, "token"],
        attend: Partial,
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

    @property
    def logits(self) -> Callable[[Float[Array, "token hidden"]], Float[Array, "token vocab"]]:
        """From the last layer's output to logits. It is a pytree of only the weights that this takes."""
        return Partial(_leave, self.norm, self.embedding if self.head is None else self.head)


@jax.jit(static_argnames="config")
def _enter(embedding: Linear, config: Config, token_ids: Array, real: Array, angles: Array) -> tuple[Array, Turn]:
    turn = config.rope.turn(angles[:, None])
    # Stacked behind a barrier, or XLA computes the sines again in every layer.
    cos, sin = jax.lax.optimization_barrier(jnp.stack([x * config.rope.amplitude for x in turn]))
    return jnp.where(real[:, None], embedding.rows(token_ids), 0), (cos, sin)


@jax.jit
def _leave(norm: Norm, head: Linear, hidden: Array) -> Array:
    return head(norm(hidden))
