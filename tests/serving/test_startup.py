import jax
import pytest

import akvjax as akv
from akvjax.attention import cpu, reference
from tests import tiny

SMALL = {"max_total_tokens": 256, "max_running_requests": 1, "chunked_prefill_size": 8}
HISTORY = akv.History().append(range(30)).drop(range(3, 20)).repos().append([4, 5])
GREEDY = akv.Sampling(max_tokens=4, temperature=0, ignore_eos=True)


def ignores_shifts(query, key, value, pool, plan, **options):
    plan = type(plan)(plan.slots, plan.positions, plan.tiles, plan.slices.at[:, 3].set(0))
    return reference.attend(query, key, value, pool, plan, **options)


def does_not_compile(*arguments, **options):
    raise RuntimeError("out of registers")


@pytest.mark.parametrize(("kernel", "reason"), [(ignores_shifts, "off by"), (does_not_compile, "out of registers")])
def test_a_faulty_kernel_gives_way_to_the_reference_unless_named(model, monkeypatch, caplog, kernel, reason):
    monkeypatch.setattr(cpu, "attend", kernel)
    engine = akv.Engine(model, **SMALL)
    assert engine.backend == "reference"
    assert reason in caplog.text
    tiny.assert_continues(model, HISTORY, engine.generate(HISTORY, GREEDY))
    with pytest.raises(akv.InputError, match=reason):
        akv.Engine(model, attention_backend="cpu", **SMALL)


def test_the_cpu_kernels_are_the_default_and_leave_the_model_as_it_was(model, engine):
    assert engine.backend == "cpu"
    assert model.head.weight.shape == (tiny.VOCAB, 48)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_weights_lose_only_the_rounding_of_the_pool(tmp_path, dtype):
    tiny.write_config(tmp_path, dtype=dtype, use_sliding_window=True, sliding_window=8, max_window_layers=1)
    engine = akv.Engine(tmp_path, load_format="dummy", **SMALL)
    exact, stored = (akv.load(tmp_path, kind, load_format="dummy") for kind in ("float32", dtype))
    rounded = jax.tree.unflatten(jax.tree.structure(exact), [leaf.astype("f4") for leaf in jax.tree.leaves(stored)])
    tiny.assert_continues(rounded, HISTORY, engine.generate(HISTORY, GREEDY), tolerance=3e-3)


def test_the_step_holds_no_weights_and_copies_no_pool(engine):
    pool_bytes = engine._runner._pools[0].nbytes
    for forward in engine._runner._forwards.all().values():
        memory = forward.memory_analysis()
        assert memory.temp_size_in_bytes < pool_bytes
        assert memory.alias_size_in_bytes == 2 * pool_bytes
        assert len(forward.as_text()) < 300_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_total_tokens": 1e3}, "Give an integer"),
        ({"max_total_tokens": 3}, "max_total_tokens is 3"),
        ({"max_total_tokens": 2**30}, "GB is free. Lower max_total_tokens"),
        ({"mem_fraction_static": 1e-9}, "no room for a pool"),
        ({"mem_fraction_static": 80}, "mem_fraction_static is 80"),
        ({"attention_backend": "flash"}, "no attention back end 'flash'"),
        ({"attention_backend": "hopper"}, "hopper back end cannot be used"),
        ({"kv_cache_dtype": "int4"}, "no KV cache dtype 'int4'. Choose auto, fp8_e4m3"),
        ({"dtype": "int8"}, "'int8' is not supported"),
    ],
)
def test_bad_options_are_named(folder, options, message):
    with pytest.raises(akv.InputError, match=message):
        akv.Engine(folder, load_format="dummy", **options)


def test_a_model_that_overflows_the_pool_fails_its_request(folder):
    model = akv.load(folder, "bfloat16", load_format="dummy")
    loud = model.layers[0].replace(qkv=jax.tree.map(lambda weight: weight * 1e6, model.layers[0].qkv))
    engine = akv.Engine(model.replace(layers=(loud, *model.layers[1:])), **SMALL)
    with pytest.raises(FloatingPointError, match="float32"):
        engine.generate(HISTORY, GREEDY)
    assert engine.pinned_tokens == 0
