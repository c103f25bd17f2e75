"""What this machine's cores can do at best: bytes read from memory, and float32 arithmetic.

python benchmarks/ceilings.py
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from akvjax.cpu.memory import aligned
from akvjax.cpu.simd import LANES, add_outer, load, prefetch, summed, zeros
from akvjax.cpu.team import THREADS

_BYTES, _ROUNDS, _STEPS = 2**30, 7, 2**24


@numba.njit(nogil=True)
def _read(floats: np.ndarray, streams: int, ahead: int) -> float:
    sums, length = zeros(1, LANES)[0], len(floats) // streams
    for start in range(0, length, LANES):
        for at in range(start, len(floats), length):
            prefetch(floats, (at + ahead,), LANES)
            sums = sums + load(floats, (at,), LANES)
    return summed(sums)


@numba.njit(nogil=True)
def _multiply(numbers: np.ndarray) -> float:
    sums, total = zeros(6, LANES), 0.0
    for step in range(_STEPS):
        sums = add_outer(sums, numbers, (0, step & 15), load(numbers, (step & 3, 0), LANES))
    for vector in sums:
        total += summed(vector)
    return total


def _least_seconds(work: Callable[[int], object]) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        list(threads.map(work, range(THREADS)))
        return time.perf_counter() - start

    with ThreadPoolExecutor(THREADS) as threads:
        return min(seconds() for _ in range(_ROUNDS))


def ceilings() -> dict[str, float]:
    """Each is the best of several rounds, and the bandwidth also of several ways to read, on huge pages."""
    floats, numbers = aligned(_BYTES).view(np.float32), aligned(6 * 4 * LANES).view(np.float32).reshape(6, -1)
    floats[:], numbers[:] = 1, 0.5
    size = len(floats) // THREADS // (4 * LANES) * 4 * LANES
    reading = min(
        _least_seconds(lambda thread, way=way: _read(floats[thread * size :][:size], *way))
        for way in ((1, 0), (1, 1024), (2, 512), (4, 256))
    )
    operations = 2 * 6 * LANES * _STEPS * THREADS
    return {
        "GB/s": 4 * size * THREADS / reading / 1e9,
        "GFLOP/s": operations / _least_seconds(lambda _: _multiply(numbers)) / 1e9,
    }


if __name__ == "__main__":
    print(*(f"{figure:.1f} {unit}" for unit, figure in ceilings().items()), f"on {THREADS} threads", sep=", ")
