"""Products in 16-bit integers, which x86 multiplies twice as fast as float32.

Each `STRETCH` of a row is counted in a *unit* that brings its norm to just under 2**15, and each output's weights in
one that keeps their stretches' norms under 2**16. By Cauchy and Schwarz no sum then overflows 32 bits, so sums are
exact. A weight's unit is a power of two, so all but the smallest weights are exact too.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from akvjax.cpu import ffi
from akvjax.cpu.multiply import AHEAD, multiply
from akvjax.cpu.simd import (
    LANES,
    inlined,
    inner,
    keep_rolled,
    largest,
    load,
    maximum,
    neighbours_paired,
    paired,
    scratch,
    square_root,
    store,
    summed,
    zeros,
)

STRETCH = 64

_INPUT_NORM, _WEIGHT_NORM = 32_760, 65_520  # rounding adds up to 4 to each
_TINY = np.float32(1e-30)  # above any sum of squares that underflows


@inlined
def _norm(matrix: np.ndarray, row: int, start: int) -> np.float32:
    """That of a stretch. It is never zero."""
    numbers = load(matrix, (row, start), STRETCH)
    return np.sqrt(summed(numbers * numbers) + _TINY)


@inner
def round_rows(pairs: np.ndarray, units: np.ndarray, x: np.ndarray) -> None:
    """Pair the neighbours in each row, with a unit for each stretch."""
    for stretch in range(x.shape[1] // STRETCH):
        for row in range(len(x)):
            keep_rolled()
            units[row, stretch] = _norm(x, row, stretch * STRETCH) * np.float32(1 / _INPUT_NORM)
        for row in range(len(x)):  # apart, so that neither loop waits for a square root
            keep_rolled()
            numbers = load(x, (row, stretch * STRETCH), STRETCH) * (np.float32(1) / units[row, stretch])
            store(pairs, (row, stretch * STRETCH // 2), neighbours_paired(numbers))


@inlined
def round_columns(pairs: np.ndarray, x: np.ndarray) -> Any:
    """Pair the neighbours in each of the first `LANES` columns, which is one stretch. Gives their units."""
    nothing = zeros(1, LANES)[0]
    squares = nothing + _TINY
    for row in range(len(x)):
        keep_rolled()
        squares = squares + load(x, (row, 0), LANES) * load(x, (row, 0), LANES)
    scale = _INPUT_NORM / square_root(squares)
    for row in range(0, len(x), 2):
        keep_rolled()
        second = load(x, (row + 1, 0), LANES) if row + 1 < len(x) else nothing
        store(pairs, (row // 2, 0), paired(load(x, (row, 0), LANES) * scale, second * scale))
    return 1 / scale


@cache
def filler(dtype: np.dtype) -> Callable[[np.ndarray, np.ndarray], None]:
    """Gives each panel the pairs of `LANES` outputs' weights, and in a last row, the bits of their units."""
    sources = ffi.fingerprint()

    def fill(panels: np.ndarray, weights: np.ndarray) -> None:
        assert sources  # puts the fingerprint in the closure
        pairs = scratch(1, weights.shape[1] // 2).view(np.int32)
        for output in range(len(weights)):
            least = np.float32(0)
            for start in range(0, weights.shape[1], STRETCH):
                numbers = load(weights, (output, start), STRETCH)
                peak = largest(maximum(numbers, 0 - numbers))
                least = np.maximum(least, np.maximum(_norm(weights, output, start) / _WEIGHT_NORM, peak / _INPUT_NORM))
            unit = np.float32(2 ** np.ceil(math.log2(least)))
            for start in range(0, weights.shape[1], STRETCH):
                store(pairs, (0, start // 2), neighbours_paired(load(weights, (output, start), STRETCH) * (1 / unit)))
            panel, lane = divmod(output, LANES)
            for pair in range(pairs.shape[1]):
                panels[panel, pair, lane] = pairs[0, pair]
            panels[panel, -1, lane] = np.float32(unit).view(np.int32)

    weights = numba.types.Array(numba.from_dtype(dtype), 2, "C", readonly=True)
    return numba.njit((numba.int32[:, :, ::1], weights), cache=True, nogil=True, error_model="numpy")(fill)


@register_jitable(error_model="numpy")
def multiply_panels(out: np.ndarray, x: np.ndarray, panels: np.ndarray) -> None:
    pairs, units = scratch(len(x), x.shape[1] // 2).view(np.int32), scratch(len(x), x.shape[1] // STRETCH)
    round_rows(pairs, units, x)
    for panel in range(len(panels)):
        _multiply_panel(out[:, panel * LANES :], pairs, units, panels[panel])


@inner
def _multiply_panel(out: np.ndarray, pairs: np.ndarray, units: np.ndarray, panel: np.ndarray) -> None:
    multiply(out, pairs, panel[:-1], False, units, AHEAD)
    for row in range(len(pairs)):
        store(out, (row, 0), load(out, (row, 0), LANES) * load(panel, (len(panel) - 1, 0), LANES))
