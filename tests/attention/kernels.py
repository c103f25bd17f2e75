"""Each back end's `attend`: run itself on its own hardware, and anywhere else interpreted, with race detection."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

from akvjax.attention import ampere, hopper, tpu
from akvjax.attention.backends import backend, default_backend, operand_error
from akvjax.attention.plan import PAGE
from akvjax.cpu.simd import HAS_PAIRS
from benchmarks.chips import as_a800

GPU_KERNELS = "hopper", "ampere"
KERNELS = *GPU_KERNELS, "tpu"
_COPIES_IN_FLIGHT = 128


def is_interpreted(name):
    return name in KERNELS and jax.default_backend() == "cpu"


def sixteen_bits(name):
    return "bfloat16" if name == "tpu" else "float16"


@contextmanager
def running(name, blocks=6):
    """`blocks` is the number of thread blocks of an interpreted GPU kernel."""
    native = default_backend(jax.devices()[0])
    if name in ("reference", native):
        yield backend(name)
    elif (name, native) == ("ampere", "hopper"):
        with as_a800():
            yield backend(name)
    elif not is_interpreted(name):
        pytest.skip(f"The {name} back end is neither run nor interpreted on this device.")
    else:
        with _interpreted_tpu() if name == "tpu" else _interpreted_gpu(name, blocks) as (attend, found_a_race):
            races = []

            def recorded(*arguments, **options):
                results = attend(*arguments, **options)
                # Each launch starts a new record, so it is read after each.
                jax.debug.callback(lambda _: races.append(found_a_race()), results[0])
                return results

            yield recorded
            jax.effects_barrier()
        assert not any(races), "The interpreter found a race."


def assert_right(name, attend, case, slack=1):
    output, pool = jax.jit(partial(attend, **case.options))(*case.inputs, case.pool, case.plan)
    np.testing.assert_allclose(output, case.expected, atol=tolerance(name, case.pool.dtype) * slack, rtol=0)
    np.testing.assert_array_equal(np.float32(pool[:, :, PAGE:]), np.float32(case.expected_pool[:, :, PAGE:]))


def tolerance(name, dtype):
    """float32 sums are good to 1e-5. A matrix unit first rounds queries and weights, and a GPU's results too."""
    if name == "reference" or dtype == np.float32:
        return 2e-5
    if name == "cpu":
        return 6e-4 if HAS_PAIRS else 2e-5
    return 1.5 * operand_error("bfloat16") if name == "tpu" else 4 * operand_error(dtype)


def _detecting_races(settings, **others):
    """Newer interpreters raise at a race, from inside a callback. Recording it works the same in every version."""
    return settings(detect_races=True, **others, **({"on_race": "warn"} if hasattr(settings, "on_race") else {}))


@contextmanager
def _interpreted_tpu():
    from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter

    def attend(*arguments, **options):
        # Two cores share the grid, in a shuffled order. Copies land when they are awaited, in memory full of NaN.
        settings = _detecting_races(pltpu.InterpretParams, num_cores_or_threads=2, random_seed=0)
        with pltpu.force_tpu_interpret_mode(settings):
            return tpu.attend(*arguments, **options)

    try:
        yield attend, lambda: interpreter.races.races_found
    finally:
        pltpu.reset_tpu_interpret_mode_state()


@contextmanager
def _interpreted_gpu(name, blocks):
    if jax.__version_info__ < (0, 11):
        pytest.skip("Before jax 0.11 the Mosaic GPU interpreter has no layout casts or register loads.")
    from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call as interpreter

    if name == "hopper":
        kernel, stand_ins = (
            hopper.attend,
            [(hopper.kernel, "accumulate", _accumulate)] * (jax.__version_info__ < (0, 12)),
        )
    else:
        kernel, stand_ins = _AMPERE.attend, [(plgpu, "mma", mma), (ampere.kernel, "as_left", lambda weights: weights)]

    def attend(*arguments, **options):
        with ExitStack() as stack:
            for stand_in in stand_ins:
                stack.enter_context(mock.patch.object(*stand_in))
            # Copies that share one of these threads would hide each other's races.
            settings = _detecting_races(plgpu.InterpretGPUParams, num_tma_threads_per_device=_COPIES_IN_FLIGHT)
            with plgpu.force_gpu_interpret_mode(settings):
                return kernel(*arguments, blocks=blocks, **options)

    try:
        yield attend, lambda: interpreter.get_races().races_found
    finally:
        interpreter.reset_gpu_interpret_mode_state()


def _accumulate(mixed, weights, values):
    """Before jax 0.12 the interpreter has no register operands. This plain read is one that it checks for races."""
    mixed = mma(mixed, weights, values[...])
    plgpu.commit_smem()
    return mixed


def mma(sums, left, right):
    return sums + jnp.dot(left, right, preferred_element_type=jnp.float32)


def _with_counted_copies(operands, *, arrivals, counts, **shared_memory):
    """The interpreter has no `cp.async`. Each copy gets a barrier instead, which a wait takes in order.

    So the interpreter sees a race if a stage is read before a wait has covered its copies.
    """
    start_copy, (started, awaited) = plgpu.copy_gmem_to_smem, range(2)

    def copy(source, target, oob_mode):
        plgpu.commit_smem()  # for the barrier that Mosaic puts before each copy
        start_copy(source, target, arrivals.at[counts[started] % _COPIES_IN_FLIGHT])
        counts[started] += 1

    def wait(in_flight):
        stop = jnp.maximum(counts[started] - in_flight, counts[awaited])
        pl.loop(counts[awaited], stop)(lambda number: plgpu.barrier_wait(arrivals.at[number % _COPIES_IN_FLIGHT]))
        counts[awaited] = stop

    counts[started] = counts[awaited] = 0
    with mock.patch.multiple(plgpu, copy_gmem_to_smem=copy, wait_gmem_to_smem=lambda count: wait(count + LAXITY)):
        ampere.kernel.body(operands, **shared_memory)
    wait(0)


def _options_with_counts(*arguments):
    options = ampere.kernel.options(*arguments)
    more = {"arrivals": plgpu.Barrier(num_barriers=_COPIES_IN_FLIGHT), "counts": plgpu.SMEM((2,), jnp.int32)}
    return options | {"scratch_types": options["scratch_types"] | more}


LAXITY = 0
"""Copies that each wait leaves in flight beyond those that the kernel asks for. One test plants a fault with it."""
_AMPERE = replace(ampere.attend.__self__, body=_with_counted_copies, options=_options_with_counts)
