"""The device side of the engine: the pool, and the step, compiled ahead of time for a few sizes."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import DTypeLike, Int

from akvjax.attention.backends import backend
from akvjax.attention.plan import PAGE, Plan, padded
from akvjax.attention.reference import Pool
from akvjax.models.decoder import Decoder
from akvjax.serving import program
from akvjax.serving.sampler import Choices, Options, Steer
from akvjax.serving.scheduler import Limits, Step

# With the CPU kernels, XLA keeps to the calling thread: its own threads would take cores from theirs.
_ONE_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner", "xla_cpu_multi_thread_eigen": False}
# The sizes to compile for. A size of step takes a second or more, so where padding is cheap they are far apart.
_TOKENS = 1, 8, 32, 128, 256, 512, 1024, 2048, 4096, 8192
_ROWS = 1, 2, 4, 8, 16, 32, 64, 128, 256


class Runner:
    """Runs steps. Nothing compiles after it is built."""

    def __init__(
        self, model: Decoder, mesh: Mesh, backend_name: str, pages: int, dtype: DTypeLike, limits: Limits
    ) -> None:
        config, whole = model.config, NamedSharding(mesh, program.WHOLE)
        self._limits, self._slices = limits, limits.slices + min(config.max_positions, pages * PAGE)
        self._pool_shape = program.pool_shape(config, mesh, pages, dtype)
        self._weights, self._head = jax.tree.leaves(model), jax.tree.leaves(model.logits)
        # On the device already, so that a step in which no request is steered uploads none.
        rows = _sizes(_ROWS, limits.requests)
        self._no_steer = {n: jax.device_put(Steer.none(n, config.vocab_size), whole) for n in rows}
        hidden = jax.ShapeDtypeStruct((limits.requests, config.hidden_size), jnp.float32, sharding=whole)
        forward, choose = program.forward(model, backend(backend_name), mesh), program.choose(model, mesh)
        options = _ONE_THREAD if backend_name == "cpu" else None
        with ThreadPoolExecutor(os.cpu_count()) as threads:

            def start(function: Any, *arguments: Any) -> Any:
                return threads.submit(function.lower(*arguments).compile, options)

            forwards = {
                n: start(forward, self._weights, [self._pool_shape] * config.layers, *self._inputs(Step(), n))
                for n in _sizes(_TOKENS, limits.tokens)
            }
            choosers = {
                n: start(choose, self._head, hidden, Options.of([], n), steer) for n, steer in self._no_steer.items()
            }
        self._forwards = {size: compiling.result() for size, compiling in forwards.items()}
        self._choosers = {size: compiling.result() for size, compiling in choosers.items()}
        # Last, since on a GPU the compiler needs memory to time its kernels.
        self._pools = [self._empty_pool() for _ in range(config.layers)]

    def run(self, step: Step) -> Choices | None:
        """Compute the step's KV, and a token for each of its sampled sequences."""
        size = next(size for size in self._forwards if size >= len(step.token_ids))
        hidden, self._pools = self._forwards[size](self._weights, self._pools, *self._inputs(step, size))
        if not step.sampled:
            hidden.block_until_ready()  # or the whole prefill would be queued, and could not be cancelled
            return None
        size = next(size for size in self._choosers if size >= len(step.sampled))
        requests = [(s.request.sampling, s.request.seed, len(s.request.tokens)) for s, _ in step.sampled]
        steer = self._steer(step, size)
        return jax.device_get(self._choosers[size](self._head, hidden, Options.of(requests, size), steer))

    def recover(self) -> None:
        """Replace any part of the pool that a failed step took with it."""
        self._pools = [self._empty_pool() if pool.is_deleted() else pool for pool in self._pools]

    def _steer(self, step: Step, size: int) -> Steer:
        steered = [(row, s.request.steering) for row, (s, _) in enumerate(step.sampled) if s.request.steering]
        if not steered:
            return self._no_steer[size]
        steer = Steer.none(*self._no_steer[size].bias.shape)
        for row, steering in steered:
            steering.write(steer.bias[row], steer.repeated[row])
        return steer

    def _empty_pool(self) -> Pool:
        return jnp.zeros_like(self._pool_shape, device=self._pool_shape.sharding)

    def _inputs(self, step: Step, size: int) -> tuple[Int[np.ndarray, "2 token"], Plan, Int[np.ndarray, "row"]]:
        rows = np.full(self._limits.requests, size, np.int32)
        rows[: len(step.sampled)] = [row for _, row in step.sampled]
        plan = step.plan.build(size, min(size, self._limits.tiles), self._slices)
        return np.stack([padded(step.token_ids, size), padded(step.indices, size)]), plan, rows


def _sizes(sizes: tuple[int, ...], most: int) -> list[int]:
    return [*(size for size in sizes if size < most), most]
