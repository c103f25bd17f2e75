"""The two functions that make a step, as every device of the mesh runs them on its share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import Partial
from jaxtyping import Array, DTypeLike, Float, Int

from akvjax.attention.backends import pool_width
from akvjax.attention.plan import PAGE, Plan
from akvjax.attention.reference import Pool
from akvjax.models.config import Config
from akvjax.models.decoder import Decoder
from akvjax.models.parallel import SPLIT
from akvjax.serving.sampler import Choices, Effort, Options, Steer, sample

WHOLE = PartitionSpec()
"""What every device has all of. The plan is such: it speaks of slots, and each device has its own heads of each."""


def pool_shape(config: Config, mesh: Mesh, pages: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """One layer's pool: each device's `Pool`, joined as the weights are."""
    shape = 2 * config.tp_size, config.own_heads[1], (pages + 1) * PAGE, pool_width(config.head_dim)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, SPLIT))


def forward(model: Decoder, attend: Callable[..., Any], mesh: Mesh) -> Any:
    """Computes a step's KV, from its tokens' ids and indices, and the last layer's output at `rows`.

    An id of `~row` stands for that row of `latest`, the tokens that the step before chose, so the host need not have
    seen them. It takes the model's leaves, since walking its tree would add a millisecond to each step.
    """
    tree = jax.tree.structure(model)

    def compute(
        weights: list[Array], pools: list[Pool], latest: Array, tokens: Int[Array, "2 token"], plan: Plan, rows: Array
    ) -> tuple[Float[Array, "row hidden"], list[Pool]]:
        share, (ids, indices) = jax.tree.unflatten(tree, weights), tokens
        ids = jnp.where(ids < 0, latest[~ids], ids)
        hidden, pools = share(ids, plan.slots != 0, indices, Partial(attend, plan=plan), pools)
        return hidden.at[rows].get(mode="fill", fill_value=0), pools

    on_each = jax.shard_map(mesh=mesh, in_specs=(SPLIT, SPLIT, *[WHOLE] * 4), out_specs=(WHOLE, SPLIT), check_vma=False)
    return jax.jit(on_each(compute), donate_argnums=1)


def choose(model: Decoder, mesh: Mesh, effort: Effort | None) -> Any:
    """Samples a token for each row of that output, and gives the next `latest`. It takes `model.logits`'s leaves."""
    tree = jax.tree.structure(model.logits)

    def compute(
        weights: list[Array], hidden: Float[Array, "row hidden"], options: Options, steer: Steer
    ) -> tuple[Choices, Int[Array, "row"]]:
        count = len(options.draws)
        choices = sample(jax.tree.unflatten(tree, weights)(hidden[:count]), options, steer, effort)
        return choices, jnp.pad(choices.ids[:, 0], (0, len(hidden) - count))

    return jax.jit(jax.shard_map(compute, mesh=mesh, in_specs=(SPLIT, *[WHOLE] * 3), out_specs=WHOLE, check_vma=False))
