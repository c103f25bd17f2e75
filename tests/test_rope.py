import numpy as np
import pytest

from akvjax import InputError
from akvjax.rope import Rope, rotate
from tests import oracles

SCALED = {"rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 8192}
VARIANTS = {
    "default": {"rope_theta": 1e4},
    "partial": {"rope_theta": 1e4, "partial_rotary_factor": 0.5},
    "linear": SCALED | {"rope_type": "linear"},
    "llama3": SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": SCALED | {"rope_type": "yarn"},
}
X = np.random.default_rng(0).standard_normal((4, 2, 64)).astype(np.float32)


@pytest.mark.parametrize("name", VARIANTS)
def test_rotation_equals_float64_at_any_distance(name):
    rope, distances = Rope.from_parameters(VARIANTS[name], 64), np.array([1, -20_000, 100_000, 50_000_000])
    expected = oracles.rotated(X, distances, rope.frequencies)
    np.testing.assert_allclose(rotate(X, rope.turn(distances[:, None])), expected, atol=3e-6, rtol=0)


def test_a_zero_shift_is_the_identity_even_with_an_amplitude():
    rope = Rope.from_parameters(VARIANTS["yarn"], 64)
    assert rope.amplitude == pytest.approx(1 + 0.1 * np.log(8))
    np.testing.assert_array_equal(rotate(X, rope.turn(0)), X)


def test_an_explicit_attention_factor_wins():
    assert Rope.from_parameters(VARIANTS["yarn"] | {"attention_factor": 1.5}, 64).amplitude == 1.5


def test_dimensions_past_the_rotary_width_stay_bit_identical():
    turned = rotate(X, Rope.from_parameters(VARIANTS["partial"], 64).turn(777))
    np.testing.assert_array_equal(turned[..., 32:], X[..., 32:])
    assert not np.allclose(turned[..., :32], X[..., :32])


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_frequencies_that_change_with_length_are_refused_by_name(kind):
    with pytest.raises(InputError, match=kind):
        Rope.from_parameters(SCALED | {"rope_type": kind}, 64)
