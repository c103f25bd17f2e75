"""Matrix products: the one micro-kernel, and the product with packed weights that is built on it."""

import math
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from akvjax.cpu import ffi
from akvjax.cpu.ffi import argument, result
from akvjax.cpu.memory import Arena
from akvjax.cpu.simd import LANES, add_outer, inlined, inner, load, prefetch, store, zeros

Panels = Shaped[Array, "panel input lane"]
"""Weights in the order that the kernel reads them. 16-bit ones are typed as integers, which XLA never widens."""

_BLOCK = 96  # the most rows of the input that meet each panel in turn, and so stay in the cache
AHEAD = 2048 // LANES  # rows of a panel between the prefetch and the read


def pack(weight: Shaped[Any, "... output input"], arena: Arena) -> Shaped[Any, "... panel input lane"]:
    """Cut the outputs into panels of `LANES`, padded with zeros."""
    rows = np.asarray(weight).view(ffi.storage(weight.dtype))
    *stacked, outputs, inputs = rows.shape
    shape = *stacked, -(-outputs // LANES), inputs, LANES
    panels = arena.take(math.prod(shape) * rows.itemsize).view(rows.dtype).reshape(shape)
    whole, rest = divmod(outputs, LANES)
    panels[..., :whole, :, :] = rows[..., : whole * LANES, :].reshape(*stacked, whole, LANES, inputs).swapaxes(-1, -2)
    panels[..., -1, :, :rest] = rows[..., whole * LANES :, :].swapaxes(-1, -2)
    return panels


def product(x: Float[Array, "token input"], panels: Panels) -> Float[Array, "token output"]:
    """`x` times the packed weights, in float32. Rows of zeros at the end of `x`, which are padding, cost nothing."""
    shape = jax.ShapeDtypeStruct((len(x), len(panels) * LANES), jnp.float32)
    return _kernel(panels.dtype)(shape, x.astype(jnp.float32), panels)


@inlined
def multiply(out: np.ndarray, a: np.ndarray, b: np.ndarray, add: bool, ahead: int | None) -> None:
    """Set `out` to a @ b, or add that to it. `b` and `out` are `LANES` wide; `b` is prefetched `ahead` rows early."""
    row = 0
    while row < len(a):
        left = len(a) - row
        if left == 6 or left > 8:
            row = _multiply_rows(zeros(6, LANES), row, out, a, b, add, ahead)
        elif left == 4 or left > 6:
            row = _multiply_rows(zeros(4, LANES), row, out, a, b, add, ahead)
        elif left >= 3:
            row = _multiply_rows(zeros(3, LANES), row, out, a, b, add, ahead)
        elif left == 2:
            row = _multiply_rows(zeros(2, LANES), row, out, a, b, add, ahead)
        else:
            row = _multiply_rows(zeros(1, LANES), row, out, a, b, add, ahead)


@inlined
def _multiply_rows(
    sums: tuple, row: int, out: np.ndarray, a: np.ndarray, b: np.ndarray, add: bool, ahead: int | None
) -> int:
    for k in range(len(b)):
        if ahead is not None:
            prefetch(b, (k + ahead, 0), LANES)
        sums = add_outer(sums, a, (row, k), load(b, (k, 0), LANES))
    for vector in sums:
        store(out, (row, 0), vector + load(out, (row, 0), LANES) if add else vector)
        row += 1
    return row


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
    sources = ffi.fingerprint()

    def worker(frame: int, phase: int, share: int, shares: int) -> None:
        assert sources  # puts the fingerprint in the closure
        x, panels, out = (
            argument(frame, 0, np.float32, 2),
            argument(frame, 1, dtype, 3),
            result(frame, 0, np.float32, 2),
        )
        rows = _real_rows(x)
        blocks = max(-(-rows // _BLOCK), 1)
        height, pieces = -(-rows // (6 * blocks)) * 6, blocks * len(panels)
        for piece in range(pieces * share // shares, pieces * (share + 1) // shares):
            block, panel = divmod(piece, len(panels))
            start, columns = block * height, out[:, panel * LANES :]
            multiply(columns[start:], x[start : min(start + height, rows)], panels[panel], False, AHEAD)
            for row in range(rows + block, len(out), blocks):
                store(columns, (row, 0), zeros(1, LANES)[0])

    return ffi.Kernel(worker)
