"""One suite for every back end's product with experts, against float64."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from akvjax.models.experts import Stack, grouped
from akvjax.models.loader import as_it_is
from benchmarks.chips import as_a800

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FORMATS = "bfloat16", "float16", "mxfp4", "fp8"


def random_stack(form, experts, outputs, inputs, denormals=True):
    """A stack, and its weights in float64."""
    random, shape = np.random.default_rng(0), (experts, outputs, inputs)
    if form == "mxfp4":
        codes, scales = random.integers(0, 16, shape), random.integers(115, 132, (*shape[:2], inputs // 32))
        codes |= 2 * (not denormals and codes & 7 == 1)
        exact = FP4[codes] * 2.0 ** (scales - 127).repeat(32, 2)
        weight, scales = np.uint8(codes[..., ::2] + 16 * codes[..., 1::2]), np.uint8(scales)
    elif form == "fp8":
        weight = np.uint8(random.integers(8 * (not denormals), 127, shape) + 128 * random.integers(0, 2, shape)).view(
            jnp.float8_e4m3fn
        )
        scales = np.float32(random.uniform(1e-4, 1e-3, (experts, outputs // 128, inputs // 128)))
        exact = np.float64(weight) * scales.repeat(128, 1).repeat(128, 2)
    else:
        weight, scales = random.standard_normal(shape).astype(jnp.dtype(form)), None
        exact = np.float64(weight)
    bias = np.float32(random.standard_normal(shape[:2]))
    return Stack(weight, scales, bias, "bfloat16" if scales is not None else form), exact


@pytest.fixture(params=["reference", "cpu", "gpu", "gpu as an A800"])
def pack(request):
    if request.param == "reference":
        yield as_it_is
    elif not request.param.startswith(jax.default_backend()):
        pytest.skip(f"This kernel needs a {request.param[:3]}.")
    elif request.param == "cpu":
        from akvjax.models.packed_cpu import packer

        yield packer()
    else:
        from akvjax.models.packed_gpu import pack

        jax.clear_caches()  # or the other architecture's kernel would be reused
        with as_a800() if "A800" in request.param else nullcontext():
            yield pack


def choices(tokens, experts, active=3):
    """Uneven loads, with expert 1 idle and some choices that are another device's."""
    scores = np.random.default_rng(tokens).gumbel(size=(tokens, experts + 2)) + np.linspace(2, 0, experts + 2)
    scores[:, 1] = -np.inf
    return np.minimum(np.argsort(-scores)[:, :active], experts)


@pytest.mark.parametrize("form", FORMATS)
def test_each_row_meets_its_own_expert(pack, form):
    experts, inputs = 5, 384 if form == "fp8" else 960
    stack, exact = random_stack(form, experts, 384, inputs)
    packed = pack(stack, None)

    @jax.jit(static_argnames="height")
    def product(packed, x, chosen, height):
        groups = grouped(chosen, experts, height, packed.alignment)
        return packed(x[groups.tokens], groups)[groups.rows]

    for tokens, height in (1, packed.heights[0]), (7, 8), (150, 16), (150, packed.heights[-1]):
        x = np.random.default_rng(1).standard_normal((tokens, inputs)).astype(jnp.dtype(stack.dtype))
        chosen = choices(tokens, experts)
        here, safe = chosen < experts, chosen % experts
        expected = (np.einsum("ti,eoi->teo", np.float64(x), exact) + stack.bias)[np.arange(tokens)[:, None], safe]
        # Products of 16-bit numbers are exact in float32, unless the CPU rounds them to pairs of integers. FP8 times
        # its scale may be rounded to bfloat16 first.
        tolerance = (2e-2 if form == "fp8" else 6e-4 if packed.weight.dtype == np.int32 else 1e-4) * expected.std()
        np.testing.assert_allclose(product(packed, np.float32(x), chosen, height)[here], expected[here], atol=tolerance)


@pytest.mark.parametrize(("tokens", "height", "alignment"), [(1, 1, 1), (1, 8, 8), (5, 2, 1), (40, 8, 8), (300, 32, 8)])
def test_tiles_hold_each_choice_once_and_no_idle_expert(tokens, height, alignment):
    chosen = choices(tokens, experts=6)
    groups = jax.device_get(grouped(jnp.asarray(chosen), 6, height, alignment))
    owners = {}
    for expert, first, count in groups.tiles[groups.tiles[:, 2] > 0].tolist():
        assert count <= height and first % alignment == 0 and first + height < len(groups.tokens)
        assert not owners.keys() & set(range(first, first + count))
        owners |= dict.fromkeys(range(first, first + count), expert)
    token, _ = here = np.nonzero(chosen < 6)
    rows = groups.rows[here]
    assert sorted(rows) == sorted(owners)
    assert [owners[row] for row in rows] == groups.experts[rows].tolist() == chosen[here].tolist()
    assert groups.tokens[rows].tolist() == token.tolist()
    assert (groups.tiles[:, 2] > 0).sum() == (-(-np.bincount(chosen[here]) // height)).sum()
