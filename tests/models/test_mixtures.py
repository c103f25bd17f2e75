"""Models with experts keep the library's promises: `jit`, `vmap` and `grad`."""

from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import akvjax as akv
from tests import checkpoints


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
