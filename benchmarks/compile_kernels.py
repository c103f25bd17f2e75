"""Compile each kernel, and the engine's whole step for published models, with no device. For TPUs, lower them.

It prints what each kernel takes of the chip, and exits non-zero on a failure or a limit passed. docs/kernels.md says
what must be installed.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that a checkout runs with nothing installed

import jax
import jax.numpy as jnp
import numpy as np

from akvjax.attention.backends import backend
from akvjax.attention.plan import PAGE, PlanBuilder
from akvjax.gpu import grouped
from akvjax.models import packed_gpu
from akvjax.models.checkpoint import load_config
from akvjax.models.config import Config
from akvjax.models.experts import Stack
from akvjax.models.layout import layout
from akvjax.serving import sizing
from benchmarks import chips, harness, presets, resources
from benchmarks.cases import Layer
from benchmarks.chips import Gpu, Tpu
from benchmarks.resources import Usage

Chip = Gpu | Tpu
Case = Callable[[], Iterator[Usage]]

TARGETS = {"sm_80": [chips.A800], "sm_90a": [chips.H100], "tpu": chips.TPUS}
# Tokens, query heads, KV heads, head size, pool, rotary share and window. A window comes with sinks.
ATTENTION = [
    (256, 9, 3, 64, "auto", 1.0, None),
    (1, 32, 8, 128, "auto", 1.0, None),
    (2048, 28, 4, 128, "bfloat16", 1.0, None),
    (256, 64, 8, 64, "bfloat16", 0.5, 128),
    (256, 24, 8, 128, "auto", 0.75, 4096),
    (8, 32, 8, 128, "fp8_e4m3", 1.0, None),
    (256, 64, 8, 64, "fp8_e5m2", 1.0, 128),
]
# Model, devices, tokens and pool.
STEPS = [
    ("qwen3-8b", 1, 8, "auto"),
    ("gpt-oss-20b", 1, 8192, "auto"),
    ("gpt-oss-120b", 4, 1, "fp8_e5m2"),
    ("qwen3-30b-a3b", 8, 32, "auto"),
    ("minimax-m2.7", 4, 512, "fp8_e4m3"),
]


def require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def build(chip: Chip, function: Any, *arguments: Any) -> tuple[Any, list[Usage]]:
    """The compiled function, or None for a TPU, and what each of its kernels takes."""
    if isinstance(chip, Tpu):
        traced = function.trace(*arguments)
        traced.lower(lowering_platforms=("tpu",))
        return None, list(resources.on_tpu(traced.jaxpr))
    with tempfile.TemporaryDirectory() as dumps, mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=dumps):
        return function.lower(*arguments).compile(), list(resources.on_gpu(Path(dumps), chip))


def config_of(model: str, layers: int = 2) -> Config:
    return load_config(presets.folder(model, **({"num_hidden_layers": layers} if layers else {})))


def attention(
    chip: Chip, tokens: int, heads: int, kv_heads: int, dim: int, pool: str, rotary: float, window: int | None
) -> Iterator[Usage]:
    layer = Layer(heads, kv_heads, dim, window=window, sinks=bool(window), rotary=rotary)
    attend = partial(backend(chip.backend), **layer.options())
    with chip.mesh() as mesh:
        dtype = sizing.pool_dtype(config_of("qwen3-8b"), pool)
        inputs = [jax.ShapeDtypeStruct((tokens, count, dim), np.float32) for count in (heads, kv_heads, kv_heads)]
        inputs += jax.ShapeDtypeStruct((2, kv_heads, 2**21, dim), dtype), PlanBuilder().build(tokens, 200, 2**17)
        compiled, usages = build(chip, jax.jit(attend, donate_argnums=3), *chips.abstract(inputs, mesh))
    yield from usages
    if compiled:
        memory, pool_bytes = compiled.memory_analysis(), inputs[3].size * dtype.itemsize
        require(memory.alias_size_in_bytes == pool_bytes > 16 * memory.temp_size_in_bytes, "the pool is copied")


def packed(model: Any) -> Any:
    def is_stack(part: Any) -> bool:
        return isinstance(part, Stack)

    return jax.tree.map(lambda part: packed_gpu.pack(part, None) if is_stack(part) else part, model, is_leaf=is_stack)


def experts(chip: Gpu, model: str) -> Iterator[Usage]:
    """The product with one layer's experts, for each height of tile."""
    recipes = layout(config_of(model)).layers[-1].mlp.down
    stack = jax.eval_shape(packed, jax.tree.map(lambda it: jax.ShapeDtypeStruct(it.shape, it.dtype), recipes))
    inputs = jax.ShapeDtypeStruct((8192, stack.weight.shape[2] * 64), jnp.float32), np.zeros((128, 3), np.int32)

    def products(stack: Stack, x: jax.Array, tiles: jax.Array) -> list[jax.Array]:
        return [stack.product(x, tiles, height) for height in grouped.HEIGHTS]

    with chip.mesh() as mesh:
        yield from build(chip, jax.jit(products), *chips.abstract((stack, *inputs), mesh))[1]


