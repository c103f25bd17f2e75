"""The engine's step as an H100 would run it: interpreted, and compiled for one."""

from functools import partial

import jax
import numpy as np
import pytest

import akvjax as akv
from akvjax.attention import hopper
from akvjax.attention.plan import PlanBuilder
from akvjax.serving import runner, sampler
from tests import tiny
from tests.attention.test_hopper import compile_for_h100, h100_mesh, hopper_attend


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


@pytest.mark.compile
@pytest.mark.parametrize("tokens", [1, 512])
def test_the_whole_step_compiles_for_hopper_with_the_pool_in_place(tmp_path, tokens):
    shape = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
    tiny.write_config(tmp_path, model_type="qwen3", head_dim=128, vocab_size=151_936, **shape)
    model = jax.eval_shape(partial(akv.load, tmp_path, "bfloat16", load_format="dummy"))
    attend = runner.sharded(partial(hopper.attend, blocks=132), h100_mesh())

    def step(pools, model, options, steer, *inputs):
        hidden, pools = runner.forward(attend, model, pools, *inputs)
        return pools, sampler.sample(model.logits(hidden), options, steer)

    pool = jax.ShapeDtypeStruct((2, 8, 2**18, 128), np.float16)
    plan = PlanBuilder().build(tokens, min(tokens, 64), 65_536)
    choosing = sampler.Options.of([], 32), sampler.Steer.none(32, 151_936)
    inputs = *choosing, np.zeros((2, tokens), np.int32), plan, np.zeros(32, np.int32)
    memory = compile_for_h100(step, [pool] * 2, model, *inputs, donate_argnames="pools").memory_analysis()
    assert memory.alias_size_in_bytes == 2 * 2 * pool.size
    assert memory.temp_size_in_bytes < pool.size
