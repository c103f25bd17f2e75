"""Chips to compile for with no device, and the engine's step for a model that is never made.

One process compiles for one kind of GPU: Mosaic keeps to the first.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, Mesh

from akvjax.attention.plan import PlanBuilder
from akvjax.models import parallel
from akvjax.models.config import Config
from akvjax.models.layout import layout
from akvjax.serving import program, sampler

POOL_PAGES, REQUESTS = 2**16, 32


@dataclass(frozen=True)
class Gpu:
    name: str
    target: str
    backend: str
    capability: str
    multiprocessors: int
    shared_memory: int
    """A multiprocessor's, in bytes. It keeps 1 KiB of that for each thread block."""

    @contextmanager
    def mesh(self, devices: int = 1) -> Iterator[Mesh]:
        """Within this, kernels are built for this chip."""
        description = f"""platform_name: "CUDA" device_description_str: "{self.name}" gpu_device_info {{
          cuda_compute_capability {{ {self.capability} }}
          core_count: {self.multiprocessors} fpus_per_core: 128 clock_rate_ghz: 1.98
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          registers_per_core_limit: 65536 registers_per_block_limit: 65536 shared_memory_per_block: 49152
          shared_memory_per_block_optin: {self.shared_memory - 1024} shared_memory_per_core: {self.shared_memory}
          l2_cache_size: 52428800 memory_bandwidth: 3352320000000 device_memory_size: 85029158912
        }}"""
        chips = topologies.get_topology_desc(platform="cuda", target_config=description, topology=f"1x1x{devices}")
        with jax.default_device(chips.devices[0]):  # Mosaic reads the architecture from here
            yield Mesh(chips.devices, parallel.AXIS)


@dataclass(frozen=True)
class Tpu:
    name: str
    backend: str = "tpu"

    @contextmanager
    def mesh(self, devices: int = 1) -> Iterator[AbstractMesh]:
        """Within this, kernels are lowered and pools are laid out for this chip."""
        mesh = AbstractMesh((devices,), (parallel.AXIS,), abstract_device=AbstractDevice(self.name, 1, "tpu"))
        with jax.sharding.use_abstract_mesh(mesh), mock.patch("jax.default_backend", lambda: "tpu"):
            yield mesh


H100 = Gpu("H100", "sm_90a", "hopper", "major: 9 feature_extension: ACCELERATED_FEATURES", 132, 228 * 1024)
A800 = Gpu("A800", "sm_80", "ampere", "major: 8", 108, 164 * 1024)
TPUS = [Tpu(f"TPU {generation}") for generation in ("v4", "v5e", "v5p", "v6e")]


def as_a800() -> Any:
    """A patch under which Mosaic uses the A800's instructions. An H100 has them too, so it can run those kernels."""
    return mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: (8, 0))


def has_cuda_plugin() -> bool:
    return any(find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))


def abstract(tree: Any, mesh: Any) -> Any:
    """Arrays of these shapes and dtypes, whole on each device."""
    whole = jax.NamedSharding(mesh, program.WHOLE)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=whole), tree)


def abstract_step(
    config: Config, mesh: Any, attend: Any, tokens: int, pool_dtype: Any, pack: Callable[[Any], Any] = lambda x: x
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The step's two functions, each followed by its arguments."""
    share = jax.eval_shape(pack, jax.tree.map(lambda it: jax.ShapeDtypeStruct(it.shape, it.dtype), layout(config)))
    split = jax.NamedSharding(mesh, parallel.SPLIT)
    model = jax.tree.map(
        lambda own: jax.ShapeDtypeStruct((mesh.size * own.shape[0], *own.shape[1:]), own.dtype, sharding=split), share
    )
    pools, rows = [program.pool_shape(config, mesh, POOL_PAGES, pool_dtype)] * config.layers, np.zeros(REQUESTS, "i4")
    inputs = np.zeros((2, tokens), np.int32), PlanBuilder().build(tokens, min(tokens, 64), 65_536), rows
    choosing = (
        np.zeros((REQUESTS, config.hidden_size), np.float32),
        sampler.Options.of([], REQUESTS),
        sampler.Steer.none(REQUESTS, config.vocab_size),
    )
    return (
        (program.forward(model, attend, mesh), jax.tree.leaves(model), pools, rows, *inputs),
        (program.choose(model, mesh, sampler.Effort.RANK), jax.tree.leaves(model.logits), *choosing),
    )


def collectives(compiled: Any) -> list[tuple[str, str]]:
    """The shape and the kind of each."""
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    return re.findall(rf"= (\S+) ({kinds})\S*\(", compiled.as_text())


def all_reduces(config: Config) -> int:
    """Those of a split model: one for the embedding and two a layer, with a third for a norm across heads."""
    return (1 + config.layers * (3 if config.qk_norm == "all heads" else 2)) * (config.tp_size > 1)
