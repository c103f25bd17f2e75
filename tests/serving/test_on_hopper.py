"""The engine's step as an H100 would run it: interpreted, and compiled for one or several."""

import re
from dataclasses import replace
from functools import partial

import jax
import pytest

import akvjax as akv
from akvjax.attention import hopper
from akvjax.models import packed_gpu, parallel
from akvjax.models.checkpoint import load_config
from akvjax.models.experts import Stack
from akvjax.serving import runner, sizing
from benchmarks import presets
from tests import tiny
from tests.attention.test_hopper import h100_mesh, hopper_attend
from tests.serving.test_parallel import abstract_step, all_reduces, collectives


@pytest.mark.slow
def test_the_engine_equals_replay_with_the_hopper_kernel(tmp_path, monkeypatch):
    tiny.write_config(tmp_path, num_hidden_layers=1)
    model = akv.load(tmp_path, "float16", load_format="dummy")
    history = akv.History().append(range(30)).drop(range(3, 20)).repos().append([4, 5])
    with hopper_attend() as attend:
        monkeypatch.setattr(runner, "backend", lambda name: attend)
        options = {"max_total_tokens": 128, "max_running_requests": 1, "chunked_prefill_size": 32}
        engine = akv.Engine(model, attention_backend="reference", **options)
        completion = engine.generate(history, akv.Sampling(max_tokens=2, temperature=0, ignore_eos=True))
    tiny.assert_continues(model, history, completion, tolerance=1e-2)


def packed(model):
    def is_stack(part):
        return isinstance(part, Stack)

    return jax.tree.map(lambda part: packed_gpu.pack(part, None) if is_stack(part) else part, model, is_leaf=is_stack)


@pytest.mark.compile
@pytest.mark.parametrize(
    ("name", "devices", "tokens"),
    [
        ("qwen3-8b", 1, 1),
        ("qwen3-8b", 1, 512),
        ("gpt-oss-120b", 1, 8192),
        ("gpt-oss-120b", 4, 1),
        ("qwen3-30b-a3b", 8, 32),
        ("minimax-m2.7", 4, 512),
    ],
)
def test_two_layers_compile_for_hopper_with_nothing_copied_or_gathered(name, devices, tokens):
    config = replace(load_config(presets.folder(name, num_hidden_layers=2)), tp_size=devices)
    mesh = h100_mesh(devices, parallel.AXIS)
    with jax.default_device(mesh.devices[0]):
        *lowered, _ = abstract_step(config, mesh, partial(hopper.attend, blocks=132), tokens, packed)
        forward, choose = (function.compile() for function in lowered)
    scratch = [function.memory_analysis().temp_size_in_bytes for function in (forward, choose)]
    print(f"scratch {scratch}, bound {sizing.step_bytes(config, tokens, 32)}")
    assert forward.memory_analysis().alias_size_in_bytes == sizing.slot_bytes(config, jax.numpy.dtype("f2")) * (
        2**17 + 16
    )
    assert sum(scratch) < sizing.step_bytes(config, tokens, 32)
    assert scratch[0] < 2**24 + tokens * 2**20
    assert [kind for _, kind in collectives(forward)] == ["all-reduce"] * all_reduces(config) * (devices > 1)
    assert len(re.findall("grouped_product", forward.as_text())) >= (4 if config.mixture else 0)
