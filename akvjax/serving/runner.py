"""The device side of the engine: the pool, and the step, compiled ahead of time for a few sizes."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, DTypeLike, Int

from akvjax.attention.backends import backend
from akvjax.attention.plan import PAGE, Plan, padded
from akvjax.attention.reference import Pool
from akvjax.models.decoder import Decoder
from akvjax.serving import program
from akvjax.serving.sampler import Choices, Effort, Options, Steer
from akvjax.serving.scheduler import Limits, Step

# With the CPU kernels, XLA keeps to the calling thread: its own threads would take cores from theirs.
_ONE_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner", "xla_cpu_multi_thread_eigen": False}
_QUICKLY = {"xla_backend_optimization_level": 1}  # what little they leave to XLA runs as fast, and compiles sooner
# The sizes to compile for. A size of step takes a second or more, so where padding is cheap they are far apart.
_TOKENS = 1, 8, 32, 128, 256, 512, 1024, 2048, 4096, 8192
_ROWS = 1, 4, 8, 32, 64, 128, 256
_SLICES = 2**12, 2**15


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


class _BySize:
    """One function, compiled for `most` and for each of `sizes` below it."""

    def __init__(self, sizes: tuple[int, ...], most: int, start: Callable[[int], Future[Any]]) -> None:
        self._compiling = {size: start(size) for size in (*(size for size in sizes if size < most), most)}

    def fitting(self, count: int) -> tuple[int, Any]:
        """The least size that is enough, and its function."""
        size = next(size for size in self._compiling if size >= count)
        return size, self._compiling[size].result()

    def all(self) -> dict[int, Any]:
        return dict(map(self.fitting, self._compiling))


class Runner:
    """Runs steps. Nothing compiles after it is built."""

    def __init__(
        self, model: Decoder, mesh: Mesh, backend_name: str, pages: int, dtype: DTypeLike, limits: Limits
    ) -> None:
        config, self._whole = model.config, NamedSharding(mesh, program.WHOLE)
        self._limits, slices = limits, limits.slices + min(config.max_positions, pages * PAGE)
        self._pool_shape = program.pool_shape(config, mesh, pages, dtype)
        self._weights, self._head = jax.tree.leaves(model), jax.tree.leaves(model.logits)
        self._latest = self._no_tokens()
        forward = program.forward(model, backend(backend_name), mesh)
        # A branch on an accelerator makes the host wait for the whole step, so there each effort has its own program.
        efforts = list(Effort) if on_accelerator() else [None]
        # A plan has room for megabytes of slices, so only those in use are sent to an accelerator, which pads them.
        pad = jax.jit(lambda table: jnp.pad(table, [(0, slices - len(table)), (0, 0)]), in_shardings=self._whole)
        options = _ONE_THREAD | _QUICKLY if backend_name == "cpu" else None

        def empty_pools() -> list[Pool]:
            return [self._empty_pool() for _ in range(config.layers)]

        with ThreadPoolExecutor(os.cpu_count()) as threads:
            # A CPU clears its pools while the step is traced. On a GPU the compiler needs that memory to time kernels.
            pools = empty_pools if on_accelerator() else threads.submit(empty_pools).result

            def start(function: Any, *arguments: Any) -> Future[Any]:
                return threads.submit(function.lower(*arguments).compile, options)

            def start_forward(size: int) -> Future[Any]:
                shapes = [self._pool_shape] * config.layers
                return start(forward, self._weights, shapes, self._latest, *self._inputs(Step(), size, slices))

            def start_choose(effort: Effort | None, size: int) -> Future[Any]:
                hidden = np.zeros((limits.requests, config.hidden_size), np.float32)
                choose = program.choose(model, mesh, effort)
                return start(choose, self._head, hidden, Options.of([], size), Steer.none(size, config.vocab_size))

            self._forwards = _BySize(_TOKENS, limits.tokens, start_forward)
            self._choosers = {e: _BySize(_ROWS, limits.requests, partial(start_choose, e)) for e in efforts}
            self._slices, self._pads = slices, None
            if on_accelerator():
                self._pads = _BySize(_SLICES, slices, lambda size: start(pad, np.zeros((size, 4), np.int32)))
        self._forwards.all()  # raises if one did not compile
        # On the device already, so that a step in which no request is steered uploads none.
        self._no_steer = jax.device_put(
            {n: Steer.none(n, config.vocab_size) for n in self._choosers[efforts[0]].all()}, self._whole
        )
        self._pools = pools()

    def forward(self, step: Step) -> Array:
        """Start computing the step's KV, and the last layer's output for the sequences that it samples."""
        size, forward = self._forwards.fitting(len(step.token_ids))
        slices, pad = self._pads.fitting(step.plan.slice_count) if self._pads else (self._slices, None)
        tokens, plan, rows = self._inputs(step, size, slices)
        plan = replace(plan, slices=pad(plan.slices)) if pad else plan
        hidden, self._pools = forward(self._weights, self._pools, self._latest, tokens, plan, rows)
        return hidden

    def choose(self, step: Step, hidden: Array) -> Callable[[], Any]:
        """Start sampling from that output. Calling the result waits, and gives the sequences' `Choices`."""
        if not step.sampled:
            return hidden.block_until_ready  # or the whole prefill would be queued, and could not be cancelled
        size, _ = next(iter(self._choosers.values())).fitting(len(step.sampled))
        options = Options.of([(s.request.sampling, s.request.seed, s.tokens_placed) for s, _ in step.sampled], size)
        _, choose = (self._choosers.get(None) or self._choosers[options.effort]).fitting(size)
        choices: Choices
        choices, self._latest = choose(self._head, hidden, options, self._steer(step, size))
        return partial(jax.device_get, jax.copy_to_host_async(choices))

    def recover(self) -> None:
        """Replace whatever a failed step took with it."""
        self._latest = self._no_tokens()
        self._pools = [self._empty_pool() if pool.is_deleted() else pool for pool in self._pools]

    def _steer(self, step: Step, size: int) -> Steer:
        # A request may have ended since the step was planned, and then its constraint has nothing to allow.
        requests = enumerate(sequence.request for sequence, _ in step.sampled)
        steered = [(row, it.steering) for row, it in requests if it.steering and not it.future.done()]
        if not steered:
            return self._no_steer[size]
        steer = Steer.none(*self._no_steer[size].bias.shape)
        for row, steering in steered:
            steering.write(steer.bias[row], steer.repeated[row])
        return steer

    def _no_tokens(self) -> Int[Array, "row"]:
        return jax.device_put(np.zeros(self._limits.requests, np.int32), self._whole)

    def _empty_pool(self) -> Pool:
        return jnp.zeros_like(self._pool_shape, device=self._pool_shape.sharding)

    def _inputs(self, step: Step, size: int, slices: int) -> tuple[Int[np.ndarray, "2 token"], Plan, np.ndarray]:
        rows = np.full(self._limits.requests, size, np.int32)
        rows[: len(step.sampled)] = [row for _, row in step.sampled]
        plan = step.plan.build(size, min(size, self._limits.tiles), slices)
        return np.stack([padded(step.token_ids, size), padded(step.indices, size)]), plan, rows
