"""Tensor parallelism. Each device runs the same decoder, inside `shard_map`, on its *share* of the weights.

Heads, an MLP's inner dimension, whole experts and the vocabulary are split. An array of the split model is its devices'
shares joined along the first axis, so one partition spec serves them all, whatever layout a kernel packs them in.
"""

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from akvjax.errors import InputError
from akvjax.models.config import Config

AXIS = "tensor"
SPLIT = PartitionSpec(AXIS)


def possible_sizes(config: Config) -> list[int]:
    """The numbers of devices over which the model splits evenly."""
    counts = [config.heads]
    if config.mixture:
        counts.append(config.mixture.experts)
    if not all(map(config.has_experts, range(config.layers))):
        counts.append(config.intermediate_size)
    sizes = (size for size in range(1, config.heads + 1) if all(count % size == 0 for count in counts))
    return [size for size in sizes if config.kv_heads % size == 0 or size % config.kv_heads == 0]


def mesh_for(config: Config) -> Mesh:
    """The first `config.tp_size` devices."""
    size, devices = config.tp_size, jax.local_devices()
    if size not in (sizes := possible_sizes(config)):
        raise InputError(
            f"The model's {config.heads} heads, {config.kv_heads} KV heads and MLP do not split evenly over {size} "
            f"devices. Choose a --tp-size of {', '.join(map(str, sizes))}."
        )
    if size > len(devices):
        remedy = f"set JAX_NUM_CPU_DEVICES={size}" if devices[0].platform == "cpu" else "check CUDA_VISIBLE_DEVICES"
        raise InputError(
            f"--tp-size is {size}, but JAX sees {len(devices)} {devices[0].platform} device{'s' * (len(devices) > 1)}. "
            f"Lower it, or {remedy}."
        )
    return Mesh(np.array(devices[:size]), AXIS)


def joined(mesh: Mesh, *shares: Array) -> Array:
    """One array from each device's share, with no copy."""
    shape = len(shares) * len(shares[0]), *shares[0].shape[1:]
    return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, SPLIT), list(shares))


def summed(partial_sum: Array, config: Config) -> Array:
    return lax.psum(partial_sum, AXIS) if config.tp_size > 1 else partial_sum


def gathered(columns: Array, config: Config) -> Array:
    """Each device's columns, side by side."""
    return lax.all_gather(columns, AXIS, axis=1, tiled=True) if config.tp_size > 1 else columns


def rank(config: Config) -> Array | int:
    """Which device this is."""
    return lax.axis_index(AXIS) if config.tp_size > 1 else 0
