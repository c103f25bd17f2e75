from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import akvjax as akv
from tests import tiny
from tests.oracles import ListCache, history_of, random_steps

IDS = list(range(10, 22))


@pytest.fixture(scope="module")
def cache(model):
    return akv.append(model, akv.KVCache.empty(model.config, 32), IDS)[0]


def next_logits(model, cache):
    return akv.append(model, cache, [7])[1]


@pytest.mark.parametrize("seed", range(6))
def test_step_by_step_equals_replay(model, seed):
    steps = random_steps(np.random.default_rng(seed), 100, longest=20)
    (stepped, expected), (replayed, logits) = (
        tiny.stepwise(model, steps),
        akv.replay(model, history_of(steps), capacity=256),
    )
    np.testing.assert_allclose(logits, expected, atol=5e-5)
    np.testing.assert_allclose(next_logits(model, replayed), next_logits(model, stepped), atol=5e-5)
    for cache in (stepped, replayed):
        live = np.asarray(cache.live)
        assert (
            dict(zip(cache.indices[live].tolist(), cache.positions[live].tolist(), strict=True))
            == ListCache(steps).active
        )


def test_appending_together_equals_one_at_a_time(model):
    empty, expected = akv.KVCache.empty(model.config, 32), tiny.stepwise(model, [("append", IDS)])[1]
    np.testing.assert_allclose(akv.append(model, empty, IDS)[1], expected, atol=5e-5)
    np.testing.assert_allclose(akv.append(model, empty, IDS, logits="last")[1], expected[-1:], atol=5e-5)


def test_append_then_drop_differs_from_drop_then_append(model, cache):
    saw = akv.drop(akv.append(model, cache, [3])[0], range(1, 9))
    did_not = akv.append(model, akv.drop(cache, range(1, 9)), [3])[0]
    chex.assert_trees_all_equal((saw.live, saw.positions), (did_not.live, did_not.positions))
    assert np.abs(next_logits(model, saw) - next_logits(model, did_not)).max() > 1e-2


def test_compact_frees_slots_and_changes_no_result(model, cache):
    dropped = akv.drop(cache, [1, 2, 7])
    compacted = akv.compact(dropped)
    assert (compacted.used_slots, dropped.used_slots) == (9, 12)
    later = [next_logits(model, akv.repos(akv.drop(each, [2, 8]))) for each in (dropped, compacted)]
    np.testing.assert_allclose(*later, atol=1e-5)


def test_a_mask_over_slots_equals_indices(cache):
    chex.assert_trees_all_equal(akv.drop(cache, np.arange(32) % 20 == 3), akv.drop(cache, [3]))


def test_what_a_dropped_slot_holds_never_matters(model, cache):
    dropped = akv.drop(cache, [4])
    spoilt = replace(
        dropped, keys=dropped.keys.at[:, :, 4].set(jnp.nan), values=dropped.values.at[:, :, 4].set(jnp.nan)
    )
    np.testing.assert_array_equal(next_logits(model, spoilt), next_logits(model, dropped))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_after_a_long_shift_first_layer_keys_equal_a_fresh_encoding(tmp_path, dtype):
    scaling = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 2048}
    model = akv.load(tiny.write_config(tmp_path, num_hidden_layers=1, rope_scaling=scaling), dtype, load_format="dummy")
    empty = akv.KVCache.empty(model.config, 32)
    far, fresh = (akv.append(model, replace(empty, next_position=jnp.int32(at)), IDS)[0] for at in (100_000, 0))
    np.testing.assert_allclose(akv.repos(far).keys, fresh.keys, atol=5e-6)


def test_a_hundred_repos_equal_one(model):
    cache = many = akv.append(model, akv.KVCache.empty(model.config, 256), range(128))[0]
    for index in range(100):
        many = akv.repos(akv.drop(many, [index]))
    one = akv.repos(akv.drop(cache, range(100)))
    np.testing.assert_allclose(many.keys[:, :, 100:], one.keys[:, :, 100:], atol=3e-5)


