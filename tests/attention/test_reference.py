"""What only the reference does: a bias on keys, attention weights and gradients."""

from dataclasses import replace

import jax
import numpy as np

from akvjax.attention import reference
from tests.attention.cases import edited, make_case, plain


def test_the_weights_are_those_that_mix_the_values():
    case = make_case([(edited(1, 60), 20)], dtype="float32")
    weights = reference.read(case.inputs[0], case.expected_pool, case.plan, **case.options, weights=True)[1]
    mixed = reference.mix(weights, np.nan_to_num(case.expected_pool[1]))
    np.testing.assert_allclose(mixed, case.expected, atol=2e-5)


def test_a_bias_multiplies_a_keys_odds():
    case = make_case([(plain(30), 1)], dtype="float32")
    slots = case.plan.slices[0, 0], case.plan.slots[0]
    bias = np.zeros(case.pool.shape[2], np.float32)
    bias[slots[0]] = np.log(3)
    before, after = (
        reference.read(case.inputs[0], case.expected_pool, case.plan, **case.options, bias=each, weights=True)[1][0]
        for each in (None, bias)
    )
    odds = [weights[:, slots[0]] / weights[:, slots[1]] for weights in (before, after)]
    np.testing.assert_allclose(odds[1], 3 * odds[0], rtol=1e-5)


def test_gradients_are_finite_beside_nan_slots_and_match_finite_differences():
    case = make_case([(edited(2, 50), 10)], dtype="float32")
    plan, direction = replace(case.plan, reach=32), np.random.default_rng(0).standard_normal(case.inputs[0].shape)

    @jax.jit
    def loss(query):
        return (reference.attend(query, *case.inputs[1:], case.pool, plan, **case.options)[0] ** 2).sum()

    slope = (loss(case.inputs[0] + 1e-2 * direction) - loss(case.inputs[0] - 1e-2 * direction)) / 2e-2
    np.testing.assert_allclose((jax.grad(loss)(case.inputs[0]) * direction).sum(), slope, rtol=1e-2)
