"""What fits on cards of 80 GB, worked out from configs alone."""

import os
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from jaxlib import xla_client

import akvjax as akv
from akvjax.attention.plan import PAGE
from akvjax.models import capacity, checkpoint
from akvjax.models.capacity import Memory
from akvjax.serving import engine, sizing
from benchmarks import presets
from tests import tiny

HALF, STEP = np.dtype("float16"), (512, 32)


def card(fraction):
    size = int(presets.CARD_BYTES * fraction)
    return Memory(size, size, shared=False)


def slots(name, tp_size, memory, dtype=HALF, tokens=None, fraction=None):
    config = replace(checkpoint.load_config(presets.folder(name)), tp_size=tp_size)
    return PAGE * sizing.count_pages(config, dtype, memory, STEP, tokens, fraction)


def test_the_pool_takes_most_of_what_the_weights_leave():
    memory, weights, slot = card(capacity.MOST_OF_A_CARD), 65.3e9, 36 * 2 * 8 * 64 * 2
    assert 0.8 < slots("gpt-oss-120b", 1, memory) * slot / (memory.free - weights) < 0.9
    assert slots("gpt-oss-120b", 1, memory, fraction=0.9) == pytest.approx((0.9 * memory.total - weights) / slot, 0.01)
    eight_bit = sizing.pool_dtype(None, "fp8_e4m3")
    assert slots("gpt-oss-120b", 1, memory, eight_bit) == pytest.approx(2 * slots("gpt-oss-120b", 1, memory), abs=32)
    assert slots("gpt-oss-120b", 1, memory._replace(free=memory.free - 5 * 10**9)) < 0.7 * slots(
        "gpt-oss-120b", 1, memory
    )


@pytest.mark.parametrize(
    ("name", "tp_size", "message"),
    [
        ("minimax-m2.7", 1, r"needs 233\.\d GB, but 63\.8 GB is free.*--tp-size 4, which needs 59\.\d GB on each\.$"),
        ("minimax-m2.7", 2, r"needs 117\.\d GB on each of 2 devices.*--tp-size 4"),
        ("gpt-oss-120b", 1, r"needs 66\.\d GB.*--tp-size 2.*or set XLA_PYTHON_CLIENT_MEM_FRACTION=0\.92"),
    ],
)
def test_a_model_too_large_is_refused_with_the_split_that_would_do(name, tp_size, message, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(akv.InputError, match=message):
        slots(name, tp_size, card(0.75))


@pytest.mark.parametrize("start", [akv.load, akv.Engine])
def test_the_refusal_comes_before_any_weight_is_fetched(start, tmp_path, monkeypatch):
    for module in checkpoint, engine:
        monkeypatch.setattr(module, "open_tensors", None)
    with pytest.raises(akv.InputError, match=r"needs \d+\.\d GB.*more memory"):
        start(tiny.write_config(tmp_path, vocab_size=2**31))


def test_a_narrower_dtype_is_suggested_only_if_it_would_fit():
    config, memory = checkpoint.load_config(presets.folder("qwen3-8b"), "float32"), Memory(64 * 10**9, 0, shared=True)
    for free, remedy in (20e9, "choose the dtype bfloat16"), (10e9, "use a machine with more memory"):
        with pytest.raises(akv.InputError, match=f"needs 32.8 GB.*To run it, {remedy}"):
            capacity.require_room(config, memory.without(free))


def test_a_loaded_model_with_no_room_for_its_copy_is_refused(model, monkeypatch):
    monkeypatch.setattr(capacity, "memory", lambda devices: Memory(10**9, 1000, shared=True))
    with pytest.raises(akv.InputError, match="give the engine its source"):
        akv.Engine(model)


@pytest.mark.parametrize("chosen", [{}, *({name: "0.5"} for name in capacity.JAX_FRACTION)])
def test_a_server_takes_most_of_a_card_unless_a_share_is_chosen(chosen, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(chosen))
    capacity.take_most_of_each_card()
    assert xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"] == (0.5 if chosen else 0.92)


@pytest.mark.parametrize(("name", "tolerance"), [("fp8_e4m3", 0.1), (jnp.float8_e5m2, 0.2)])
def test_an_eight_bit_pool_is_close_and_serves_warm_as_cold(model, name, tolerance):
    options = {"max_total_tokens": 256, "max_running_requests": 1, "chunked_prefill_size": 8}
    served, greedy = akv.Engine(model, kv_cache_dtype=name, **options), akv.Sampling(max_tokens=3, temperature=0)
    assert served._runner._pools[0].dtype.itemsize == 1
    for history in tiny.rolling(0, turns=4):
        warm = served.generate(history, greedy)
    tiny.assert_continues(model, history, warm, tolerance)
    served.flush()
    np.testing.assert_allclose(served.generate(history, greedy).logprobs, warm.logprobs, atol=tolerance / 10)
