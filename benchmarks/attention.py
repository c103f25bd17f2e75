"""Check the attention back end of this device against the reference, then time it beside its peers.

    python benchmarks/attention.py [--output attention.json] [--only PATTERN] [--tiny]

It needs no network and no weights. The peers are cuDNN, through jax, and `flex_attention` if torch is installed.
Times are for one layer. `--tiny` runs the same code at toy sizes, which a CPU finishes in seconds.
"""

import argparse
import json
import math
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from akvjax.attention import reference
from akvjax.attention.backends import backend, default_backend, operand_error, require_close
from akvjax.attention.plan import PAGE, TILE, Plan, PlanBuilder, slices_seen_by
from akvjax.cache.history import History
from akvjax.cache.timeline import Timeline
from akvjax.rope import Rope

K = 1024
RANDOM = np.random.default_rng(0)
Figures = dict[str, float]
Requests = tuple[tuple[History, int], ...]
"""Each request's history, and how many of its last tokens are queries."""


@dataclass(frozen=True)
class Layer:
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    dtype: str = "float16"
    window: int | None = None
    sinks: bool = False

    def options(self) -> dict[str, Any]:
        sinks = np.linspace(-1, 3, self.heads, dtype=np.float32) if self.sinks else None
        return {"rope": Rope.from_parameters({"rope_theta": 1e6}, self.dim), "window": self.window, "sinks": sinks}


def plain(length: int) -> History:
    return History().append([0] * length)


def surviving_runs(runs: int) -> History:
    """Runs of 30 to 500 tokens, with a dropped stretch after each, so that each has its own shift."""
    history = History()
    for length, gap in np.random.default_rng(0).integers(30, 501, (runs, 2)).tolist():
        stop = len(history) + length + gap
        history = history.append([0] * (length + gap)).drop(range(stop - gap, stop))
    return history.repos().append([0])


def rolling_drop(length: int, keep: int = 12) -> History:
    """Turns of 30 to 500 tokens and a tool result of 200 to 2,000. Each drops an old result and repositions."""
    random, history, results = np.random.default_rng(0), History(), []
    while len(history) < length:
        if len(results) > keep:
            history = history.drop(results.pop(0)).repos()
        start = len(history) + int(random.integers(30, 501))
        results.append(range(start, start + int(random.integers(200, 2001))))
        history = history.append([0] * (min(results[-1].stop, length) - len(history)))
    return history


