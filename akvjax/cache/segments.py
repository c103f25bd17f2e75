"""The attention that `replay` hands the decoder: a kernel where one serves, and the reference for its gradients."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from akvjax.attention import backends
from akvjax.attention.plan import QUERIES, Plan
from akvjax.cache.kvcache import is_traced
from akvjax.models.checks import check_backend
from akvjax.models.config import Config
from akvjax.models.decoder import Decoder

_LEAST_CPU_TOKENS = 1024  # fewer would not repay the time that Numba takes to start
_MOST_GPU_TILES = 2**14  # each takes a whole slab of results, and their schedule compares every pair


def attention_for(model: Decoder, asked: str, plan: Plan) -> Callable[..., Any]:
    """What each layer calls, with `plan=`. The state that it gives is the new keys and values, in float32."""
    weight = model.norm.scale
    device = jax.devices()[0] if is_traced(weight) else next(iter(jnp.asarray(weight).devices()))
    if asked == "auto" and not _suits_a_kernel(model, plan, device.platform):
        asked = "reference"
    return _checked(asked, model.config, device)


def _suits_a_kernel(model: Decoder, plan: Plan, platform: str) -> bool:
    if platform == "cpu" and plan.tiles[:, QUERIES].sum() < _LEAST_CPU_TOKENS:
        return False
    if platform == "gpu" and (model.config.dtype == "float32" or len(plan.tiles) > _MOST_GPU_TILES):
        return False
    # The compiler cannot split a kernel over devices, and nothing in a trace says which devices it is for. Nor can a
    # program be exported with the CPU's kernel, which it calls by address.
    if is_traced(jnp.add(0, 0)):
        return platform != "cpu" and jax.device_count() == 1
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(model))
    return all(mesh.size <= 1 for mesh in meshes)


@cache
def _checked(asked: str, config: Config, device: Any) -> Callable[..., Any]:
    def pool_dtype(name: str) -> str:
        """The model's own, so that no range is lost, unless float32 is as fast or the only choice."""
        return "float32" if name == "cpu" or (name, config.dtype) == ("tpu", "float16") else config.dtype

    name = backends.choose(asked, lambda name: check_backend(name, config, pool_dtype(name)), device)
    return partial(_attend, name, pool_dtype(name), device.platform)


def _attend(
    name: str, dtype: str, platform: str, *arrays: Any, plan: Plan, sinks: Array | None, **options: Any
) -> tuple[Float[Array, "token head dim"], tuple[Array, Array]]:
    def through(name: str, dtype: str, query: Array, key: Array, value: Array, sinks: Any, plan: Plan) -> Array:
        # Each token is in the slot of its index, so the pool is made whole and nothing is left to write.
        pool, plan = jnp.stack([key, value], dtype=dtype).swapaxes(1, 2), replace(plan, slots=plan.slots[:0])
        return backends.backend(name)(query, key[:0], value[:0], pool, plan, sinks=sinks, **options)[0]

    (query, key, value, _), reference = arrays, partial(through, "reference", "float32")
    attend = reference if name == "reference" else _standing_in(partial(through, name, dtype), reference, platform)
    return attend(query, key, value, sinks, plan), (key, value)


def _standing_in(kernel: Callable[..., Array], reference: Callable[..., Array], platform: str) -> Callable[..., Array]:
    """`reference`, except that `kernel` computes it on that platform when it is neither differentiated nor mapped."""

    @jax.custom_batching.custom_vmap
    def mappable(*inputs: Any) -> Array:
        return lax.platform_dependent(*inputs, default=reference, **{platform.replace("gpu", "cuda"): kernel})

    @mappable.def_vmap
    def _(_size: int, mapped: list[Any], *inputs: Any) -> tuple[Array, bool]:
        return jax.vmap(reference, tuple(jax.tree.map(lambda it_is: 0 if it_is else None, mapped)))(*inputs), True

    differentiable = jax.custom_jvp(mappable)
    differentiable.defjvp(partial(jax.jvp, reference))
    return differentiable
