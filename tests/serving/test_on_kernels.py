"""The engine and `replay` as an accelerator would run them, with its kernel interpreted."""

import threading
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest

import akvjax as akv
from akvjax.attention import backends
from akvjax.cache import segments
from akvjax.serving import runner, sizing
from tests import tiny
from tests.attention.kernels import KERNELS, is_interpreted, running, sixteen_bits

pytestmark = pytest.mark.slow

HISTORY = akv.History().append(range(30)).drop(range(3, 20)).repos().append([4, 5])


def in_turns(attend):
    """The GPU's interpreter takes one device at a time, so each device calls back to the host with its own share."""
    turn = threading.Lock()

    def on_host(options, *arrays):
        with turn:
            return jax.device_get(jax.jit(partial(attend, **options))(*arrays))

    return lambda *arrays, plan, **options: jax.pure_callback(
        partial(on_host, options),
        (jax.ShapeDtypeStruct.like(arrays[0]), jax.ShapeDtypeStruct.like(arrays[3])),
        *arrays,
        plan,
    )


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("name", KERNELS)
def test_the_engine_equals_the_reference(tmp_path, monkeypatch, name, devices):
    if devices > jax.device_count():
        pytest.skip("It needs two devices.")
    tiny.write_config(tmp_path, num_hidden_layers=1)
    options = {"max_total_tokens": 128, "max_running_requests": 1, "chunked_prefill_size": 32, "tp_size": devices}
    options |= {"load_format": "dummy", "dtype": "float32", "kv_cache_dtype": sixteen_bits(name)}
    with running(name) as attend:
        monkeypatch.setattr(runner, "backend", lambda _: in_turns(attend) if is_interpreted(name) else attend)
        engine = akv.Engine(tmp_path, attention_backend="reference", **options)
        completion = engine.generate(HISTORY, akv.Sampling(max_tokens=2, temperature=0, ignore_eos=True))
    tiny.assert_continues(akv.load(tmp_path, "float32", load_format="dummy"), HISTORY, completion, tolerance=2e-2)


@pytest.mark.parametrize("name", KERNELS)
def test_replay_picks_the_devices_kernel_and_equals_the_reference(tmp_path, monkeypatch, name):
    model = akv.load(tiny.write_config(tmp_path, num_hidden_layers=1), "float16", load_format="dummy")
    expected = akv.replay(model, HISTORY, attention_backend="reference")
    with running(name) as attend:
        kernel, others = mock.Mock(wraps=attend), backends.backend
        monkeypatch.setattr(backends, "default_backend", lambda device: name)
        monkeypatch.setattr(segments, "_LEAST_CPU_TOKENS", 0)
        monkeypatch.setattr(segments, "_checked", segments._checked.__wrapped__)
        monkeypatch.setattr(segments, "check_backend", lambda *_: None)
        monkeypatch.setattr(backends, "backend", lambda wanted: kernel if wanted == name else others(wanted))
        found = akv.replay(model, HISTORY)
    assert kernel.called
    np.testing.assert_allclose(found[1], expected[1], atol=2e-2)
    np.testing.assert_array_equal(found[0].keys, expected[0].keys)  # the cache's keys are not the rounded ones


def test_a_tpus_pool_is_bfloat16_in_rows_of_128(tmp_path, monkeypatch):
    config = akv.load(tiny.write_config(tmp_path), "float16", load_format="dummy").config
    narrow = sizing.slot_bytes(config, np.dtype("float16"))
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    dtype = sizing.pool_dtype(config, "auto")
    assert (dtype.name, sizing.slot_bytes(config, dtype)) == ("bfloat16", narrow * 128 // config.head_dim)
