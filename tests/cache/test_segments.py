"""`replay` through a kernel: here the CPU's."""

from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import akvjax as akv
from akvjax.attention import cpu
from akvjax.attention.plan import QUERIES, PlanBuilder
from akvjax.cache import segments
from tests import tiny
from tests.oracles import history_of, random_steps

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="It runs the CPU's kernel.")

HISTORY = history_of(random_steps(np.random.default_rng(0), 60, vocab=tiny.VOCAB))


def last_logits(model, backend, history=HISTORY):
    return akv.replay(model, history, logits="last", attention_backend=backend)[1][0]


def chosen(model, tokens=1024, tiles=16):
    plan = PlanBuilder().build(tokens, tiles, 1)
    plan.tiles[0, QUERIES] = tokens
    with mock.patch.object(segments, "_checked", lambda asked, *_: asked):
        return segments.attention_for(model, "auto", plan)


def test_a_kernel_gives_the_references_cache_and_logits(model):
    found, expected = (akv.replay(model, HISTORY, attention_backend=name) for name in ("cpu", "reference"))
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=5e-5), found, expected)


def test_a_kernel_is_taken_only_where_it_serves(model):
    assert (chosen(model), chosen(model, tokens=1023)) == ("auto", "reference")
    mesh = jax.sharding.Mesh(jax.devices()[:2], "replica")
    assert chosen(model.replace(layers=jax.device_put(model.layers, jax.NamedSharding(mesh, jax.P())))) == "reference"
    with jax.set_mesh(mesh):
        assert chosen(model) == "reference"


@pytest.mark.parametrize(
    ("platform", "devices", "dtype", "tiles", "suits"),
    [
        ("tpu", 1, "float32", 2**15, True),
        ("tpu", 4, "float32", 1, False),
        ("gpu", 1, "bfloat16", 2**14, True),
        ("gpu", 1, "bfloat16", 2**15, False),
        ("gpu", 1, "float32", 1, False),
    ],
)
def test_under_jit_it_takes_a_lone_accelerator(model, monkeypatch, platform, devices, dtype, tiles, suits):
    monkeypatch.setattr(jax, "device_count", lambda: devices)
    model, plan = model.replace(config=replace(model.config, dtype=dtype)), PlanBuilder().build(1, tiles, 1)
    assert jax.jit(lambda: segments._suits_a_kernel(model, plan, platform))() == suits


def test_a_window_too_wide_for_32_bits_is_no_window(model, tmp_path):
    tiny.write_config(tmp_path, use_sliding_window=True, sliding_window=2**31 - 1, max_window_layers=0)
    wide = akv.load(tmp_path, load_format="dummy")
    np.testing.assert_allclose(last_logits(wide, "reference"), last_logits(model, "reference"), atol=1e-5)


def test_a_long_replay_can_be_exported(model):
    long = akv.History().append([3] * 1000).drop(range(900)).repos().append([4] * 100)
    exported = jax.export.export(jax.jit(lambda: last_logits(model, "auto", long)))()
    np.testing.assert_allclose(exported.call(), last_logits(model, "auto", long), atol=5e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "transform",
    [
        jax.grad,
        lambda function: lambda scale: jax.jvp(function, (scale,), (1.0,)),
        lambda function: lambda scale: jax.vmap(function)(jnp.array([scale, 2])),
        lambda function: jax.grad(lambda scale: jax.vmap(function)(jnp.array([scale, 2])).sum()),
    ],
    ids=["grad", "jvp", "vmap", "grad of vmap"],
)
def test_transformations_take_the_reference(model, transform):
    def logit_through(backend):
        def logit(scale):
            embedding = jax.tree.map(lambda weight: weight * scale, model.embedding)
            return last_logits(model.replace(embedding=embedding), backend)[5]

        return transform(logit)(0.5)

    np.testing.assert_allclose(logit_through("cpu"), logit_through("reference"), rtol=1e-5)


def test_a_faulty_kernel_is_refused_even_while_tracing(tmp_path):
    model = akv.load(tiny.write_config(tmp_path, rope_theta=777.0), load_format="dummy")
    fault = mock.patch.object(cpu, "attend", lambda query, key, value, pool, plan, **_: (query, pool))
    with fault, pytest.raises(akv.InputError, match="cpu back end cannot be used: its attention is off by"):
        jax.jit(lambda model: last_logits(model, "cpu"))(model)
    with pytest.raises(akv.InputError, match="tpu back end cannot be used: it is not for this cpu"):
        last_logits(model, "tpu")
    with jax.debug_nans(True):  # the check's pool is full of NaN
        assert np.isfinite(last_logits(model, "cpu")).all()
    with pytest.raises(akv.InputError, match="no attention back end 'flash'"):
        last_logits(model, "flash")
