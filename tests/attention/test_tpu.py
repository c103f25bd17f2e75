"""What only the TPU kernel needs tested."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from akvjax.attention import tpu
from akvjax.attention.plan import PAGE, PlanBuilder
from akvjax.attention.tpu.kernel import CHUNK
from akvjax.rope import Rope
from tests.attention import kernels
from tests.attention.cases import edited, make_case, mixed_batch, plain


def assert_right(case):
    with kernels.running("tpu") as attend:
        kernels.assert_right("tpu", attend, case)


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 700])
def test_visits_cross_chunks_of_slices(window):
    case = make_case([(plain(3700), 1), (edited(3, 2500), 30), (plain(4200), 2)], dtype="float32", window=window)
    firsts, stops = case.plan.tiles[:, 2:].T
    assert (firsts // CHUNK < stops // CHUNK).sum() >= 2
    assert_right(case)


@pytest.mark.slow
def test_a_head_size_that_is_no_power_of_two():
    assert_right(make_case(mixed_batch(), dim=80, rotary=0.25, dtype="float32"))


@pytest.mark.parametrize("name", ["reference", pytest.param("tpu", marks=pytest.mark.slow)])
def test_a_pool_of_padded_rows_gives_the_same(name):
    case = make_case([(edited(1, 60), 20)], dtype="float32")
    pool = np.pad(case.pool, [(0, 0)] * 3 + [(0, 64)])
    with kernels.running(name) as attend:
        output, pool = jax.jit(partial(attend, **case.options))(*case.inputs, pool, case.plan)
    np.testing.assert_allclose(output, case.expected, atol=2e-5)
    np.testing.assert_array_equal(pool[:, :, PAGE:, :64], case.expected_pool[:, :, PAGE:])


@pytest.mark.slow
def test_the_interpreter_notices_a_copy_into_the_stage_in_use():
    if not kernels.is_interpreted("tpu"):
        pytest.skip("The kernel is not interpreted here.")
    # No other test has these shapes, so the broken kernel is traced afresh and is not reused.
    case, copy = make_case([(plain(400), 1)], heads=1, kv_heads=1, dtype="float32"), tpu.kernel._Visitor._copy

    def into_the_first(self, first, page, stage):
        return copy(self, first, page, stage * 0)

    fault = mock.patch.object(tpu.kernel._Visitor, "_copy", into_the_first)
    with fault, pytest.raises(AssertionError, match="a race"), kernels.running("tpu") as attend:
        attend(*case.inputs, case.pool, case.plan, **case.options)


@pytest.mark.parametrize(
    ("heads", "dim", "dtype", "named"),
    [(4, 256, "bfloat16", "256"), (4, 64, "float16", "not float16"), (5, 64, "bfloat16", "not 5 for 2")],
)
def test_what_the_kernel_cannot_take_is_named(heads, dim, dtype, named):
    query, key, pool = jnp.zeros((1, heads, dim)), jnp.zeros((1, 2, dim)), jnp.zeros((2, 2, PAGE, dim), dtype)
    with pytest.raises(ValueError, match=named):
        tpu.attend(query, key, key, pool, PlanBuilder().build(1, 1, 1), rope=Rope((1.0,)))
