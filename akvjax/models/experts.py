"""The mixture of experts. Each token becomes one *row* for each expert that it is routed to, the rows are grouped by
expert, and the groups are cut into *tiles*. A product reads the weights of its tiles' experts, and no others.
"""

from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from akvjax.models import parallel
from akvjax.models.config import Config, Mixture
from akvjax.models.formats import planes
from akvjax.models.mlp import Linear, gated, times


class Groups(NamedTuple):
    tiles: Int[Array, "tile 3"]
    """Each tile's expert, first row and number of rows, which is zero if the tile is unused."""
    height: int
    """The most rows in a tile. More than so many follow any tile's first, so a kernel may read past its own."""
    tokens: Int[Array, "_"]
    """Each row's token."""
    experts: Int[Array, "_"]
    """Each row's expert."""
    rows: Int[Array, "token active"]
    """Where each token's choices went."""


class Stack(struct.PyTreeNode):
    """One matrix for each expert, which may be packed (see `formats`)."""

    weight: Shaped[Array, "expert output _"]
    scales: Shaped[Array, "expert _ _"] | None
    bias: Float[Array, "expert output"] | None
    dtype: str = struct.field(pytree_node=False)
    """That of the product's operands."""

    alignment: ClassVar[int] = 1
    """Groups start at multiples of this."""
    heights: ClassVar[tuple[int, ...]] = 1, 2, 4, 8, 16, 32, 64, 128
    """The heights of tile that the product takes."""

    def __call__(self, x: Float[Array, "_ input"], groups: Groups) -> Float[Array, "_ output"]:
        """Each row times its expert's matrix. A row that is in no tile may hold anything."""
        product = self.product(x, groups.tiles, groups.height)
        return product if self.bias is None else product + self.bias[groups.experts]

    def product(self, x: Float[Array, "_ input"], tiles: Int[Array, "tile 3"], height: int) -> Float[Array, "_ output"]:
        """In plain JAX: what every kernel must equal, and the path that gradients take."""

        # A tall tile is computed in the fewest quarters that hold its rows.
        step = height // 4 if height >= 32 else height

        def multiply(rows: int, expert: Array, first: Array) -> Array:
            if not rows:
                return jnp.zeros((height, self.weight.shape[1]), jnp.float32)
            parts = [self.weight[expert]] if self.scales is None else planes(self.weight[expert], self.scales[expert])
            # XLA multiplies by a vector without first copying the weights.
            own = x[first] if rows == 1 else lax.dynamic_slice_in_dim(x, first, rows)
            products = [times(own[..., at :: len(parts)], part.astype(self.dtype)) for at, part in enumerate(parts)]
            return jnp.pad(jnp.atleast_2d(sum(products)), [(0, height - rows), (0, 0)])

        @jax.checkpoint
        def do_tile(out: Array, tile: Int[Array, "3"]) -> tuple[Array, None]:
            expert, first, count = tile
            sizes = [partial(multiply, rows) for rows in range(0, height + 1, step)]
            rows = jnp.where(jnp.arange(height) < count, first + jnp.arange(height), len(x))
            return out.at[rows].set(lax.switch(-(-count // step), sizes, expert, first), mode="drop"), None

        return lax.scan(do_tile, jnp.zeros((len(x), self.weight.shape[1]), jnp.float32), tiles)[0]


class Experts(struct.PyTreeNode):
    """A device holds whole experts, and computes only the rows that are routed to those."""

    config: Config = struct.field(pytree_node=False)
    router: Linear
    choice_bias: Float[Array, "expert"] | None
    gate_up: Stack
    down: Stack

    def __call__(self, x: Float[Array, "token hidden"], real: Bool[Array, "token"]) -> Float[Array, "token hidden"]:
        """This device's part of the sum."""
        mixture = self.config.mixture
        assert mixture is not None
        chosen, weights = self._route(x, mixture)
        own = mixture.experts // self.config.tp_size
        chosen -= parallel.rank(self.config) * own
        here = real[:, None] & (chosen >= 0) & (chosen < own)
        # Twice an even load, so that few experts need a second tile.
        wanted = min(len(x), max(2 * chosen.size / mixture.experts, 8))
        height = next((height for height in self.down.heights if height >= wanted), self.down.heights[-1])
        groups = grouped(jnp.where(here, chosen, own), own, height, self.down.alignment)
        results = self.down(gated(self.gate_up(x[groups.tokens], groups), self.config), groups)
        return jnp.where(here[..., None], weights[..., None] * results[groups.rows], 0).sum(1)

    def _route(self, x: Array, mixture: Mixture) -> tuple[Int[Array, "token active"], Float[Array, "token active"]]:
        logits = self.router(x)
        if self.choice_bias is not None:
            chosen = lax.top_k(jax.nn.sigmoid(logits) + self.choice_bias, mixture.active)[1]
            log_weights = jax.nn.log_sigmoid(jnp.take_along_axis(logits, chosen, axis=1))
        else:
            log_weights, chosen = lax.top_k(
                logits if mixture.normalised else jax.nn.log_softmax(logits), mixture.active
            )
        return chosen, jax.nn.softmax(log_weights) if mixture.normalised else jnp.exp(log_weights)


def grouped(chosen: Int[Array, "token active"], experts: int, height: int, alignment: int) -> Groups:
    """Group the choices by expert, in order of token. A choice of `experts`, which is past the last, gets no row."""
    tokens, active = chosen.shape
    if tokens == 1:  # its experts all differ, so each choice is a tile
        owners, firsts = jnp.minimum(chosen[0], experts - 1), jnp.arange(active) * alignment
        of_row = owners[jnp.minimum(jnp.arange(active * alignment + height) // alignment, active - 1)]
        tiles = jnp.stack([owners, firsts, chosen[0] < experts], axis=1)
        return Groups(tiles, height, jnp.zeros_like(of_row), of_row, firsts[None])

    so_far = jnp.cumsum((chosen[..., None] == jnp.arange(experts)).sum(1), axis=0)
    sizes = so_far[-1]
    spans = jnp.stack([-(-sizes // alignment) * alignment, -(-sizes // height)])  # in rows, and in tiles
    first_rows, first_tiles = jnp.cumsum(spans, axis=1) - spans
    most_groups = min(chosen.size, experts)

    order = jnp.arange(min(chosen.size, chosen.size // height + most_groups))
    owners = (order[:, None] >= first_tiles[1:]).sum(1)
    skipped = (order - first_tiles[owners]) * height
    tiles = jnp.stack([owners, first_rows[owners] + skipped, jnp.clip(sizes[owners] - skipped, 0, height)], axis=1)

    capacity = -(-(chosen.size + most_groups * (alignment - 1) + height) // alignment) * alignment
    rows = jnp.where(chosen < experts, jnp.take_along_axis(first_rows + so_far - 1, chosen, 1, mode="clip"), capacity)
    sources = jnp.zeros(capacity, jnp.int32).at[rows].set(jnp.arange(chosen.size).reshape(rows.shape), mode="drop")
    return Groups(tiles, height, sources // active, chosen.ravel()[sources], rows)
