"""What only the Hopper kernel needs tested, and how it is run and compiled where there is no H100."""

import json
import re
import runpy
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies
from jax.experimental.pallas import mosaic_gpu as plgpu

from akvjax.attention import hopper
from akvjax.attention.backends import default_backend, operand_error
from akvjax.attention.hopper.schedule import JOB_ROWS, SLAB, Job, make_schedule
from akvjax.attention.plan import PAGE, PlanBuilder
from akvjax.rope import Rope
from tests.attention.cases import edited, make_case, plain

MULTIPROCESSORS = 132
SHARED_MEMORY = 232_448  # the most that one thread block may have
H100 = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {{
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  core_count: {MULTIPROCESSORS} fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {SHARED_MEMORY} shared_memory_per_core: 233472
  l2_cache_size: 52428800 memory_bandwidth: 3352320000000 device_memory_size: 85029158912
}}
"""


@cache
def h100_mesh(devices=1, axis="device"):
    """A mesh of H100s that can be compiled for but not run on."""
    if not any(find_spec(f"jax_cuda{major}_plugin") for major in (12, 13)):
        pytest.skip("Compiling for an H100 needs jax's CUDA plugin.")
    try:
        topology = topologies.get_topology_desc(platform="cuda", target_config=H100, topology=f"1x1x{devices}")
    except NotImplementedError:
        pytest.fail("jax's CUDA plugin did not load. Where there is no GPU, set JAX_PLATFORMS=cpu.")
    return jax.sharding.Mesh(topology.devices, axis)


def compile_for_h100(function, *arguments, **jit_options):
    """Compile to sm_90a machine code, with no device.

    `arguments` are pytrees of anything with a shape and a dtype. They are put on one H100, except for a
    `jax.ShapeDtypeStruct` that is already sharded over an `h100_mesh`.
    """
    mesh = h100_mesh()

    def abstract(leaf):
        if isinstance(leaf, jax.ShapeDtypeStruct) and leaf.sharding is not None:
            return leaf
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=jax.NamedSharding(mesh, jax.P()))

    with jax.default_device(mesh.devices[0]):  # Mosaic reads the architecture from here
        return jax.jit(function, **jit_options).lower(*jax.tree.map(abstract, arguments)).compile()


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
    if jax.__version_info__ < (0, 11):
        pytest.skip("Before jax 0.11 the Mosaic GPU interpreter has no layout casts or register loads.")
    from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call as interpreter

    # Newer interpreters raise at a race, from inside a callback. Recording it works the same in every version.
    record_only = {"on_race": "warn"} if hasattr(plgpu.InterpretGPUParams, "on_race") else {}
    races = []

    def attend(*arguments, **options):
        with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True, **record_only)):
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


def assert_right(case, blocks=6):
    with hopper_attend(blocks) as attend:
        output, _ = jax.jit(partial(attend, **case.options))(*case.inputs, case.pool, case.plan)
    # Queries, weights and means are each rounded to 16 bits.
    np.testing.assert_allclose(output, case.expected, atol=4 * operand_error(case.pool.dtype), rtol=0)


def jobs_of(schedule):
    *jobs, last = (Job(*fields) for fields in np.asarray(schedule.work.jobs).tolist())
    assert last.rows == 0
    return [job for job in jobs if job.rows]


@pytest.mark.slow
@pytest.mark.parametrize(("group", "dtype"), [(7, jnp.bfloat16), *((group, np.float16) for group in (1, 8, 16, 71))])
def test_any_group_size(group, dtype):
    assert_right(make_case([(edited(7, 90), 1), (plain(150), 70)], heads=group, kv_heads=1, dtype=dtype))


@pytest.mark.slow
def test_pieces_merge_with_sinks_and_a_window():
    batch = [(edited(8, 1500), 1), (plain(900), 30)]
    case = make_case(batch, heads=5, kv_heads=1, window=600, sinks=True)
    schedule = make_schedule(case.plan, 1, 5, 600, blocks=8)
    assert (schedule.sources[:31, 1] >= 0).all()
    assert_right(case, blocks=8)


@pytest.mark.slow
def test_a_decode_beside_a_long_prefill_is_cut_finely():
    case = make_case([(plain(700), 700), (edited(9, 2500), 2)], heads=1, kv_heads=1, sinks=True)
    schedule = make_schedule(case.plan, 1, 1, None, blocks=8)
    assert {700, 701} <= set(schedule.fine_tokens.tolist())
    assert_right(case, blocks=8)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [64, 128])
def test_both_rings_of_an_eight_bit_pool_wrap_around(dim):
    case = make_case([(plain(1300), 1), (edited(8, 300), 40)], kv_heads=1, dim=dim, dtype="float8_e4m3fn")
    assert_right(case, blocks=1)


@pytest.mark.slow
def test_a_piece_that_a_query_cannot_see_has_no_weight():
    case = make_case([(plain(40), 40)], heads=1, kv_heads=1)
    builder, slots = PlanBuilder(), case.plan.slots[:40]
    # With one key in each slice, the early queries come before all of the later pieces.
    builder.add(slots.tolist(), np.array([[slot, 1, position, 0] for position, slot in enumerate(slots)], np.int32))
    case.plan = builder.build(43, 2, 64)
    assert len(jobs_of(make_schedule(case.plan, 1, 1, None, blocks=6))) == 5
    assert_right(case)


@pytest.mark.slow
def test_a_plan_of_nothing_but_padding_gives_zeros():
    case = make_case([(plain(1), 1)])
    case.plan, case.expected = jax.tree.map(np.zeros_like, case.plan), np.zeros_like(case.expected)
    assert_right(case)


@pytest.mark.slow
def test_the_interpreter_notices_a_missing_fence():
    if default_backend(jax.devices()[0]) == "hopper":
        pytest.skip("The kernel is not interpreted on an H100.")
    # No other test has these shapes and blocks, so the broken kernel is traced afresh and is not reused.
    with mock.patch.object(plgpu, "commit_smem", lambda: None), pytest.raises(AssertionError, match="found a race"):
        assert_right(make_case([(plain(1), 1)]), blocks=1)


@pytest.mark.parametrize(
    ("heads", "dim", "dtype", "named"),
    [
        (4, 96, "float16", "96"),
        (4, 64, "float32", "float32"),
        (5, 64, "float16", "5 query heads"),
        (4, 64, "float16", "rotary width .* not 2"),
    ],
)
def test_what_the_kernel_cannot_take_is_named(heads, dim, dtype, named):
    query, key, pool = jnp.zeros((1, heads, dim)), jnp.zeros((1, 2, dim)), jnp.zeros((2, 2, PAGE, dim), dtype)
    with pytest.raises(ValueError, match=named):
        hopper.attend(query, key, key, pool, PlanBuilder().build(1, 1, 1), rope=Rope((1.0,)))


def plan_of(segments, tokens, tiles=200, slices=40_960):
    """A plan of (queries, pages) segments, each over whole pages."""
    builder = PlanBuilder()
    for queries, pages in segments:
        builder.add([0] * queries, np.array([[PAGE, PAGE, page * PAGE, 0] for page in range(pages)], np.int32))
    return builder.build(tokens, tiles, slices)


@pytest.mark.parametrize(
    ("kv_heads", "group", "window"),
    [(1, 7, 4096), *(pytest.param(*heads, None, marks=pytest.mark.slow) for heads in ((8, 4), (2, 16)))],
)
def test_jobs_cover_each_row_and_slice_once_within_their_bounds(kv_heads, group, window):
    random = np.random.default_rng(0)
    schedule_of = jax.jit(make_schedule, static_argnums=(1, 2, 3, 4))
    for _ in range(20):
        counts = random.choice([1, 1, 1, 3, 40, 100], random.integers(1, 12))
        plan = plan_of([(count, int(2 ** random.uniform(3, 11))) for count in counts], 1100)
        schedule = jax.device_get(schedule_of(plan, kv_heads, group, window, MULTIPROCESSORS))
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
def test_a_few_queries_over_long_contexts_fill_the_chip(requests, queries, kv_heads):
    plan = plan_of([(queries, 4096)] * requests, tokens=max(8, queries))
    jobs = jobs_of(jax.jit(make_schedule, static_argnums=(1, 2, 3, 4))(plan, kv_heads, 4, None, MULTIPROCESSORS))
    lengths, laps = [job.stop_slice - job.first_slice for job in jobs], -(-len(jobs) * kv_heads // MULTIPROCESSORS)
    assert laps * max(lengths) < 1.1 * kv_heads * sum(lengths) / MULTIPROCESSORS


@pytest.mark.slow
def test_the_tiny_benchmark_runs(tmp_path, monkeypatch):
    output = tmp_path / "figures.json"
    # flex_attention is left out, since on a GPU it takes long to compile.
    monkeypatch.setattr("sys.argv", ["", "--tiny", "--only", "check|copy|decode 1K|segment", "--output", str(output)])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "attention.py"), run_name="__main__")
    assert not stopped.value.code and json.loads(output.read_text())["rows"]["decode 1K"]["us"] > 0


def engine_sized(tokens, heads, kv_heads, dim, dtype="float16"):
    inputs = [jax.ShapeDtypeStruct((tokens, count, dim), np.float32) for count in (heads, kv_heads, kv_heads)]
    return *inputs, jax.ShapeDtypeStruct((2, kv_heads, 2**21, dim), dtype), PlanBuilder().build(tokens, 200, 131_072)


@pytest.mark.compile
@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "dim", "dtype", "rotary", "window"),
    [
        pytest.param(256, 9, 3, 64, "float16", 1.0, None, id="SmolLM2-135M"),
        pytest.param(1, 32, 8, 128, "float16", 1.0, None, id="Qwen3-8B-one-token"),
        pytest.param(2048, 32, 8, 128, "float16", 1.0, None, id="Qwen3-8B"),
        pytest.param(2048, 28, 4, 128, "bfloat16", 1.0, None, id="Qwen2-7B"),
        pytest.param(256, 64, 8, 64, "bfloat16", 0.5, 128, id="sinks-window-partial-rotary-64"),
        pytest.param(256, 24, 8, 128, "float16", 0.75, 4096, id="sinks-window-partial-rotary-128"),
        pytest.param(8, 32, 8, 128, "float8_e4m3fn", 1.0, None, id="eight-bits-128"),
        pytest.param(256, 64, 8, 64, "float8_e5m2", 1.0, 128, id="eight-bits-64"),
    ],
)
def test_it_compiles_within_the_chip(tokens, heads, kv_heads, dim, dtype, rotary, window, tmp_path, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    rope = Rope.from_parameters({"rope_theta": 1e6, "partial_rotary_factor": rotary}, dim)
    attend = partial(hopper.attend, rope=rope, window=window, sinks=np.ones(heads, np.float32) if window else None)
    memory = compile_for_h100(attend, *engine_sized(tokens, heads, kv_heads, dim, dtype), donate_argnums=3)
    memory = memory.memory_analysis()
    report, passes = (next(tmp_path.glob(pattern)).read_text() for pattern in ("*.ptxas", "*.mlir-passes.log"))
    shared = int(re.search(r"dynamic_shared_memory_size %c(\d+)_i32", passes)[1])
    print(f"{report}shared memory: {shared:,} bytes; temporaries: {memory.temp_size_in_bytes:,} bytes")

    # jax 0.10 generates code that needs a few more registers.
    assert int(re.search(r"(\d+) bytes stack frame", report)[1]) <= (64 if jax.__version_info__ < (0, 11) else 0)
    # With fewer to start with, the scorers would wait for ever for the registers that they ask for.
    assert "Used 128 registers" in report
    # ptxas only remarks on it when it serialises the products or ignores the exchange of registers.
    assert not re.search("warning(?! : Registers are spilled)|Performance Loss|setmaxnreg", report)
    assert shared <= SHARED_MEMORY
    pool_bytes = 2 * kv_heads * 2**21 * dim * jnp.dtype(dtype).itemsize
    assert memory.alias_size_in_bytes == pool_bytes
    assert memory.temp_size_in_bytes < pool_bytes / 16


@pytest.mark.compile
def test_layers_share_one_schedule():
    def layers(query, key, value, pool, plan):
        for _ in range(3):
            query, pool = hopper.attend(query, key, value, pool, plan, rope=Rope((1.0,) * 32))
        return query, pool

    program = compile_for_h100(layers, *engine_sized(8, 9, 3, 64), donate_argnums=3).as_text()
    assert program.count('custom_call_target="mosaic_gpu') == 3
    assert program.count(" sort(") == 1


@pytest.mark.compile
def test_a_decoding_layer_takes_four_launches():
    def launches(layers):
        def step(inputs, pools, plan):
            return [
                hopper.attend(*x, pool, plan, rope=Rope((1.0,) * 64)) for x, pool in zip(inputs, pools, strict=True)
            ]

        *inputs, pool, plan = engine_sized(8, 32, 8, 128)
        program = compile_for_h100(step, [inputs] * layers, [pool] * layers, plan, donate_argnums=1).as_text()
        return len(re.findall(r" (?:fusion|custom-call|copy)\(", program[program.index("ENTRY") :]))

    assert launches(3) - launches(2) <= 4


@pytest.mark.compile
def test_it_compiles_with_heads_sharded():
    mesh, by_head = h100_mesh(2, "heads"), jax.P(None, "heads")
    specs = (*[by_head] * 4, jax.P())

    def sharded(spec, tree):
        sharding = jax.NamedSharding(mesh, spec)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)

    attend = partial(hopper.attend, rope=Rope((1.0,) * 64))
    attend = jax.shard_map(attend, mesh=mesh, in_specs=specs, out_specs=by_head, check_vma=False)
    compiled = compile_for_h100(attend, *map(sharded, specs, engine_sized(64, 32, 8, 128)), donate_argnums=3)
    assert not re.search("all-(gather|reduce|to-all)", compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 2**27
