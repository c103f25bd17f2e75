"""The engine's step as an H100 would run it, interpreted."""

import pytest

import akvjax as akv
from akvjax.serving import runner
from tests import tiny
from tests.attention.test_hopper import hopper_attend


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
