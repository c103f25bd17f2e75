"""Tensor parallelism, on CPU devices."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest

import akvjax as akv
from akvjax.attention import reference
from akvjax.models import parallel
from akvjax.models.families import read_config
from benchmarks.chips import abstract_step, all_reduces, collectives
from tests import checkpoints, tiny
from tests.oracles import history_of, random_steps

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="It needs eight devices.")

DENSE = {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
DENSE |= {"num_attention_heads": 8, "num_key_value_heads": 4}
QUICK = [("gpt_oss", 4), ("minimax_m2", 2), ("dense", 8)]
SPLITS = [
    pytest.param(family, size, "cpu", marks=[pytest.mark.slow] * ((family, size) not in QUICK))
    for family in (*checkpoints.CONFIGS, "dense")
    for size in (2, 4, 8)
]


@pytest.mark.parametrize(
    ("family", "size", "backend"),
    [*SPLITS, *(pytest.param(family, 4, "reference", marks=pytest.mark.slow) for family in checkpoints.CONFIGS)],
)
def test_a_split_model_answers_as_a_whole_one_and_each_device_keeps_to_its_share(tmp_path, family, size, backend):
    if family == "dense":
        source, options = tiny.write_config(tmp_path, **DENSE), {"load_format": "dummy"}
    else:
        source, options = checkpoints.write(tmp_path, checkpoints.CONFIGS[family]), {}
    whole = akv.load(source, "float32", **options)
    options |= {"max_total_tokens": 512, "max_running_requests": 2, "chunked_prefill_size": 8}
    engine = akv.Engine(source, dtype="float32", tp_size=size, attention_backend=backend, **options)
    histories = [history_of(random_steps(np.random.default_rng(seed), 70, vocab=tiny.VOCAB)) for seed in (1, 2, 3)]
    greedy = akv.Sampling(max_tokens=4, temperature=0, ignore_eos=True)
    for history, completion in zip(histories, engine.generate(histories, greedy), strict=True):
        tiny.assert_continues(whole, history, completion)

    config, runner = engine.config, engine._runner
    for array in (*runner._weights, *runner._pools):
        assert [shard.device for shard in array.addressable_shards] == jax.devices()[:size]
    kv_heads = max(config.kv_heads // size, 1)
    assert runner._pools[0].addressable_shards[0].data.shape == (2, kv_heads, 512 + 16, 64)
    for forward in runner._forwards.all().values():
        assert [kind for _, kind in collectives(forward)] == ["all-reduce"] * all_reduces(config)
    for rows, choose in runner._choosers[None].all().items():
        ((logits, kind),) = collectives(choose)
        assert kind == "all-gather" and np.prod(json.loads(logits[3:].split("{")[0])) == rows * config.own_vocab * size


# The sizes are the published checkpoints', except that MiniMax's FP8 attention weights are widened, by 2.7 GB.
@pytest.mark.parametrize(
    ("name", "size"), [("qwen3-30b-a3b", 61.1e9), ("gpt-oss-120b", 65.3e9), ("minimax-m2.7", 232.9e9)]
)
def test_the_published_configs_trace_and_split_at_full_size(name, size):
    config = replace(read_config(json.loads(tiny.shared(f"data/configs/{name}.json"))), tp_size=4)
    (forward, weights, *inputs), _ = abstract_step(config, parallel.mesh_for(config), reference.attend, 512, "float16")
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in weights) == pytest.approx(size, rel=0.005)
    program = forward.lower(weights, *inputs).as_text()
    assert "all_reduce" in program and "all_gather" not in program


@pytest.mark.parametrize(
    ("changes", "size", "message"),
    [
        ({}, 3, "4 heads, 2 KV heads.*over 3 devices. Choose a --tp-size of 1, 2, 4"),
        ({"intermediate_size": 82}, 4, "Choose a --tp-size of 1, 2\\."),
        ({"num_attention_heads": 16}, 16, "JAX sees 8 cpu devices.*JAX_NUM_CPU_DEVICES=16"),
        ({}, 0, "tp_size is 0"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(tmp_path, changes, size, message):
    with pytest.raises(akv.InputError, match=message):
        akv.Engine(tiny.write_config(tmp_path, **changes), tp_size=size)


def test_a_loaded_model_is_not_split(model):
    with pytest.raises(akv.InputError, match="give its source"):
        akv.Engine(model, tp_size=2)