def segments(requests: Requests) -> Iterator[tuple[list[int], np.ndarray]]:
    """The slots and slices of each segment of queries. Pages are shuffled, as a pool's are after some use."""
    pages = iter(1 + np.random.default_rng(0).permutation(pages_for(requests)))
    for history, queries in requests:
        timeline, length = Timeline(history), len(history)
        slots = (np.fromiter(pages, int, -(-length // PAGE))[:, None] * PAGE + np.arange(PAGE)).ravel()
        for start, stop in timeline.segments(length):
            if stop > length - queries:
                yield slots[max(start, length - queries) : stop].tolist(), slices_seen_by(timeline, stop - 1, slots)


def pages_for(requests: Requests) -> int:
    return sum(-(-len(history) // PAGE) for history, _ in requests)


def plan_of(parts: list[tuple[list[int], np.ndarray]], multiple: int = 8) -> Plan:
    """One pass, padded to a multiple of this many tokens. Like the engine's, its table of slices has room to spare."""
    builder = PlanBuilder()
    for part in parts:
        builder.add(*part)
    tokens = -(-len(builder.slots) // multiple) * multiple
    slices = max(16 * K, 1 << builder.slice_count.bit_length())
    return builder.build(tokens, min(tokens, tokens // TILE + 128), slices)


def work_of(layer: Layer, plan: Plan) -> tuple[int, int]:
    """The bytes of visible keys and values, counted once for each tile, and the operations on visible pairs."""
    entries = pairs = 0
    for first_query, queries, first, stop in plan.tiles[plan.tiles[:, 1] > 0].tolist():
        _, lengths, positions, _ = plan.slices[first:stop].T
        seen = lengths[:-1].sum() + plan.positions[first_query : first_query + queries] - positions[-1] + 1
        seen = np.minimum(seen, layer.window or seen)
        entries, pairs = entries + int(seen[-1]), pairs + int(seen.sum())
    entry_bytes = 2 * layer.kv_heads * layer.dim * jnp.dtype(layer.dtype).itemsize
    return entries * entry_bytes, pairs * 4 * layer.heads * layer.dim


@partial(jax.jit, static_argnames=("shape", "dtype"))
def _repeated(noise: np.ndarray, shape: tuple[int, ...], dtype: str) -> jax.Array:
    return jnp.asarray(noise)[jnp.arange(math.prod(shape)) % len(noise)].reshape(shape).astype(dtype)


def normal(*shape: int, dtype: str = "float32") -> jax.Array:
    """Random numbers that repeat with a long prime period: jax's generator takes too long to compile for each shape."""
    return _repeated(RANDOM.standard_normal(65_537, np.float32), shape, dtype)


def seconds(call: Callable[[], Any], wait: Callable[[Any], Any] = jax.block_until_ready) -> float:
    """The median of five timings by the wall clock, each of about 20 ms of calls that are queued back to back."""

    def timed(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count - 1):
            call()
        wait(call())
        return (time.perf_counter() - start) / count

    timed(1)
    count = max(1, int(0.02 / timed(1)))
    return median(timed(count) for _ in range(5))


def kernel_seconds(call: Callable[[], Any]) -> float:
    """The time that the profiler gives the Hopper kernel alone in one call."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(call())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    streams = [line for plane in profile.planes for line in plane.lines if line.name.startswith("Stream")]
    return sum(event.duration_ns for line in streams for event in line.events if "paged_attention" in event.name) / 1e9


class Bench:
    def __init__(self, tiny: bool) -> None:
        self.tiny, self.backend = tiny, default_backend(jax.devices()[0])
        self._step = cache(self._step)

    def layers(self, requests: Requests) -> tuple[int, int]:
        """The layers of a pass, which share its schedule, and the pools that they take turns with to defeat the L2."""
        queries = sum(queries for _, queries in requests)
        return (1, 1) if self.tiny or queries > 16 * K else (4, 4) if queries > 128 else (32, 8)

    def _step(self, layer: Layer) -> Callable[..., Any]:
        attend = jax.jit(partial(backend(self.backend), **layer.options()))

        def step(inputs: list, pools: list, plan: Plan) -> tuple[list, list]:
            outputs = [None]
            for index, arrays in enumerate(inputs):
                # As in a model, a layer cannot start before the one below it ends.
                arrays, outputs[-1] = jax.lax.optimization_barrier((arrays, outputs[-1]))
                output, pools[index % len(pools)] = attend(*arrays, pools[index % len(pools)], plan)
                outputs.append(output)
            return outputs[1:], pools

        return jax.jit(step, donate_argnames="pools")

    def inputs(self, layer: Layer, tokens: int) -> list[jax.Array]:
        return [normal(tokens, heads, layer.dim) for heads in (layer.heads, layer.kv_heads, layer.kv_heads)]

    def pool(self, layer: Layer, requests: Requests) -> jax.Array:
        # Few sizes, so that rows share compiled programs.
        pages = max(pages_for(requests) + 1, 0 if self.tiny else 16 * K)
        return normal(2, layer.kv_heads, pages * PAGE, layer.dim, dtype=layer.dtype)

    def check(self, layer: Layer, requests: Requests) -> Figures:
        plan = plan_of(list(segments(requests)))
        arguments = *self.inputs(layer, len(plan.slots)), self.pool(layer, requests), plan
        found, expected = (
            jax.jit(partial(attend, **layer.options()))(*arguments)[0]
            for attend in (backend(self.backend), reference.attend)
        )
        require_close(found, expected, 10 * operand_error(layer.dtype), "attention")
        return {"largest error": float(jnp.abs(found - expected).max())}

    def attend(self, layer: Layer, requests: Requests, by_segment: bool = False) -> Figures:
        """Whole `attend` calls, with the write to the pool, float32 inputs and results, and a share of the schedule."""
        parts, (layers, pool_count) = list(segments(requests)), self.layers(requests)
        plans = [plan_of([part], 512) for part in parts] if by_segment else [plan_of(parts)]
        size, operations = np.sum([work_of(layer, plan) for plan in plans], 0).tolist()
        inputs = {n: [self.inputs(layer, n) for _ in range(layers)] for n in {len(plan.slots) for plan in plans}}
        pools, plans = [self.pool(layer, requests) for _ in range(pool_count)], jax.device_put(plans)

        def call() -> Any:
            for plan in plans:
                outputs, pools[:] = self._step(layer)(inputs[len(plan.slots)], pools, plan)
            return outputs

        whole, decoding = seconds(call) / layers, all(queries == 1 for _, queries in requests)
        unit, work = ("TB/s", size) if decoding else ("TFLOP/s", operations)
        figures = {"us": whole * 1e6, unit: work / whole / 1e12}
        return figures | ({"kernel us": kernel_seconds(call) / layers * 1e6} if self.backend == "hopper" else {})

    def cudnn(self, layer: Layer, requests: Requests) -> Figures:
        """Requests of one length, in a contiguous float16 cache that already holds the new keys and values."""
        (history, queries), (layers, cache_count) = requests[0], self.layers(requests)
        # jax's causal mask starts at the top left, so queries that follow a cache are left to see all of it.
        implementation, dtype = ("cudnn", "float16") if jax.default_backend() == "gpu" else ("xla", "float32")
        attend = partial(jax.nn.dot_product_attention, is_causal=queries == len(history), implementation=implementation)
        draw = partial(normal, len(requests), dtype=dtype)
        caches = [[draw(len(history), layer.kv_heads, layer.dim) for _ in "kv"] for _ in range(cache_count)]
        step = jax.jit(lambda inputs, caches: [attend(x, *caches[i % len(caches)]) for i, x in enumerate(inputs)])
        # Without a mask, the heads that share a KV head can also be passed as more queries.
        folds = [1] if queries == len(history) else [1, layer.heads // layer.kv_heads]
        layouts = ([draw(queries * fold, layer.heads // fold, layer.dim) for _ in range(layers)] for fold in folds)
        return {"us": min(seconds(partial(step, inputs, caches)) for inputs in layouts) / layers * 1e6}

    def flex(self, layer: Layer, requests: Requests) -> Figures:
        """One request's mask with no shifts, in float16. Building the block mask is not timed."""
        import torch
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        ((history, length),), device = requests, "cuda" if torch.cuda.is_available() else "cpu"
        dropped_at = torch.tensor(Timeline(history).dropped_at(length), dtype=torch.int32, device=device)
        compiled = partial(torch.compile, dynamic=False, disable=device == "cpu")
        mask = compiled(create_block_mask)(
            lambda _, __, query, key: (key <= query) & (query < dropped_at[key]), None, None, length, length, device
        )
        heads = layer.heads, layer.kv_heads, layer.kv_heads
        inputs = [torch.randn(1, count, length, layer.dim, dtype=torch.float16, device=device) for count in heads]
        attend = partial(compiled(flex_attention), *inputs, block_mask=mask, enable_gqa=True)
        # Its default blocks, and the larger ones that its autotuner would try.
        settings = [None, {"BLOCK_M": 128, "BLOCK_N": 128, "num_stages": 3, "num_warps": 8}]
        calls = [partial(attend, kernel_options=options) for options in settings]
        return {"us": min(seconds(call, lambda output: output[0, 0, 0, 0].item()) for call in calls) * 1e6}

    def copy(self) -> Figures:
        """Bytes read and written by a large elementwise pass."""
        source = jnp.arange(K if self.tiny else K**3 // 2, dtype=jnp.float32)
        return {"TB/s": 2 * source.nbytes / seconds(partial(jax.jit(jnp.negative), source)) / 1e12}


def rows(bench: Bench) -> dict[str, Callable[[], Figures]]:
    k, runs = (16, 3) if bench.tiny else (K, 100)
    qwen = Layer(4, 2, 64) if bench.tiny else Layer()
    eight_bit = replace(qwen, dtype="float8_e4m3fn")
    gpt_oss = replace(qwen, heads=2 * qwen.heads, dim=64, sinks=True)
    windowed = replace(gpt_oss, window=128)
    shifted, restore = surviving_runs(runs), ((rolling_drop(96 * k, keep=0 if bench.tiny else 12), 96 * k),)
    fresh = plain(len(Timeline(shifted).seen_by(len(shifted) - 1)[0]))
    mixed = (shifted, 1), (plain(9 * k), 1), (plain(4 * k), k // 8), (rolling_drop(2 * k, keep=0), 2 * k)

    def decode(*lengths: int) -> Requests:
        return tuple((plain(length * k), 1) for length in lengths)

    prefill, turn = ((plain(8 * k), 8 * k),), ((plain(32 * k), k // 4),)
    timings: dict[str, tuple] = {f"decode {n}K": (qwen, decode(n), bench.cudnn) for n in (1, 8, 32, 128)} | {
        "decode 8 x 16K": (qwen, decode(*[16] * 8), bench.cudnn),
        "decode of 8 lengths, 2K to 64K": (qwen, decode(2, 3, 5, 8, 13, 21, 34, 64)),
        "decode 4 x 100 shifted runs": (qwen, ((shifted, 1),) * 4),
        "decode 4 x as many fresh tokens": (qwen, ((fresh, 1),) * 4),
        "decode 128K, 8 bits": (eight_bit, decode(128)),
        "decode 128K, gpt-oss": (gpt_oss, decode(128)),
        "decode 128K, gpt-oss window": (windowed, decode(128)),
        "prefill 8K": (qwen, prefill, bench.cudnn),
        "prefill 8K, 8 bits": (eight_bit, prefill),
        "prefill 8K, gpt-oss": (gpt_oss, prefill),
        "prefill 8K, gpt-oss window": (windowed, prefill),
        "prefill 256 of 32K": (qwen, turn, bench.cudnn),
        "restore 96K": (qwen, restore, bench.flex),
    }
    checks = {"16 bits": qwen, "8 bits": eight_bit, "gpt-oss window": windowed}
    table = {f"check, {name}": partial(bench.check, layer, mixed) for name, layer in checks.items()}
    table["copy"] = bench.copy
    for name, (layer, requests, *peers) in timings.items():
        table[name] = partial(bench.attend, layer, requests)
        table |= {f"{name}, {peer.__name__}": partial(peer, layer, requests) for peer in peers}
    return table | {"restore 96K, a pass for each segment": partial(bench.attend, qwen, restore, by_segment=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default="attention.json", help="rewritten after each row")
    parser.add_argument("--only", default="", metavar="PATTERN", help="the rows whose names match this expression")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to test this script")
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the device
    bench, results, failed = Bench(arguments.tiny), {}, False
    report = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "backend": bench.backend, "rows": results}
    for name, measure in rows(bench).items():
        if re.search(arguments.only, name):
            try:
                results[name] = {unit: float(f"{figure:.4g}") for unit, figure in measure().items()}
            except ModuleNotFoundError as error:
                results[name] = {"skipped": str(error)}
            except Exception as error:
                results[name], failed = {"failed": f"{type(error).__name__}: {error}"[:500]}, True
            print(f"{name:40}", *(f"{unit}: {figure} " for unit, figure in results[name].items()), flush=True)
            arguments.output.write_text(json.dumps(report, indent=2))
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