def edit_and_append(model, cache, dropped, ids):
    return akv.append(model, akv.compact(akv.repos(akv.drop(cache, dropped))), ids)


def test_jit_traces_once_equals_eager_and_leaves_its_input_usable(model, cache):
    before, jitted = jax.tree.map(np.array, cache), jax.jit(chex.assert_max_traces(edit_and_append, n=1))
    for dropped in ([1, 2], [5, 11]):
        arguments = model, cache, jnp.array(dropped), jnp.array([7])
        chex.assert_trees_all_close(jitted(*arguments), edit_and_append(*arguments), atol=1e-5)
    chex.assert_trees_all_equal(cache, before)


def test_vmap_forks_a_cache(model, cache):
    drops, ids = jnp.array([[1, 2], [5, 11]]), jnp.array([[7], [8]])
    forks = jax.jit(jax.vmap(edit_and_append, (None, None, 0, 0)))(model, cache, drops, ids)
    for row in range(2):
        fork = jax.tree.map(lambda leaf, row=row: leaf[row], forks)
        chex.assert_trees_all_close(fork, edit_and_append(model, cache, drops[row], ids[row]), atol=1e-5)


def test_gradients_by_the_cache_match_finite_differences_and_skip_dropped_entries(model, cache):
    @jax.jit
    def loss(keys):
        return edit_and_append(model, replace(cache, keys=keys), [1, 2], [7])[1][0, 5]

    gradient, direction = jax.grad(loss)(cache.keys), np.random.default_rng(0).standard_normal(cache.keys.shape)
    slope = (loss(cache.keys + 1e-2 * direction) - loss(cache.keys - 1e-2 * direction)) / 2e-2
    np.testing.assert_allclose((gradient * direction).sum(), slope, rtol=1e-2)
    assert not gradient[:, :, 1:3].any()


def test_gradients_by_the_weights_agree_between_replay_and_steps(model):
    def stepped(model):
        cache = akv.append(model, akv.KVCache.empty(model.config, 32), IDS)[0]
        return edit_and_append(model, cache, [1, 2], [7])[1][0, 5]

    def replayed(model):
        return akv.replay(model, akv.History().append(IDS).drop([1, 2]).repos().append([7]))[1][-1, 5]

    found, expected = (jax.jit(jax.grad(loss))(model) for loss in (replayed, stepped))
    assert np.abs(expected.layers[0].qkv.weight).max() > 1e-2
    chex.assert_trees_all_close(found, expected, atol=1e-4)


def test_a_full_cache_raises_and_under_jit_gives_nan(model, cache):
    with pytest.raises(akv.InputError, match=r"21 more tokens do not fit with 12 of its 32.*compact"):
        akv.append(model, cache, [1] * 21)
    overflowed, logits = jax.jit(akv.append)(model, cache, jnp.ones(21, int))
    assert overflowed.overflowed
    assert np.isnan(logits).all()


def test_an_index_out_of_range_under_jit_is_not_clipped(model, cache):
    assert np.isnan(next_logits(model, jax.jit(akv.drop)(cache, jnp.array([12])))).all()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda model, cache: akv.drop(cache, [12]), "index 12 is outside the 12 tokens"),
        (lambda model, cache: akv.drop(cache, [True] * 12), "32 slots"),
        (lambda model, cache: akv.append(model, cache, [tiny.VOCAB]), "id 300"),
        (lambda model, cache: akv.append(model, replace(cache, next_position=jnp.int32(1024)), [1]), "limit is 1024"),
        (lambda model, cache: akv.KVCache.empty(model, 5), "model.config"),
        (lambda model, cache: akv.replay(model, [1]), "Give a History"),
        (lambda model, cache: akv.repos(akv.History()), "history.repos"),
        (lambda model, cache: akv.load(model), "hub id"),
        (lambda model, cache: akv.compact(cache, 5), "12 active"),
        (lambda model, cache: akv.replay(model, akv.History().append([1] * 1025)), "1025 positions"),
    ],
)
def test_bad_input_is_named(model, cache, action, message):
    with pytest.raises(akv.InputError, match=message):
        action(model, cache)
