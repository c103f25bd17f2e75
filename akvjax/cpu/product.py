"""The product with packed weights."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, Float, Int, Shaped

from akvjax.cpu import ffi, pairs, simd
from akvjax.cpu.ffi import argument, result
from akvjax.cpu.memory import Arena
from akvjax.cpu.multiply import AHEAD, multiply
from akvjax.cpu.simd import LANES, inner, store, zeros

Panels = Shaped[Array, "panel _ lane"]
"""Weights in the order that the kernel reads them. 16-bit ones are typed as integers, which XLA never widens."""

_BLOCK = 96  # the most rows of the input that meet each panel in turn, and so stay in the cache


def pack(weight: Shaped[Any, "... output input"], arena: Arena) -> Shaped[Any, "... panel _ lane"]:
    """Cut the outputs into panels of `LANES`, padded with zeros. 16-bit weights become `pairs` where that is faster."""
    rows = np.asarray(weight).view(ffi.storage(weight.dtype))
    *stacked, outputs, inputs = rows.shape
    paired = simd.HAS_PAIRS and rows.itemsize == 2 and not inputs % pairs.STRETCH
    depth, dtype = (inputs // 2 + 1, np.dtype(np.int32)) if paired else (inputs, rows.dtype)
    shape = *stacked, -(-outputs // LANES), depth, LANES
    panels = arena.take(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
    if paired:
        for index in np.ndindex(*stacked):
            pairs.filler(rows.dtype)(panels[index], np.ascontiguousarray(rows[index]))
        return panels
    whole, rest = divmod(outputs, LANES)
    panels[..., :whole, :, :] = rows[..., : whole * LANES, :].reshape(*stacked, whole, LANES, inputs).swapaxes(-1, -2)
    panels[..., -1, :, :rest] = rows[..., whole * LANES :, :].swapaxes(-1, -2)
    return panels


def unpack(panels: Panels, outputs: Int[Array, "token"], dtype: DTypeLike) -> Float[Array, "token input"]:
    """The weights of these outputs, which were packed from `dtype`."""
    rows = panels[outputs // LANES, :, outputs % LANES]
    if panels.dtype == np.int32:
        return rows[:, :-1].view(jnp.int16) * rows[:, -1:].view(jnp.float32)
    return rows.view(dtype).astype(jnp.float32)


def product(x: Float[Array, "token input"], panels: Panels) -> Float[Array, "token output"]:
    """`x` times the packed weights, in float32. Rows of zeros at the end of `x`, which are padding, cost nothing."""
    shape = jax.ShapeDtypeStruct((len(x), len(panels) * LANES), jnp.float32)
    return _kernel(panels.dtype)(shape, x.astype(jnp.float32), panels)


def multiplier(dtype: np.dtype) -> Callable[[np.ndarray, np.ndarray, np.ndarray], None]:
    """For a kernel to call with `out`, `x`, and panels of this dtype."""
    return pairs.multiply_panels if dtype == np.int32 else _multiply_panels


@inner
def _multiply_panels(out: np.ndarray, x: np.ndarray, panels: np.ndarray) -> None:
    for panel in range(len(panels)):
        multiply(out[:, panel * LANES :], x, panels[panel], False, None, AHEAD)


@inner
def _real_rows(x: np.ndarray) -> int:
    for row in range(len(x), 0, -1):
        nonzero = False
        for column in range(x.shape[1]):  # with no early exit, so that it is vectorised
            nonzero |= x[row - 1, column] != 0
        if nonzero:
            return row
    return 0


@cache
def _kernel(dtype: np.dtype) -> ffi.Kernel:
    sources, multiply_panels = ffi.fingerprint(), multiplier(dtype)

    def worker(frame: int, phase: int, share: int, shares: int) -> None:
        assert sources  # puts the fingerprint in the closure
        x, panels = argument(frame, 0, np.float32, 2), argument(frame, 1, dtype, 3)
        out, rows, count = result(frame, 0, np.float32, 2), _real_rows(x), len(panels)
        blocks = max(-(-rows // _BLOCK), 1)
        height = -(-rows // (6 * blocks)) * 6
        # The panels of each block in turn are dealt out in one stretch to each thread.
        first, stop = blocks * count * share // shares, blocks * count * (share + 1) // shares
        for block in range(first // count, -(-stop // count)):
            left, right = max(first - block * count, 0), min(stop - block * count, count)
            top, columns = block * height, out[:, left * LANES : right * LANES]
            multiply_panels(columns[top:], x[top : min(top + height, rows)], panels[left:right])
        for row in range(rows + share, len(out), shares):
            for column in range(0, out.shape[1], LANES):
                store(out, (row, column), zeros(1, LANES)[0])

    return ffi.Kernel(worker)
