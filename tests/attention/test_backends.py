"""One suite for every back end, against the float64 oracle."""

from functools import partial

import jax
import numpy as np
import pytest

from akvjax.attention.backends import BACKENDS, backend, check_attention, operand_error
from akvjax.attention.plan import PAGE, PlanBuilder
from akvjax.rope import Rope
from tests.attention.cases import edited, make_case, mixed_batch, plain
from tests.attention.test_hopper import hopper_attend

SLOW_ON_HOPPER = [pytest.param(name, marks=[pytest.mark.slow] * (name == "hopper")) for name in BACKENDS]


@pytest.fixture(params=BACKENDS)
def name(request):
    return request.param


@pytest.fixture
def attend(name):
    if name == "hopper":
        with hopper_attend() as attend:
            yield attend
    else:
        yield backend(name)


def assert_right(name, attend, case, slack=1):
    output, pool = jax.jit(partial(attend, **case.options))(*case.inputs, case.pool, case.plan)
    # float32 sums are good to 1e-5. Tensor cores first round queries and weights to 16 bits.
    tolerance = 4 * operand_error(case.pool.dtype) if name == "hopper" else 2e-5
    np.testing.assert_allclose(output, case.expected, atol=tolerance * slack, rtol=0)
    np.testing.assert_array_equal(np.float32(pool[:, :, PAGE:]), np.float32(case.expected_pool[:, :, PAGE:]))


def test_a_mixed_batch_of_decode_restore_and_prefill(name, attend):
    assert_right(name, attend, make_case(mixed_batch()))


def test_one_token_alone(name, attend):
    assert_right(name, attend, make_case([(plain(1), 1)]))


@pytest.mark.parametrize("name", SLOW_ON_HOPPER)
def test_decode_over_a_long_context_of_many_shifts(name, attend):
    assert_right(name, attend, make_case([(edited(4, 2500), 1), (plain(1100), 2)]))


def test_large_shifts_lose_no_accuracy(name, attend):
    steps = [*plain(20_050), ("drop", range(30, 20_030)), ("repos", None), *plain(40)]
    assert_right(name, attend, make_case([(steps, 40), (steps, 1)]))


def test_scores_far_apart_do_not_overflow(name, attend):
    assert_right(name, attend, make_case([(edited(5, 120), 40), (plain(70), 1)], gain=40), slack=40)


def test_sinks_and_partial_rotary_with_wide_heads(name, attend):
    assert_right(name, attend, make_case(mixed_batch(), heads=3, kv_heads=1, dim=128, rotary=0.5, sinks=True))


@pytest.mark.parametrize("name", SLOW_ON_HOPPER)
def test_windows_at_their_edge(name, attend):
    brought_back = [*plain(60), ("drop", range(10, 55)), *plain(3), ("repos", None), *plain(9)]
    edges = [(plain(length), count) for length in (23, 24, 25) for count in (1, length)]
    batch = [*edges, (brought_back, 12), (edited(6, 200), 70), (plain(700), 1)]
    assert_right(name, attend, make_case(batch, window=24))


@pytest.mark.parametrize("name", SLOW_ON_HOPPER)
def test_a_window_over_slices_of_one_key(name, attend):
    case, builder = make_case([(plain(90), 20)], window=24), PlanBuilder()
    pages = case.plan.slices[: case.plan.tiles[0, 3]].tolist()
    keys = [[slot + at, 1, position + at, 0] for slot, length, position, _ in pages for at in range(length)]
    builder.add(case.plan.slots[:20].tolist(), np.array(keys, np.int32))
    case.plan = builder.build(23, 2, 96)
    assert_right(name, attend, case)


def test_a_float32_pool(name, attend):
    case = make_case(mixed_batch(), heads=2, kv_heads=2, dtype="float32")
    if name == "hopper":
        with pytest.raises(ValueError, match="float32"):
            assert_right(name, attend, case)
    else:
        assert_right(name, attend, case)


@pytest.mark.parametrize("name", SLOW_ON_HOPPER)
@pytest.mark.parametrize(("dtype", "dim"), [("float8_e4m3fn", 128), ("float8_e5m2", 64)])
def test_an_eight_bit_pool_loses_only_the_rounding_of_its_entries(name, attend, dtype, dim):
    assert_right(name, attend, make_case(mixed_batch(), dtype=dtype, dim=dim, sinks=True))


@pytest.mark.parametrize("name", SLOW_ON_HOPPER)
def test_an_eight_bit_pool_clamps_large_entries(name, attend):
    case = make_case([(plain(1), 1)], dtype="float8_e4m3fn")
    case.inputs[2][0, :, :2] = 1e4, -500
    output, _ = jax.jit(partial(attend, **case.options))(*case.inputs, case.pool, case.plan)
    np.testing.assert_allclose(output[0, :, :2], [[448, -448]] * 4, rtol=1e-3)


def test_the_start_up_check_passes(attend):
    check_attention(attend, 4, 2, 64, np.float16, Rope.from_parameters({"rope_theta": 1e4}, 64), None)
