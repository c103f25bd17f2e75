"""What is checked of compiled code beyond `benchmarks/compile_kernels.py`, and that its limits bite."""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from akvjax.attention import hopper
from akvjax.attention.plan import PlanBuilder
from akvjax.rope import Rope
from benchmarks import chips, compile_kernels, resources


def needs_the_plugin():
    if not chips.has_cuda_plugin():
        pytest.skip("Compiling for a GPU needs jax's CUDA plugin.")


def compile_for_h100(function, *arguments, **options):
    needs_the_plugin()
    with chips.H100.mesh() as mesh:
        return jax.jit(function, **options).lower(*chips.abstract(arguments, mesh)).compile()


def engine_sized(tokens, heads, kv_heads, dim):
    inputs = [jax.ShapeDtypeStruct((tokens, count, dim), np.float32) for count in (heads, kv_heads, kv_heads)]
    return *inputs, jax.ShapeDtypeStruct((2, kv_heads, 2**21, dim), "f2"), PlanBuilder().build(tokens, 200, 131_072)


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


@pytest.mark.parametrize("chip", [chips.TPUS[0], pytest.param(chips.H100, marks=pytest.mark.compile)])
def test_kernels_build_in_sixty_four_bit_mode(chip):
    if chip is chips.H100:
        needs_the_plugin()
    with jax.enable_x64(True):
        (usage,) = compile_kernels.attention(chip, 8, 6, 2, 64, "auto", 1.0, 100)
    assert not usage.faults


def test_only_spills_in_the_innermost_loop_of_products_count():
    def listing(outer, inner):
        lines = "STL", ".L_x_1:", outer, ".L_x_2:", inner, ".L_x_3:", "LD", "@P0 BRA `(.L_x_3)", "HMMA.16816.F32"
        return "\n".join([*lines, "@P1 BRA `(.L_x_4)", "BRA `(.L_x_2)", ".L_x_4:", "@P2 BRA `(.L_x_1)", "LDL"])

    assert resources.spills_in_inner_loops(listing("LDL R1", "MOV")) == 0
    assert resources.spills_in_inner_loops(listing("LDL R1", "@P0 LDL.64 R2")) == 1


@pytest.mark.parametrize(
    ("target", "change", "message"),
    [
        pytest.param("tpu", "tpu._MOST_ROWS = tpu._MOST_ROWS_OF_ALL_HEADS = 4096", "buffers$", marks=pytest.mark.slow),
        pytest.param("sm_80", "ampere.kernel._BLOCK_BYTES += 2**14", "shared memory$", marks=pytest.mark.compile),
        pytest.param(
            "sm_80",
            "ampere.stages._STAGE_BYTES *= 2; ampere.kernel._BLOCK_BYTES *= 2",
            "inner loop$",
            marks=pytest.mark.compile,
        ),
        pytest.param("sm_80", "del ampere.kernel.as_left", "NameError", marks=pytest.mark.compile),
    ],
)
def test_the_command_fails_on_a_fault_or_a_limit_passed(target, change, message):
    if target != "tpu":
        needs_the_plugin()
    program = f"from akvjax.attention import ampere, tpu; {change}; import {compile_kernels.__name__} as it; it.main()"
    command = [sys.executable, "-c", program, "--target", target, "--only", "28/4 heads"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 1 and re.search(f"^FAILED .*{message}", run.stdout, re.MULTILINE), run.stdout + run.stderr
