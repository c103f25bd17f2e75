"""This device's attention back end: checked against the reference, and timed. Times are for one layer."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Self

import jax
import numpy as np

from akvjax.attention import reference
from akvjax.attention.backends import backend, default_backend, operand_error, pool_width
from akvjax.attention.plan import PAGE, Plan
from benchmarks import chips, timing
from benchmarks.cases import K, Layer, Requests, pages_for, plan_of, segments, work_of
from benchmarks.harness import Skip
from benchmarks.report import Figures
from benchmarks.timing import normal

logger = logging.getLogger(__name__)


class Bench:
    """What the rows of one process share: the back end, and its compiled programs."""

    def __init__(self, name: str, tiny: bool) -> None:
        self.tiny, self.backend = tiny, default_backend(jax.devices()[0]) if name == "auto" else name
        self.step = cache(self._step)

    @classmethod
    def start(cls, name: str, tiny: bool) -> tuple[Self, Figures]:
        device, bench = timing.device(small=tiny), cls(name, tiny)
        return bench, device | {"backend": bench.backend}

    @classmethod
    def start_as_a800(cls, tiny: bool) -> tuple[Self, Figures]:
        """An H100 has the A800's instructions too, so it can tell whether that card's kernels are right."""
        if jax.default_backend() != "gpu" or default_backend(jax.devices()[0]) != "hopper":
            raise Skip("only an H100 stands in for an A800")
        chips.as_a800().start()  # for the process's life
        return cls.start("ampere", tiny)

    def layers(self, requests: Requests) -> tuple[int, int]:
        """The layers of a pass, which share its schedule, and the pools that they take turns with to defeat the L2."""
        queries = sum(queries for _, queries in requests)
        return (1, 1) if self.tiny or queries > 16 * K else (4, 4) if queries > 128 else (32, 8)

    def pool(self, layer: Layer, requests: Requests) -> jax.Array:
        # Few sizes, so that rows share compiled programs.
        pages = max(pages_for(requests) + 1, 256 if self.tiny else 16 * K)
        return normal(2, layer.kv_heads, pages * PAGE, pool_width(layer.dim), dtype=layer.dtype)

    def _step(self, layer: Layer) -> Callable[..., Any]:
        attend = jax.jit(partial(backend(self.backend), **layer.options()))

        def step(inputs: list, pools: list, plan: Plan) -> tuple[list, list]:
            return timing.in_turn(lambda arrays, pool: attend(*arrays, pool, plan), inputs, pools)

        return jax.jit(step, donate_argnames="pools")


def check(layer: Layer, requests: Requests, bench: Bench) -> Figures:
    """Each token's error is taken against its own result, since a mean of many values is small, right or wrong."""
    plan, tokens = plan_of(list(segments(requests))), sum(queries for _, queries in requests)
    arguments = *_inputs(layer, len(plan.slots)), bench.pool(layer, requests), plan
    found, expected = (
        np.asarray(jax.jit(partial(attend, **layer.options()))(*arguments)[0])[:tokens].reshape(tokens, -1)
        for attend in (backend(bench.backend), reference.attend)
    )
    error = float((np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max())
    allowed = 10 * operand_error(layer.dtype)
    if not error <= allowed:
        raise ArithmeticError(
            f"a token is off by {error:.2g} of the reference's result, where {allowed:.2g} is allowed"
        )
    return {"relative error": error, "allowed": allowed}


def attend(layer: Layer, requests: Requests, bench: Bench, by_segment: bool = False) -> Figures:
    """Whole calls, with the write to the pool, float32 inputs and results, and a share of the schedule."""
    parts, (layers, pool_count) = list(segments(requests)), bench.layers(requests)
    # Each size of pass is a compilation, so segments are padded to a few.
    plans = [plan_of([part], 512) for part in parts] if by_segment else [plan_of(parts)]
    size, operations = np.sum([work_of(layer, plan) for plan in plans], 0).tolist()
    inputs = {n: [_inputs(layer, n) for _ in range(layers)] for n in {len(plan.slots) for plan in plans}}
    pools, plans = [bench.pool(layer, requests) for _ in range(pool_count)], jax.device_put(plans)

    def call() -> Any:
        for plan in plans:
            outputs, pools[:] = bench.step(layer)(inputs[len(plan.slots)], pools, plan)
        return outputs

    unit, work = ("TB/s", size) if all(queries == 1 for _, queries in requests) else ("TFLOP/s", operations)
    whole = timing.seconds(call) / layers
    figures = {"us": whole * 1e6, unit: work / whole / 1e12}
    try:
        if kernel := timing.kernel_seconds(call, "paged_attention") / layers:
            figures |= {"kernel us": kernel * 1e6, f"kernel {unit}": work / kernel / 1e12}
    except Exception:
        logger.exception("The profiler failed, so this row has only the whole call")
        jax.block_until_ready(call())  # raises if it was the device that failed
    return figures | ({"passes": len(plans)} if by_segment else {})


def _inputs(layer: Layer, tokens: int) -> list[jax.Array]:
    return [normal(tokens, heads, layer.dim) for heads in (layer.heads, layer.kv_heads, layer.kv_heads)]
