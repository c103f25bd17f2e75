"""Inputs for work on a device, and the clocks that time it."""

import math
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.report import Figures

_RANDOM = np.random.default_rng(0)


def device(small: bool) -> Figures:
    """Starts jax. Only `small` work may go to the CPU, which is where jax ends up if it cannot start a card."""
    if jax.default_backend() == "cpu" and not small:
        raise RuntimeError("jax finds no GPU or TPU. On a CPU, give --tiny")
    return {"device": jax.devices()[0].device_kind, "jax": jax.__version__}


@partial(jax.jit, static_argnames=("shape", "dtype"))
def _repeated(noise: np.ndarray, shape: tuple[int, ...], dtype: str) -> jax.Array:
    return jnp.asarray(noise)[jnp.arange(math.prod(shape)) % len(noise)].reshape(shape).astype(dtype)


def normal(*shape: int, dtype: str = "float32") -> jax.Array:
    """Random numbers that repeat with a long prime period: jax's generator takes too long to compile for each shape."""
    return _repeated(_RANDOM.standard_normal(65_537, np.float32), shape, dtype)


def in_turn(layer: Callable[[Any, Any], tuple[Any, Any]], inputs: list, caches: list) -> tuple[list, list]:
    """Call `layer` with each input and the next of the caches. It gives its output, and the cache as it leaves it."""
    outputs, caches = [None], list(caches)
    for index, arrays in enumerate(inputs):
        # As in a model, a layer cannot start before the one below it ends.
        arrays, outputs[-1] = jax.lax.optimization_barrier((arrays, outputs[-1]))
        output, caches[index % len(caches)] = layer(arrays, caches[index % len(caches)])
        outputs.append(output)
    return outputs[1:], caches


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


def kernel_seconds(call: Callable[[], Any], name: str) -> float:
    """The time that the profiler gives the kernels of this name in one call, on a GPU or a TPU. Zero if it saw none."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(call())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    lines = {"/device:GPU": "Stream", "/device:TPU": "XLA Ops"}
    # A TPU's event is named by a whole instruction, which names the kernel too if it reads the kernel's result.
    nanoseconds = sum(
        event.duration_ns
        for plane in profile.planes
        for line in plane.lines
        if any(plane.name.startswith(kind) and line.name.startswith(prefix) for kind, prefix in lines.items())
        for event in line.events
        if name in event.name.partition(" = ")[0]
    )
    return nanoseconds / 1e9
