"""What only the Hopper kernel needs tested, and how it is run and compiled where there is no H100."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call as interpreter
from jax.experimental.pallas import mosaic_gpu as plgpu

from akvjax.attention import hopper
from akvjax.attention.backends import default_backend


def accumulate_without_wgmma(mixed, weights, values):
    """Before jax 0.12 the interpreter has no register operands. This plain read is one that it checks for races."""
    mixed += jnp.dot(weights, values[...], preferred_element_type=jnp.float32)
    plgpu.commit_smem()
    return mixed


@contextmanager
def hopper_attend(blocks=6):
    """`hopper.attend` itself on an H100. Anywhere else it is interpreted in a few blocks, and must be free of races."""
    if default_backend(jax.devices()[0]) == "hopper":
        yield hopper.attend
        return
    races = []

    def attend(*arguments, **options):
        with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
            results = hopper.attend(*arguments, blocks=blocks, **options)
        # Each launch starts a new record, so it is read after each.
        jax.debug.callback(lambda _: races.append(interpreter.get_races().races_found), results[0], ordered=True)
        return results

    accumulate = accumulate_without_wgmma if jax.__version_info__ < (0, 12) else hopper.kernel.accumulate
    try:
        with mock.patch.object(hopper.kernel, "accumulate", accumulate):
            yield attend
        jax.effects_barrier()
    finally:
        interpreter.reset_gpu_interpret_mode_state()
    assert not any(races), "The interpreter found a race."
