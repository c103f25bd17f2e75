"""The decoder. It is handed its attention, so the functional cache and the engine share it."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from akvjax.models import parallel
from akvjax.models.config import Config
from akvjax.models.experts import Experts
from akvjax.models.mlp import Linear, Mlp
from akvjax.rope import Turn, rotate


class Norm(struct.PyTreeNode):
    """RMS normalisation, by default of the last axis."""

    scale: Float[Array, "hidden"]
    eps: float = struct.field(pytree_node=False)

    def __call__(self, x: Float[Array, "... hidden"], mean_square: Array | None = None) -> Float[Array, "... hidden"]:
        mean_square = jnp.mean(x * x, -1, keepdims=True) if mean_square is None else mean_square
        return x * jax.lax.rsqrt(mean_square + self.eps) * self.scale


class Layer(struct.PyTreeNode):
    """Attention, then a gated MLP or experts. The residual stream is float32 whatever the weights are."""

    config: Config = struct.field(pytree_node=False)
    window: int | None = struct.field(pytree_node=False)
    attention_norm: Norm
    qkv: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    sinks: Float[Array, "head"] | None
    output: Linear
    mlp_norm: Norm
    mlp: Mlp | Experts

    # Layers of one shape share a trace. Outside any other jit they share a compilation too, so that a notebook
    # waits for one layer to compile and not for all.
    @jax.jit
    def __call__(
        self, x: Float[Array, "token hidden"], real: Bool[Array, "token"], turn: Turn, attend: Partial, state: Any
    ) -> tuple[Float[Array, "token hidden"], Any]:
        config = self.config

        def total(part: Array) -> Array:
            # Padding stays zero in spite of biases, so that the CPU's products can skip it.
            return jnp.where(real[:, None], parallel.summed(part, config), 0)

        heads = self.qkv(self.attention_norm(x)).reshape(len(x), -1, config.head_dim)
        query, key, value = jnp.split(heads, np.cumsum(config.own_heads), axis=1)
        query, key = (rotate(part, turn) for part in self._normed(query, key))
        mixed, state = attend(query, key, value, state, rope=config.rope, window=self.window, sinks=self.sinks)
        x += total(self.output(mixed.reshape(len(x), -1)))
        return x + total(self.mlp(self.mlp_norm(x), real)), state

    def _normed(self, query: Float[Array, "token head dim"], key: Array) -> tuple[Array, Array]:
        if self.query_norm is None or self.key_norm is None:
            return query, key
        if self.config.qk_norm == "each head":
            return self.query_norm(query), self.key_norm(key)
        queries, keys = query.reshape(len(query), -1), key.reshape(len(key), -1)
        # Every head is on equally many devices, so the mean of the devices' means is that of all heads.
        means = jnp.stack([jnp.mean(part * part, -1, keepdims=True) for part in (queries, keys)])
        means = parallel.summed(means, self.config) / self.config.tp_size
        return self.query_norm(queries, means[0]).reshape(query.shape), self.key_norm(keys, means[1]).reshape(key.shape)


class Decoder(struct.PyTreeNode):
    """Any of the families. It is a frozen pytree, so it can be an argument under `jit`, `vmap` and `grad`."""

    config: Config = struct.field(pytree_node=False)
    embedding: Linear
    layers: tuple[Layer, ...]
    norm: Norm
    head: Linear | None
    """None if the embedding is the head too."""

    def __repr__(self) -> str:
        size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(self))
        return (
            f"<Decoder of {self.config.layers} {self.config.family} layers, {size / 1e6:,.0f} MB, {self.config.dtype}>"
        )

    def __call__(
        self,
        token_ids: Int[Array | np.ndarray, "token"],
        real: Bool[Array | np.ndarray, "token"],
        angles: Int[Array | np.ndarray, "token"],
        attend: Partial,
        states: Iterable[Any],
    ) -> tuple[Float[Array, "token hidden"], list[Any]]:
        """The last layer's output, and each layer's new attention state.

        Tokens that are not `real` are padding, and stay zeros. Queries and keys are rotated by `angles`, in positions.
        Each layer calls `attend(query, key, value, state, rope=, window=, sinks=)` for its output and new state.
        """
        x, turn = _enter(self.embedding, self.config, token_ids, real, angles)
        new_states = []
        for layer, state in zip(self.layers, states, strict=True):
            x, state = layer(x, real, turn, attend, state)
            new_states.append(state)
        return x, new_states

    @property
    def logits(self) -> Callable[[Float[Array, "token hidden"]], Float[Array, "token vocab"]]:
        """From the last layer's output to logits. It is a pytree of only the weights that this takes."""
        return _Exit(self.config, self.norm, self.embedding if self.head is None else self.head)


class _Exit(struct.PyTreeNode):
    config: Config = struct.field(pytree_node=False)
    norm: Norm
    head: Linear

    @jax.jit
    def __call__(self, hidden: Float[Array, "token hidden"]) -> Float[Array, "token vocab"]:
        return parallel.gathered(self.head(self.norm(hidden)), self.config)[:, : self.config.vocab_size]


@jax.jit(static_argnames="config")
def _enter(embedding: Linear, config: Config, token_ids: Array, real: Array, angles: Array) -> tuple[Array, Turn]:
    turn = config.rope.turn(angles[:, None])
    # Stacked behind a barrier, or XLA computes the sines again in every layer.
    cos, sin = jax.lax.optimization_barrier(jnp.stack([x * config.rope.amplitude for x in turn]))
    owner, row = jnp.divmod(token_ids, config.own_vocab)
    here = real & (owner == parallel.rank(config))
    return parallel.summed(jnp.where(here[:, None], embedding.rows(row), 0), config), (cos, sin)