def step(chip: Chip, layers: int, model: str, devices: int, tokens: int, pool: str) -> Iterator[Usage]:
    config = replace(config_of(model, layers), tp_size=devices)
    with chip.mesh(devices) as mesh:
        dtype, pack = sizing.pool_dtype(config, pool), packed if isinstance(chip, Gpu) else lambda model: model
        functions = chips.abstract_step(config, mesh, backend(chip.backend), tokens, dtype, pack)
        (forward, usages), (choose, _) = (build(chip, *function) for function in functions)
    yield from usages
    kernels = {"paged_attention"} | ({"grouped_product"} if config.mixture and forward else set())
    require({usage.kernel for usage in usages} == kernels, "a kernel is missing from the step")
    if forward:
        memory, pool_bytes = forward.memory_analysis(), sizing.slot_bytes(config, dtype) * PAGE * (chips.POOL_PAGES + 1)
        scratch, room = memory.temp_size_in_bytes, sizing.step_bytes(config, tokens, chips.REQUESTS)
        yield Usage("the step", f"{scratch:,} bytes of scratch", [])
        require(memory.alias_size_in_bytes == pool_bytes, "the pool is not updated in place")
        require(scratch < 2**24 + tokens * 2**19, "something large is copied")
        require(scratch + choose.memory_analysis().temp_size_in_bytes < room, "it needs more than sizing leaves it")
        wanted = ["all-reduce"] * chips.all_reduces(config)
        require([kind for _, kind in chips.collectives(forward)] == wanted, "its collectives are not as designed")
        require(" conditional(" not in choose.as_text(), "the sampler has a branch, which the host would wait for")


def cases(chip: Chip, layers: int) -> dict[str, Case]:
    table: dict[str, Case] = {}
    for shape in ATTENTION + [(256, 32, 8, 128, "float32", 1.0, None)] * isinstance(chip, Tpu):
        name = "attention, {} tokens, {}/{} heads of {}, pool {}, rotary {}, window {}".format(*shape)
        table[name] = partial(attention, chip, *shape)
    if isinstance(chip, Gpu):
        models = "qwen3-30b-a3b", "gpt-oss-20b", "minimax-m2.7"
        table |= {f"experts of {model}": partial(experts, chip, model) for model in models}
    for shape in STEPS:
        table["step of {}, tp {}, {} tokens, pool {}".format(*shape)] = partial(step, chip, layers, *shape)
    return {f"{chip.name}: {name}": case for name, case in table.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=TARGETS, required=True)
    parser.add_argument("--only", type=harness.pattern, default="", help="the cases whose names match this expression")
    parser.add_argument("--layers", type=int, default=2, help="of each model; 0 for all")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    if arguments.target != "tpu" and not chips.has_cuda_plugin():
        plugin = " ".join(f"jax-cuda13-{part}=={jax.__version__}" for part in ("plugin", "pjrt"))
        parser.error(f"a GPU needs jax's CUDA plugin: pip install {plugin} nvidia-cuda-nvcc nvidia-cuda-nvdisasm")
    every = (case for chip in TARGETS[arguments.target] for case in cases(chip, arguments.layers).items())
    if not (chosen := {name: case for name, case in every if arguments.only.search(name)}):
        parser.error(f"no case matches {arguments.only.pattern!r}")
    faults = []
    for name, case in chosen.items():
        print(name, flush=True)
        try:
            for usage in case():
                print(f"  {usage.kernel}: {usage.figures}", flush=True)
                faults += (f"{name}: {usage.kernel}: {fault}" for fault in usage.faults)
        except Exception as error:
            faults.append(f"{name}: {type(error).__name__}: {error}")
    print(*(f"FAILED {fault}" for fault in faults), f"{len(chosen)} cases, {len(faults)} faults", sep="\n")
    raise SystemExit(bool(faults))


if __name__ == "__main__":
    main()
