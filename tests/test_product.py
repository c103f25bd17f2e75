"""The CPU's product kernel, and the threads that run it."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from akvjax.models.mlp import Linear
from akvjax.models.packed_cpu import PackedLinear, packer

call = jax.jit(PackedLinear.__call__)


def make(dtype, seed=0):
    random = np.random.default_rng(seed)
    weight = jnp.asarray(random.standard_normal((150, 37)), dtype)
    linear = packer()(Linear(weight, None), None)
    return linear, np.float64(weight), random.standard_normal((300, 37), np.float32)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_any_number_of_rows_equals_float64(dtype):
    linear, weight, x = make(dtype)
    x[3] = 0
    for rows in (*range(20), 95, 96, 97, 193, 299, 300):
        real = np.where(np.arange(300)[:, None] < rows, x, 0)
        np.testing.assert_allclose(call(linear, real), real @ weight.T, atol=2e-5)
    np.testing.assert_array_equal(linear.rows(np.arange(150)), weight)


def test_calls_from_several_threads_do_not_mix():
    def check(seed):
        linear, weight, x = make("float32", seed)
        return max(np.abs(call(linear, x) - x @ weight.T).max() for _ in range(100))

    with ThreadPoolExecutor(4) as threads:
        assert max(threads.map(check, range(4))) < 2e-5
