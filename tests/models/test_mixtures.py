"""Models with experts keep the library's promises, and the engine's on whatever device there is."""

from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import akvjax as akv
from tests import checkpoints, tiny


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = checkpoints.write(tmp_path_factory.mktemp("gpt-oss"), checkpoints.CONFIGS["gpt_oss"])
    return akv.load(folder, "float32")


@pytest.fixture(scope="module")
def cache(model):
    return akv.append(model, akv.KVCache.empty(model.config, 32), range(12))[0]


def test_vmap_routes_each_fork_its_own_way(model, cache):
    ids = jnp.array([[7, 8, 9], [10, 11, 12]])
    forks = jax.jit(jax.vmap(akv.append, (None, None, 0)))(model, cache, ids)[1]
    chex.assert_trees_all_close(list(forks), [akv.append(model, cache, row)[1] for row in ids], atol=1e-4)


def test_gradients_pass_through_packed_experts_and_sinks(model, cache):
    @jax.jit
    def loss(values):
        return akv.append(model, replace(cache, values=values), [7, 8, 9])[1][-1, 5]

    gradient, direction = jax.grad(loss)(cache.values), np.random.default_rng(0).standard_normal(cache.values.shape)
    slope = (loss(cache.values + 1e-3 * direction) - loss(cache.values - 1e-3 * direction)) / 2e-3
    np.testing.assert_allclose((gradient * direction).sum(), slope, rtol=2e-2)


@pytest.mark.parametrize(
    "family", ["gpt_oss", *(pytest.param(n, marks=pytest.mark.slow) for n in ("qwen3_moe", "minimax_m2"))]
)
def test_the_default_kernels_and_dtypes_stay_close_to_float32(tmp_path, family, caplog):
    checkpoints.write(tmp_path, checkpoints.CONFIGS[family])
    engine = akv.Engine(tmp_path, max_total_tokens=1024, max_running_requests=2, chunked_prefill_size=32)
    assert "cannot be used" not in caplog.text
    exact, errors = akv.load(tmp_path, "float32"), []
    histories = [list(tiny.rolling(seed, turns=5))[-1] for seed in range(3)]
    for history, reply in zip(
        histories, engine.generate(histories, akv.Sampling(max_tokens=30, ignore_eos=True, seed=0)), strict=True
    ):
        logits = akv.replay(exact, history.append(reply.token_ids))[1][len(history) - 1 : -1]
        errors += list(
            abs(jax.nn.log_softmax(logits)[np.arange(30), np.array(reply.token_ids)] - np.array(reply.logprobs))
        )
    print(f"{family}: median error {np.median(errors):.1e}, largest {max(errors):.1e}")
    # In 16 bits a near tie between two experts can fall the other way, so the largest error says little.
    assert np.median(errors) < 3e-2
