"""One suite for every back end, against the float64 oracle."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from akvjax.attention import reference
from akvjax.attention.backends import BACKENDS, check_attention, default_backend
from akvjax.attention.plan import SLOT, WIDEST_WINDOW, PlanBuilder
from akvjax.rope import Rope
from tests.attention import cases
from tests.attention.cases import edited, mixed_batch, plain
from tests.attention.kernels import GPU_KERNELS, KERNELS, assert_right, running, sixteen_bits

QUICK_ON_ALL = pytest.mark.parametrize("name", BACKENDS)


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.slow] * (name in KERNELS)) for name in BACKENDS])
def name(request):
    return request.param


@pytest.fixture
def attend(name):
    with running(name) as attend:
        yield attend


@pytest.fixture
def make_case(name):
    return partial(cases.make_case, dtype=sixteen_bits(name))


@QUICK_ON_ALL
def test_a_mixed_batch_of_decode_restore_and_prefill(name, attend, make_case):
    assert_right(name, attend, make_case(mixed_batch()))


def test_one_token_alone(name, attend, make_case):
    assert_right(name, attend, make_case([(plain(1), 1)]))


def test_decode_over_a_long_context_of_many_shifts(name, attend, make_case):
    assert_right(name, attend, make_case([(edited(4, 2500), 1), (plain(1100), 2)]))


def test_large_shifts_lose_no_accuracy(name, attend, make_case):
    steps = [*plain(20_050), ("drop", range(30, 20_030)), ("repos", None), *plain(40)]
    assert_right(name, attend, make_case([(steps, 40), (steps, 1)]))


def test_scores_far_apart_do_not_overflow(name, attend, make_case):
    assert_right(name, attend, make_case([(edited(5, 120), 40), (plain(70), 1)], gain=40), slack=40)


def test_sinks_and_partial_rotary_with_wide_heads(name, attend, make_case):
    assert_right(name, attend, make_case(mixed_batch(), heads=3, kv_heads=1, dim=128, rotary=0.5, sinks=True))


def test_windows_at_their_edge(name, attend, make_case):
    brought_back = [*plain(60), ("drop", range(10, 55)), *plain(3), ("repos", None), *plain(9)]
    edges = [(plain(length), count) for length in (23, 24, 25) for count in (1, length)]
    batch = [*edges, (brought_back, 12), (edited(6, 200), 70), (plain(700), 1)]
    assert_right(name, attend, make_case(batch, window=24))


def test_a_window_over_slices_of_one_key(name, attend, make_case):
    case, builder = make_case([(plain(90), 20)], window=24), PlanBuilder()
    pages = case.plan.slices[: case.plan.tiles[0, 3]].tolist()
    keys = [[slot + at, 1, position + at, 0] for slot, length, position, _ in pages for at in range(length)]
    builder.add(case.plan.slots[:20].tolist(), np.array(keys, np.int32))
    case.plan = builder.build(23, 2, 96)
    assert_right(name, attend, case)


def test_a_float32_pool(name, attend, make_case):
    case = make_case(mixed_batch(), heads=2, kv_heads=2, dtype="float32")
    if name in GPU_KERNELS:
        with pytest.raises(ValueError, match="float32"):
            assert_right(name, attend, case)
    else:
        assert_right(name, attend, case)


@pytest.mark.parametrize(("dtype", "dim"), [("float8_e4m3fn", 128), ("float8_e5m2", 64)])
def test_an_eight_bit_pool_loses_only_the_rounding_of_its_entries(name, attend, make_case, dtype, dim):
    assert_right(name, attend, make_case(mixed_batch(), dtype=dtype, dim=dim, sinks=True))


def test_an_eight_bit_pool_clamps_large_entries(name, attend, make_case):
    case = make_case([(plain(1), 1)], dtype="float8_e4m3fn")
    case.inputs[2][0, :, :2] = 1e4, -500
    output, _ = jax.jit(partial(attend, **case.options))(*case.inputs, case.pool, case.plan)
    np.testing.assert_allclose(output[0, :, :2], [[448, -448]] * 4, rtol=1e-3)


def test_the_start_up_check_passes(name, attend):
    check_attention(
        attend, 4, 2, 64, jnp.dtype(sixteen_bits(name)), Rope.from_parameters({"rope_theta": 1e4}, 64), None
    )


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_every_eight_bit_code_is_widened_exactly(name, attend, make_case, dtype):
    case = make_case([(plain(1), 1)], heads=2, dim=128, dtype=dtype)
    codes = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32).reshape(2, 128)
    case.inputs[2][0] = codes = np.where(np.isfinite(codes), codes, 0)
    output, _ = jax.jit(partial(attend, **case.options))(*case.inputs, case.pool, case.plan)
    np.testing.assert_allclose(output[0], codes, rtol=1e-6)


@pytest.mark.parametrize(("group", "kv_heads"), [(1, 12), (7, 1), (16, 1), (71, 1)])
def test_any_group_size(name, attend, make_case, group, kv_heads):
    batch = [(edited(7, 90), 1), (plain(150), 70), (plain(20), 1)]
    assert_right(name, attend, make_case(batch, heads=group * kv_heads, kv_heads=kv_heads, dtype="bfloat16"))


def test_a_plan_of_nothing_but_padding_gives_zeros(name, attend, make_case):
    case = make_case([(plain(1), 1)])
    case.plan = jax.tree.map(np.zeros_like, case.plan)
    assert not jax.jit(partial(attend, **case.options))(*case.inputs, case.pool, case.plan)[0].any()


def test_with_nothing_to_write_the_pool_is_only_read(name, attend, make_case):
    case = make_case([(edited(2, 50), 50)])
    case.inputs[1:], case.pool = (array[:0] for array in case.inputs[1:]), case.expected_pool
    case.plan = replace(case.plan, slots=case.plan.slots[:0])
    assert_right(name, attend, case)


def test_the_widest_window_hides_nothing(name, attend, make_case):
    case = make_case([(edited(2, 50), 9)], window=WIDEST_WINDOW)
    assert_right(name, attend, case)


def test_one_requests_nan_reaches_no_other(name, attend, make_case):
    case = make_case([(plain(40), 3), (plain(300), 1), (plain(20), 1), (plain(50), 9)])
    case.inputs[2][3] = np.nan
    output, _ = jax.jit(partial(attend, **case.options))(*case.inputs, case.pool, case.plan)
    assert np.isnan(output).any(axis=(1, 2)).nonzero()[0].tolist() == [3]


@pytest.mark.parametrize("seed", range(6))
def test_random_plans(name, attend, make_case, seed):
    random = np.random.default_rng(seed)
    lengths = (2 ** random.uniform(1, 9.5, random.integers(1, 6))).astype(int).tolist()
    batch = [(edited(int(random.integers(99)), n), min(n, int(random.choice([1, 1, 5, 80])))) for n in lengths]
    kv_heads, window = int(random.integers(1, 3)), int(2 ** random.uniform(0, 8)) if seed % 2 else None
    layer = {"heads": kv_heads * int(random.integers(1, 7)), "kv_heads": kv_heads, "dim": 64 << seed // 3}
    options = {"rotary": random.choice([0.25, 0.5, 1]), "window": window, "sinks": random.random() < 0.5}
    assert_right(name, attend, make_case(batch, **layer, **options))


@pytest.mark.parametrize(
    ("platform", "capability", "expected"),
    [("gpu", "8.0", "ampere"), ("gpu", "8.9", "ampere"), ("gpu", "9.0", "hopper"), ("tpu", None, "tpu")]
    + [("gpu", capability, "reference") for capability in ("7.5", "10.0", "gfx942")],
)
def test_each_device_gets_its_kernel(platform, capability, expected):
    assert default_backend(SimpleNamespace(platform=platform, compute_capability=capability)) == expected


def test_the_start_up_check_notices_a_fault_deep_in_a_long_context():
    def rereads_earlier_pages(query, key, value, pool, plan, **options):
        late = np.arange(len(plan.slices) - 40, len(plan.slices) - 1)
        slices = plan.slices.at[late, SLOT].set(plan.slices[late - 100, SLOT])
        return reference.attend(query, key, value, pool, replace(plan, slices=slices), **options)

    with pytest.raises(ArithmeticError, match="off by"):
        check_attention(rereads_earlier_pages, 8, 2, 64, jnp.bfloat16, Rope((1.0,) * 32), None, context=2**13)
