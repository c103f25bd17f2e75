"""What only the reference does: a bias on keys, and gradients."""

from dataclasses import replace

import jax
import numpy as np

from akvjax.attention import reference
from tests.attention.cases import edited, make_case, plain


def test_a_bias_multiplies_a_keys_odds():
    case = make_case([(plain(30), 1)], dtype="float32")
    slots = np.concatenate([np.arange(slot, slot + length) for slot, length, *_ in case.plan.slices])
    bias = np.zeros(case.pool.shape[2], np.float32)
    bias[slots[0]] = np.log(3)
    keys, values = np.float64(case.expected_pool[:, :, slots]).repeat(2, axis=1)
    odds = np.exp(np.einsum("hd,hsd->hs", case.inputs[0][0], keys) / 8) * np.where(slots == slots[0], 3, 1)
    found = reference.read(case.inputs[0], case.expected_pool, case.plan, **case.options, bias=bias)[0]
    np.testing.assert_allclose(found, np.einsum("hs,hsd->hd", odds, values) / odds.sum(1, keepdims=True), atol=2e-6)


def test_gradients_are_finite_beside_nan_slots_and_match_finite_differences():
    case = make_case([(edited(2, 50), 10)], dtype="float32")
    plan, direction = replace(case.plan, reach=32), np.random.default_rng(0).standard_normal(case.inputs[0].shape)

    @jax.jit
    def loss(query):
        return (reference.attend(query, *case.inputs[1:], case.pool, plan, **case.options)[0] ** 2).sum()

    slope = (loss(case.inputs[0] + 1e-2 * direction) - loss(case.inputs[0] - 1e-2 * direction)) / 2e-2
    np.testing.assert_allclose((jax.grad(loss)(case.inputs[0]) * direction).sum(), slope, rtol=1e-2)
