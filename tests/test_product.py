"""The CPU's product kernel, and the threads that run it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from akvjax.cpu import simd
from akvjax.models.checks import check_product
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


needs_pairs = pytest.mark.skipif(not simd.HAS_PAIRS, reason="This processor multiplies in float32.")


def paired(weight):
    linear = packer()(Linear(weight, None), None)
    assert linear.weight.dtype == np.int32
    return linear


def assert_within_rounding(linear, x, weight):
    """Each factor is off by at most 1e-4 of its norm, and by far less on the whole."""
    x, weight = np.float64(x), np.float64(weight)
    bound = 1e-4 * np.outer(*(np.linalg.norm(each, axis=1) for each in (x, weight)))
    assert (np.abs(call(linear, np.float32(x)) - x @ weight.T) <= bound).all()


@needs_pairs
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_pairs_keep_each_row_and_output_to_its_own_scale(dtype):
    random = np.random.default_rng(0)
    weight = jnp.asarray(random.standard_t(3, (150, 192)) * 10 ** random.uniform(-3, 2, (150, 1)), dtype).at[7].set(0)
    linear, x = paired(weight), random.standard_t(3, (300, 192)) * 10 ** random.uniform(-9, 9, (300, 1))
    for rows in (*range(14), 97, 300):
        assert_within_rounding(linear, np.where(np.arange(300)[:, None] < rows, x, 0), weight)
    errors = np.abs(linear.rows(np.arange(150)) - np.float32(weight))
    assert (errors <= 2**-14 * np.linalg.norm(np.float32(weight), axis=1, keepdims=True)).all()
    assert dtype == "float16" or np.mean(errors == 0) > 0.9


@needs_pairs
def test_no_sum_of_pairs_overflows():
    """A sum is largest where a row is parallel to the weights, and those just fit their unit."""
    sizes = np.concatenate([2 - 2.0 ** -np.arange(1, 11), [1]])
    shapes = np.ones(128), np.eye(128)[0], np.arange(128) < 4, (-1) ** np.arange(128)
    weight = np.float16([size * shape for size in sizes for shape in shapes])
    for sign in 1, -1:
        assert_within_rounding(paired(weight), sign * weight, weight)


@needs_pairs
def test_what_is_not_finite_spoils_its_own_row_or_output_of_pairs():
    weight, x = np.ones((5, 64), np.float16), np.ones((4, 64), np.float32)
    weight[1, 3], weight[2, 9], x[0, 5], x[2, 60] = np.nan, np.inf, np.inf, np.nan
    finite = np.isfinite(call(paired(weight), x))
    np.testing.assert_array_equal(finite, np.outer([0, 1, 0, 1], [1, 0, 0, 1, 1]))


def test_the_start_up_check_holds_float32_weights_to_their_own_precision(model):
    for dtype in "float32", "bfloat16", "float16":
        check_product(replace(model.config, dtype=dtype), packer())
    with pytest.raises(ArithmeticError, match=r"where 0\.0001 is allowed"):
        check_product(model.config, lambda part, _: part.replace(weight=part.weight * (1 + 2e-5)))


def test_calls_from_several_threads_do_not_mix():
    def check(seed):
        linear, weight, x = make("float32", seed)
        return max(np.abs(call(linear, x) - x @ weight.T).max() for _ in range(100))

    with ThreadPoolExecutor(4) as threads:
        assert max(threads.map(check, range(4))) < 2e-5
