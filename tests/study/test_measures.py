"""The attention profile, the effect of a drop and learned drops, against explicit weights and step-by-step logits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy.special import rel_entr, softmax

import akvjax as akv
from akvjax.agent import CachePolicy, EachResult, KeepResults, Never
from akvjax.attention import reference
from akvjax.cache.forward import plan_for, run
from akvjax.cache.timeline import Timeline
from akvjax.study import Trajectory, attention_profile, drop_effect, learn_drops
from akvjax.study.gates import Gates
from akvjax.study.judges import Replay
from akvjax.study.profile import ROLES
from akvjax.study.tokenised import Tokenised
from tests import oracles, tiny
from tests.study import runs

ROLLING = CachePolicy(selector=KeepResults(1), reposition=EachResult(), roles=["user"])


def kl(full, other):
    return rel_entr(softmax(np.float64(full), -1), softmax(np.float64(other), -1)).sum(-1)


def weights_of(model, history):
    """By layer, query, head and key, in float64."""

    def attend(query, key, value, _, *, plan, **options):
        return reference.read(query, jnp.stack([key, value]).swapaxes(1, 2), plan, **options), (query, key)

    timeline, config, length = Timeline(history), model.config, len(history)
    layers = run(model, history, Partial(attend, plan=plan_for(timeline, timeline.segments(length))))[1]
    weights = np.zeros((config.layers, length, config.heads, length))
    for own, (query, key) in zip(weights, layers, strict=True):
        query, key = np.float64(query), np.float64(key).repeat(config.heads // config.kv_heads, axis=1)
        for start, stop in timeline.segments(length):
            indices, positions = timeline.seen_by(stop - 1)
            shifts = positions - indices  # each is rotated to its index so far
            keys = oracles.rotated(key[indices], shifts - shifts[-1], config.rope.frequencies)
            scores = np.einsum("thd,shd->ths", query[start:stop], keys) / config.head_dim**0.5
            visible = indices <= np.arange(start, stop)[:, None, None]
            own[start:stop, :, indices] = softmax(np.where(visible, scores, -np.inf), -1)
    return weights


def until_the_last_reply(template, messages, operations):
    spans = template.spans(messages)
    return akv.History().extend(
        template.prompt(messages).ids[: spans[-1].stop], template.prompt(messages).edits(operations)
    )


@pytest.mark.parametrize(("turns", "policy"), [(5, ROLLING), (33, None)])
def test_a_profile_is_the_sum_of_the_weights(model, template, turns, policy):
    """The longer one has more messages than a head has dimensions."""
    messages = [m | {"content": m["content"][:4]} for m in runs.plain(turns - 5, turns)]
    history = until_the_last_reply(template, messages, policy.operations(messages[:-1]) if policy else [])
    weights, spans = weights_of(model, history), template.spans(messages)
    profile = attention_profile(model, template, messages, policy)
    expected, even = np.zeros_like(profile.attention), np.zeros_like(profile.even)
    parts = [("sink", range(1), 0), ("system", range(1, spans[0].start), 0)]
    for message, span in zip(messages, spans, strict=True):
        turn = parts[-1][2] + (message["role"] == "assistant")
        parts.append((message["role"], range(max(span.start, 1), span.stop), turn))
        if message["role"] == "assistant":
            seen = weights[0, span, 0] > 0
            for role, keys, born in parts:
                expected[..., ROLES.index(role), turn - born] += weights[:, span][..., keys].sum((1, 3))
                even[ROLES.index(role), turn - born] += (seen[:, keys].sum(1) / seen.sum(1)).sum()
    np.testing.assert_allclose(profile.attention, expected, atol=1e-3)
    np.testing.assert_allclose(profile.even, even, atol=1e-9)
    np.testing.assert_allclose(sum(map(profile.share, ROLES)), 1, atol=1e-5)
    twice = sum([profile, attention_profile(model, template, messages[:4]), profile])
    assert twice.even.sum() == pytest.approx(twice.queries)
    assert twice.plot()._repr_png_()
    assert "assistant" in repr(twice)


def test_the_effect_of_a_drop_is_that_of_the_steps(model):
    a, b, c = tiny.fresh(0, 20), tiny.fresh(1, 9), tiny.fresh(2, 12)
    steps = [
        ("append", a),
        ("drop", range(2, 6)),
        ("append", b),
        ("drop", range(10, 15)),
        ("repos", None),
        ("append", c),
    ]
    history = akv.History().append(a).drop(range(2, 6)).append(b).drop(range(10, 15)).repos().append(c)
    full, deleted = (tiny.stepwise(model, [("append", ids + b + c)])[1][-12:] for ids in (a, a[:2] + a[6:10] + a[15:]))
    effect = drop_effect(model, history)
    assert effect.indices.tolist() == list(range(29, 41))
    np.testing.assert_allclose(effect.dropped, kl(full, tiny.stepwise(model, steps)[1][-12:]), atol=1e-5)
    np.testing.assert_allclose(effect.deleted, kl(full, deleted), atol=1e-5)
    assert abs(effect.dropped - effect.deleted).max() > 1e-4
    np.testing.assert_allclose(drop_effect(model, history, [3, 30, 40]).dropped, effect.dropped[[1, 11]], atol=1e-6)
    assert effect.plot()._repr_png_()
    with pytest.raises(akv.InputError, match="No token that counts comes after a drop"):
        drop_effect(model, akv.History().append(a).drop([3]))


@pytest.fixture(scope="module")
def replay(model, template):
    return Replay(model, Tokenised(template, runs.plain(1)))


def test_kl_is_over_the_tokens_that_the_model_wrote(model, template, replay):
    messages = runs.plain(1)
    rows = []
    for reply in Trajectory(messages).replies:
        start = len(template.prompt(messages[:reply]).ids) - 1
        rows += range(start, start + len(template.tokenizer.encode(messages[reply]["content"])) + 1)
    operations = ROLLING.operations(messages)
    full, dropped = (
        np.asarray(akv.replay(model, template.history(messages, ops))[1])[rows] for ops in ([], operations)
    )
    assert replay.kl(replay.operations(ROLLING)) == pytest.approx(kl(full, dropped).mean(), rel=1e-3)


def test_shut_gates_are_drops(replay):
    gates = Gates(replay, "both")
    lifetimes = np.log(np.random.default_rng(0).integers(0, 4, gates.ages.shape[1]) + 0.5)
    shut = np.asarray(gates.logarithms(lifetimes)) < np.log(0.5)
    operations = gates.operations(shut)
    assert len(operations) > 2
    assert gates.kl(np.where(shut, -1e9, 0)) == pytest.approx(replay.kl(operations), rel=1e-3)
    requests, full = (replay.ledger.with_operations(ops) for ops in (operations, []))
    saved = 1 - gates.reads(np.where(shut.any(0), -100.0, 100.0))
    assert 0 < full.cached.sum() - requests.cached.sum() <= saved * full.cached.sum()


@pytest.mark.slow
def test_the_gradient_is_that_of_finite_differences(replay):
    gates, draw = Gates(replay, "both"), np.random.default_rng(0)
    at, along = draw.normal(0.5, 0.3, (2, gates.ages.shape[1]))

    def loss(lifetimes):
        return gates.kl(gates.logarithms(lifetimes))

    slope = (loss(at + 0.02 * along) - loss(at - 0.02 * along)) / 0.04
    assert float(jax.grad(loss)(at) @ along) == pytest.approx(float(slope), rel=0.03)


@pytest.mark.slow
def test_learned_drops_keep_to_the_budget_and_read_less_than_the_rule(model, template):
    messages, rule = runs.plain(1), CachePolicy(selector=KeepResults(1), reposition=Never())
    learned = learn_drops(model, template, messages, rule, steps=10)
    ours, theirs = learned.outcomes["learned"], learned.outcomes["rule"]
    assert 0 < ours.kl <= theirs.kl == learned.budget
    assert ours.read_tokens < learned.outcomes["full context"].read_tokens
    assert template.history(messages, learned.operations).dropped
    assert not {0, 1} & {index for operation in learned.operations for index in operation["drop"]}
    assert learned.plot()._repr_png_()
    assert learn_drops(model, template, messages, 0.0, steps=1).operations == []
