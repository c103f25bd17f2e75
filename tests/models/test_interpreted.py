"""The GPU's product with experts, in Mosaic GPU's interpreter. Plain JAX stands in for what that lacks."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from akvjax.gpu import grouped
from akvjax.models.packed_gpu import pack
from tests.attention.kernels import mma
from tests.models.test_experts import FORMATS, random_stack


def as_operand(registers, dtype):
    """Reads registers as PTX's manual says that `mma.m16n8k16` reads its left operand."""
    row, column = jnp.indices((64, 16))
    thread = row // 16 * 32 + row % 8 * 4 + column % 8 // 2
    half = thread * 8 + (row % 16 // 8 + column // 8 * 2) * 2 + column % 2
    return jnp.concatenate([words.reshape(-1).view(dtype)[half] for words in registers], axis=1)


def store_rows(out, sums, count, _):
    out[...] = jnp.where(jnp.arange(sums.shape[1])[:, None] < count, sums.T, out[...])


@contextmanager
def interpreted():
    if jax.__version_info__ < (0, 11):
        pytest.skip("The kernel needs jax 0.11.")
    if jax.default_backend() != "cpu":
        pytest.skip("Here the kernel itself is run.")
    with ExitStack() as stack:
        for owner, name, stand_in in (
            (grouped, "as_operand", as_operand),
            (grouped, "_store_rows", store_rows),
            (plgpu, "mma", mma),
        ):
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        stack.enter_context(plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()))
        yield


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("height", "blocking"), [(8, None), (16, (2, 3, 2)), (64, (3, 1, 4))])
def test_blocks_read_their_own_words_scales_and_rows(form, height, blocking):
    # XLA's CPU back end flushes denormal numbers, which the GPU's instructions keep.
    stack, exact = random_stack(form, experts=3, outputs=384, inputs=384, denormals=False)
    tiles = np.array([[2, 0, 3], [0, 8, height], [1, 0, 0], [0, 8 + height, 1]], np.int32)
    x = np.random.default_rng(1).standard_normal((16 + 2 * height, 384)).astype(jnp.dtype(stack.dtype))
    with interpreted():
        packed, blocking = pack(stack, None), blocking and grouped.Blocking(*blocking)
        found = np.asarray(grouped.product(x, tiles, packed.weight, packed.scales, packed.form, height, blocking))
    for expert, first, count in tiles:
        expected = np.float64(x[first : first + count]) @ exact[expert].T
        tolerance = (2e-2 if form == "fp8" else 1e-4) * exact.std() * 384**0.5
        np.testing.assert_allclose(found[first : first + count], expected, atol=tolerance)
