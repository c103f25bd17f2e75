"""The one micro-kernel, under every product and under attention."""

import numpy as np

from akvjax.cpu.simd import LANES, add_outer, converted, inlined, keep_rolled, load, prefetch, store, zeros

AHEAD = 2048 // LANES
"""Rows of a panel between the prefetch and the read."""

_HEIGHT = 6
_FINE = 16  # bits below the point, in the place of the prefetch


@inlined
def multiply(
    out: np.ndarray, a: np.ndarray, b: np.ndarray, add: bool, units: np.ndarray | None, ahead: int | None
) -> None:
    """Set `out` to a @ b, or add that to it. `b` and `out` are `LANES` wide.

    With `units`, `a` and `b` are pairs, and each row of `a` is cut into equal stretches that count in these. With
    `ahead`, what follows `b` in memory is taken to be the next `b`.
    """
    # Each few rows make a pass over `b`. The first needs all of it at once, so the next `b` is fetched evenly over this
    # one's passes: `pace` rows for each that is read, from `fetched` on, and always `ahead` more.
    pace = (1 << _FINE) // max(-(-len(a) // _HEIGHT), 1)
    row, fetched = 0, (len(b) << _FINE) - len(b) * pace
    while row < len(a):
        left, fetching = len(a) - row, (fetched, pace)
        if left == _HEIGHT or left > 8:
            row = _multiply_rows(zeros(_HEIGHT, LANES), row, out, a, b, add, units, ahead, fetching)
        elif left == 4 or left > _HEIGHT:
            row = _multiply_rows(zeros(4, LANES), row, out, a, b, add, units, ahead, fetching)
        elif left >= 3:
            row = _multiply_rows(zeros(3, LANES), row, out, a, b, add, units, ahead, fetching)
        elif left == 2:
            row = _multiply_rows(zeros(2, LANES), row, out, a, b, add, units, ahead, fetching)
        else:
            row = _multiply_rows(zeros(1, LANES), row, out, a, b, add, units, ahead, fetching)
        fetched += len(b) * pace


@inlined
def _multiply_rows(
    empty: tuple,
    first: int,
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    add: bool,
    units: np.ndarray | None,
    ahead: int | None,
    fetching: tuple[int, int],
) -> int:
    (fetched, pace), stretches = fetching, 1 if units is None else units.shape[1]
    depth = len(b) // stretches
    for stretch in range(stretches):
        sums = empty
        for k in range(stretch * depth, (stretch + 1) * depth):
            keep_rolled()
            if ahead is not None:
                prefetch(b, (ahead + ((fetched + k * pace) >> _FINE), 0), LANES)
            sums = add_outer(sums, a, (first, k), load(b, (k, 0), LANES))
        for row in range(first, first + len(sums)):
            vector = sums[row - first]
            if units is not None:
                vector = converted(vector) * units[row, stretch]
            store(out, (row, 0), vector + load(out, (row, 0), LANES) if add or stretch else vector)
    return first + len(empty)
