"""The engine's step for published models, compiled for H100s and for A800s with no device."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from akvjax.attention import hopper, reference
from akvjax.models import packed_gpu, parallel
from akvjax.models.checkpoint import load_config
from akvjax.models.experts import Stack
from akvjax.serving import sizing
from benchmarks import presets
from tests.attention import test_hopper
from tests.serving.test_parallel import POOL_PAGES, abstract_step, all_reduces, collectives

pytestmark = pytest.mark.compile

A800 = os.environ.get("COMPILE_FOR") == "A800"
LAYERS = os.environ.get("COMPILE_LAYERS", "2")  # or "all"
if A800:
    test_hopper.H100 = test_hopper.H100.replace("major: 9 feature_extension: ACCELERATED_FEATURES", "major: 8")


def packed(model):
    def is_stack(part):
        return isinstance(part, Stack)

    return jax.tree.map(lambda part: packed_gpu.pack(part, None) if is_stack(part) else part, model, is_leaf=is_stack)


@pytest.mark.parametrize(
    ("name", "devices", "tokens", "pool"),
    [
        ("qwen3-8b", 1, 1, "float16"),
        ("gpt-oss-120b", 1, 8192, "float16"),
        ("gpt-oss-120b", 4, 1, "fp8_e5m2"),
        ("qwen3-30b-a3b", 8, 32, "float16"),
        ("qwen3-30b-a3b", 4, 512, "float16"),
        ("minimax-m2.7", 4, 512, "fp8_e4m3"),
    ],
)
def test_the_step_compiles_with_nothing_copied_gathered_or_spilt(name, devices, tokens, pool, tmp_path, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    folder = presets.folder(name, **({} if LAYERS == "all" else {"num_hidden_layers": int(LAYERS)}))
    config, mesh = replace(load_config(folder), tp_size=devices), test_hopper.h100_mesh(devices, parallel.AXIS)
    attend, pool = reference.attend if A800 else partial(hopper.attend, blocks=132), sizing.pool_dtype(config, pool)
    with jax.default_device(mesh.devices[0]):
        *lowered, _ = abstract_step(config, mesh, attend, tokens, pool, packed)
        forward, choose = (function.compile() for function in lowered)

    memory, scratch = forward.memory_analysis(), choose.memory_analysis().temp_size_in_bytes
    print(f"scratch: {memory.temp_size_in_bytes:,} + {scratch:,} of {sizing.step_bytes(config, tokens, 32):,} bytes")
    assert memory.alias_size_in_bytes == sizing.slot_bytes(config, pool) * 16 * (POOL_PAGES + 1)
    assert memory.temp_size_in_bytes < 2**24 + tokens * 2**19
    assert memory.temp_size_in_bytes + scratch < sizing.step_bytes(config, tokens, 32)
    assert [kind for _, kind in collectives(forward)] == ["all-reduce"] * all_reduces(config) * (devices > 1)
    assert " conditional(" not in choose.as_text()
    reports = [path.read_text() for path in tmp_path.glob("grouped_product*.ptxas")]
    assert len(reports) >= 2 * bool(config.mixture)
    for report in reports:
        assert ("sm_80" if A800 else "sm_90a") in report
        assert not np.any(np.int32(re.findall(r"(\d+) bytes spill", report)))


@pytest.mark.skipif(A800, reason="This is that run.")
def test_so_it_does_for_the_a800():
    test_hopper.h100_mesh()  # skips without the CUDA plugin
    # In a process of its own, since the first architecture that Mosaic compiles for sticks.
    command = [sys.executable, "-m", "pytest", "-q", "-m", "compile", __file__]
    run = subprocess.run(command, env=os.environ | {"COMPILE_FOR": "A800"}, capture_output=True, text=True)
    assert "6 passed" in run.stdout, run.stdout
