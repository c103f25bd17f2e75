"""What only the GPU kernels need tested: their schedule, their rings of stages, and that a race would be seen."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from akvjax.attention.ampere.stages import step_for
from akvjax.attention.backends import backend
from akvjax.attention.hopper.pipeline import STEP
from akvjax.attention.mosaic.schedule import JOB_ROWS, SLAB, Job, make_schedule
from akvjax.attention.plan import PAGE, PlanBuilder
from akvjax.rope import Rope
from tests.attention import kernels
from tests.attention.cases import edited, make_case, plain

schedule_of = jax.jit(make_schedule, static_argnums=range(1, 6))


@pytest.fixture(params=kernels.GPU_KERNELS)
def name(request):
    return request.param


def assert_right(name, case, blocks=6):
    with kernels.running(name, blocks) as attend:
        kernels.assert_right(name, attend, case)


def jobs_of(schedule):
    *jobs, last = (Job(*fields) for fields in np.asarray(schedule.work.jobs).tolist())
    assert last.rows == 0
    return [job for job in jobs if job.rows]


@pytest.mark.slow
def test_pieces_merge_with_sinks_and_a_window(name):
    batch = [(edited(8, 1500), 1), (plain(900), 30)]
    case = make_case(batch, heads=5, kv_heads=1, window=600, sinks=True)
    schedule = schedule_of(case.plan, 1, 5, 600, 8, STEP)
    assert (schedule.sources[:31, 1] >= 0).all()
    assert_right(name, case, blocks=8)


@pytest.mark.slow
def test_a_decode_beside_a_long_prefill_is_cut_finely(name):
    case = make_case([(plain(700), 700), (edited(9, 2500), 2)], heads=1, kv_heads=1, sinks=True)
    schedule = schedule_of(case.plan, 1, 1, None, 8, STEP)
    assert {700, 701} <= set(schedule.fine_tokens.tolist())
    assert_right(name, case, blocks=8)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [64, 128])
def test_the_rings_of_an_eight_bit_pool_wrap_around(name, dim):
    case = make_case([(plain(1300), 1), (edited(8, 300), 40)], kv_heads=1, dim=dim, dtype="float8_e4m3fn")
    assert_right(name, case, blocks=1)


@pytest.mark.slow
def test_a_piece_that_a_query_cannot_see_has_no_weight(name):
    case = make_case([(plain(40), 40)], heads=1, kv_heads=1)
    builder, slots = PlanBuilder(), case.plan.slots[:40]
    # With one key in each slice, the early queries come before all of the later pieces.
    builder.add(slots.tolist(), np.array([[slot, 1, position, 0] for position, slot in enumerate(slots)], np.int32))
    case.plan = builder.build(43, 2, 64)
    assert len(jobs_of(schedule_of(case.plan, 1, 1, None, 6, STEP))) == 5
    assert_right(name, case)


@pytest.mark.slow
def test_the_interpreter_notices_a_missing_fence_or_a_lax_wait(name):
    if not kernels.is_interpreted(name):
        pytest.skip("The kernel is not interpreted here.")
    fault = (plgpu, "commit_smem", lambda: None) if name == "hopper" else (kernels, "LAXITY", 1)
    # No other test has these shapes and blocks, so the broken kernel is traced afresh and is not reused.
    case = make_case([(plain(200), 1)])
    with mock.patch.object(*fault), pytest.raises(AssertionError, match="a race"), kernels.running(name, 1) as attend:
        attend(*case.inputs, case.pool, case.plan, **case.options)


@pytest.mark.parametrize(
    ("heads", "dim", "dtype", "named"),
    [
        (4, 96, "float16", "96"),
        (4, 64, "float32", "float32"),
        (5, 64, "float16", "not 5 for 2"),
        (4, 64, "float16", "rotary width .* not 2"),
    ],
)
def test_what_the_kernel_cannot_take_is_named(name, heads, dim, dtype, named):
    query, key, pool = jnp.zeros((1, heads, dim)), jnp.zeros((1, 2, dim)), jnp.zeros((2, 2, PAGE, dim), dtype)
    with pytest.raises(ValueError, match=named):
        backend(name)(query, key, key, pool, PlanBuilder().build(1, 1, 1), rope=Rope((1.0,)))


def plan_of(segments, tokens, tiles=200, slices=40_960):
    """A plan of (queries, pages) segments, each over whole pages."""
    builder = PlanBuilder()
    for queries, pages in segments:
        builder.add([0] * queries, np.array([[PAGE, PAGE, page * PAGE, 0] for page in range(pages)], np.int32))
    return builder.build(tokens, tiles, slices)


@pytest.mark.parametrize(
    ("kv_heads", "group", "window", "blocks", "step"),
    [
        (1, 7, 4096, 132, STEP),
        pytest.param(8, 4, None, 216, step_for(128), marks=pytest.mark.slow),
        pytest.param(2, 16, None, 132, STEP, marks=pytest.mark.slow),
    ],
)
def test_jobs_cover_each_row_and_slice_once_within_their_bounds(kv_heads, group, window, blocks, step):
    random = np.random.default_rng(0)
    for _ in range(20):
        counts = random.choice([1, 1, 1, 3, 40, 100], random.integers(1, 12))
        plan = plan_of([(count, int(2 ** random.uniform(3, 11))) for count in counts], 1100)
        schedule = jax.device_get(schedule_of(plan, kv_heads, group, window, blocks, step))
        spans, slabs = {}, []
        for first_row, rows, _, first, stop, first_slab in jobs_of(schedule):
            spans.setdefault((first_row, rows), []).extend(range(first, stop))
            slabs += range(first_slab, first_slab - -rows // SLAB)
        assert len(set(slabs)) == len(slabs) and max(slabs) < schedule.slabs
        for first_query, queries, first, stop in plan.tiles.tolist():
            behind = 0 if window is None else max(0, plan.positions[first_query] - window + 1) // PAGE
            for band in range(0, queries * group, JOB_ROWS):
                seen = spans.pop((first_query * group + band, min(JOB_ROWS, queries * group - band)))
                assert sorted(seen) == list(range(first + behind, stop))
        assert not spans


@pytest.mark.slow
@pytest.mark.parametrize(
    ("requests", "queries", "kv_heads"), [(1, 1, 8), (4, 1, 8), (1, 1, 1), (1, 128, 8), (1, 256, 8)]
)
@pytest.mark.parametrize(("blocks", "step", "slack"), [(132, STEP, 1.1), (216, step_for(128), 1.15)])
def test_a_few_queries_over_long_contexts_fill_the_chip(requests, queries, kv_heads, blocks, step, slack):
    plan = plan_of([(queries, 4096)] * requests, tokens=max(8, queries))
    jobs = jobs_of(schedule_of(plan, kv_heads, 4, None, blocks, step))
    lengths, laps = [job.stop_slice - job.first_slice for job in jobs], -(-len(jobs) * kv_heads // blocks)
    assert laps * max(lengths) < slack * kv_heads * sum(lengths) / blocks
