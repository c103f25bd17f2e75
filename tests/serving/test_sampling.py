import itertools
from functools import partial

import jax
import numpy as np
import pytest

import akvjax as akv
from akvjax import History, Sampling
from akvjax.serving import runner
from akvjax.serving.sampler import Effort, Options, Steer, sample

CHANCES = np.array([0.05, 0.4, 0.1, 0.25, 0.2])
DRAWS = 4000
PROMPT = History().append(range(5, 25))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_k": 10**12}, CHANCES),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_p": 0.9, "top_k": 3}, [0, 0.4, 0, 0.25, 0.2]),
        ({"min_p": 0.2}, [0, 0.4, 0.1, 0.25, 0.2]),
    ],
)
def test_draws_follow_the_filtered_distribution(options, weights):
    rows = Options.of([(Sampling(**options), row % 7, row // 7) for row in range(DRAWS)], DRAWS)
    ids, logprobs = jax.jit(sample)(np.tile(np.log(CHANCES) + 3, (DRAWS, 1)), rows, Steer.none(DRAWS, 1))
    shares, expected = np.bincount(ids[:, 0], minlength=5) / DRAWS, np.divide(weights, np.sum(weights))
    np.testing.assert_allclose(shares, expected, atol=0.03)  # four standard deviations
    assert not shares[expected == 0].any()
    np.testing.assert_allclose(logprobs[:, 0], np.log(CHANCES)[ids[:, 0]], atol=1e-5)


@pytest.mark.parametrize("effort", [None, Effort.RANK])
def test_draws_from_many_blocks_keep_to_each_rows_own_limit(effort):
    """Some limits fall among the likeliest few tokens and some far beyond, in one batch."""
    chances = np.random.default_rng(0).permutation(np.arange(1, 701) ** -0.7)
    chances, ranks = chances / chances.sum(), np.argsort(np.argsort(-chances))
    nucleus = np.cumsum(np.sort(chances)[::-1]).searchsorted([0.2, 0.9]) + 1
    kinds = [{}, {"top_k": 30}, {"top_k": 400}, {"top_p": 0.2}, {"top_p": 0.9}]
    rows = Options.of([(Sampling(**kind), seed, 0) for seed in range(1000) for kind in kinds], 5000)
    ids = jax.jit(partial(sample, effort=effort))(np.tile(np.log(chances), (5000, 1)), rows, Steer.none(5000, 1)).ids
    for drawn, kept in zip(np.reshape(ids[:, 0], (1000, 5)).T, [700, 30, 400, *nucleus], strict=True):
        assert 0.95 * kept - 1 <= ranks[drawn].max() < kept
        expected = np.cumsum(chances * (ranks < kept))
        shares = np.cumsum(np.bincount(drawn, minlength=700)) / 1000
        assert np.abs(shares - expected / expected[-1]).max() < 0.062  # Kolmogorov and Smirnov's, at 0.001


def test_a_seed_fixes_the_draws_whatever_the_batch_or_the_cache(engine):
    seeded = Sampling(max_tokens=20, seed=3, ignore_eos=True)
    alone = engine.generate(PROMPT, seeded).token_ids
    for other in ({"top_p": 0.3}, {"temperature": 0}):
        engine.submit(History().append([9] * 70), Sampling(max_tokens=7, **other))
    assert engine.generate(PROMPT, seeded).token_ids == alone
    others = [engine.generate(PROMPT, Sampling(max_tokens=20, seed=seed, ignore_eos=True)) for seed in (4, None, None)]
    assert len({tuple(alone), *(tuple(other.token_ids) for other in others)}) == 4


def test_top_logprobs_are_the_models_own(model, engine):
    (token,) = engine.generate(PROMPT, Sampling(max_tokens=1, temperature=2, top_logprobs=3, ignore_eos=True)).tokens
    expected = np.asarray(jax.nn.log_softmax(akv.replay(model, PROMPT)[1][-1]))
    np.testing.assert_allclose(token.top, [(id, expected[id]) for id in np.argsort(-expected)[:3]], atol=1e-4)
    assert token.logprob == pytest.approx(expected[token.id], abs=1e-4)


def test_the_end_of_sequence_token_stops_unless_ignored(engine):
    endless = engine.generate(PROMPT, Sampling(max_tokens=900, seed=0, temperature=5, ignore_eos=True))
    stopped = engine.generate(PROMPT, Sampling(max_tokens=900, seed=0, temperature=5))
    assert (endless.finish_reason, stopped.finish_reason) == ("length", "stop")
    assert stopped.token_ids == endless.token_ids[: endless.token_ids.index(1)]
    first = Sampling(seed=0, temperature=5, stop_token_ids=(endless.token_ids[0],))
    assert engine.generate(PROMPT, first).tokens == ()


@pytest.mark.parametrize(
    "options", [{"max_tokens": 0}, {"max_tokens": 2.5}, {"temperature": float("nan")}, {"top_p": 2}, {"seed": "x"}]
)
def test_bad_options_are_named(options):
    with pytest.raises(akv.InputError, match=next(iter(options))):
        Sampling(**options)


def test_an_accelerators_programs_choose_as_the_branching_one_does(model, engine, monkeypatch):
    monkeypatch.setattr(runner, "on_accelerator", lambda: True)
    unbranched = akv.Engine(model, max_total_tokens=256, max_running_requests=2, chunked_prefill_size=8)
    history, kinds = (
        akv.History().append([5, 6, 7]),
        [{"temperature": 0}, {}, {"top_p": 0.3}, {"top_k": 2}, {"top_logprobs": 3}],
    )
    for pair in itertools.combinations_with_replacement(kinds, 2):
        found, expected = (
            each.wait([each.submit(history, akv.Sampling(max_tokens=5, seed=1, **kind)) for kind in pair])
            for each in (unbranched, engine)
        )
        for one, other in zip(found, expected, strict=True):
            assert one.token_ids == other.token_ids
            assert [id for id, _ in one.tokens[0].top] == [id for id, _ in other.tokens[0].top]
