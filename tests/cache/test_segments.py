"""`replay` through a kernel: here the CPU's."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import akvjax as akv
from akvjax.attention import cpu
from tests import tiny
from tests.oracles import history_of, random_steps

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="It runs the CPU's kernel.")

HISTORY = history_of(random_steps(np.random.default_rng(0), 60, vocab=tiny.VOCAB))


def last_logits(model, backend, history=HISTORY):
    return akv.replay(model, history, logits="last", attention_backend=backend)[1][0]


def calls_a_kernel(function, model):
    return "custom_call @akvjax" in jax.jit(function).lower(model).as_text()


def test_a_kernel_gives_the_references_cache_and_logits(model):
    found, expected = (akv.replay(model, HISTORY, attention_backend=name) for name in ("cpu", "reference"))
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=5e-5), found, expected)


def test_on_a_cpu_only_long_histories_take_the_kernel_even_under_jit(model):
    long = akv.History().append([3] * 1000).drop(range(900)).repos().append([4] * 100)
    assert calls_a_kernel(lambda model: last_logits(model, "auto", long), model)
    assert not calls_a_kernel(lambda model: last_logits(model, "auto"), model)
    assert not calls_a_kernel(lambda model: last_logits(model, "reference", long), model)
    mesh = jax.sharding.Mesh(jax.devices()[:2], "replica")
    everywhere = jax.device_put(model, jax.NamedSharding(mesh, jax.P()))
    assert not calls_a_kernel(lambda model: last_logits(model, "auto", long), everywhere)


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
    with pytest.raises(akv.InputError, match="no attention back end 'flash'"):
        last_logits(model, "flash")
