"""One job of CPU attention: some *rows* of a tile, each one query head of one token, against some of its slices.

A job is `wide` or `narrow`. Either leaves, for each row, the values' weighted sum, then the peak score and the sum of
weights. Scores are in base 2.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from akvjax.cpu.simd import inlined, inner, keep_rolled, load, store, wrapped_product

HIDDEN = np.float32(-1e30)

_STEP = 8  # dimensions that are taken at once
# Of half an angle, which is within a quarter of a revolution of zero.
_COSINE, _SINE = (tuple((-1) ** n / math.factorial(2 * n + odd) for n in range(7)) for odd in (0, 1))


class Batch(NamedTuple):
    query: np.ndarray
    pool: np.ndarray
    positions: np.ndarray
    slices: np.ndarray
    whole: np.ndarray  # with `remainder`, as `Rope.fixed_point` gives them
    remainder: np.ndarray
    window: int


class Job(NamedTuple):
    kv_head: int
    first_row: int  # rows are counted by token, then by head within the KV head's group
    rows: int
    first_slice: int
    stop_slice: int
    first_result: int
    wide: bool


@inlined
def token_and_head(batch: Batch, job: Job, row: int) -> tuple[int, int]:
    group = batch.query.shape[1] // batch.pool.shape[1]
    token, member = divmod(job.first_row + row, group)
    return token, job.kv_head * group + member


@inner
def take_queries(queries: np.ndarray, offsets: np.ndarray, batch: Batch, job: Job, first: int) -> int:
    """Copy the rows from `first` on, scaled, and repeat the job's last to fill the room.

    Gives the first one's position. A row's *offset* is its own, less that.
    """
    scale = np.float32(1 / math.sqrt(batch.query.shape[2]) / math.log(2))
    first_token = token_and_head(batch, job, first)[0]
    for row in range(len(queries)):
        token, head = token_and_head(batch, job, min(first + row, job.rows - 1))
        offsets[row] = token - first_token
        for column in range(0, queries.shape[1], _STEP):
            keep_rolled()
            store(queries, (row, column), load(batch.query, (token, head, column), _STEP) * scale)
    return batch.positions[first_token]


@inlined
def rotate(out: np.ndarray, rows: np.ndarray, count: int, turn: np.ndarray) -> None:
    """Turn the first `count` rows. Dimensions past the rotary width are not written."""
    pairs = turn.shape[1]
    for pair in range(0, pairs, _STEP):
        keep_rolled()
        cos, sin = load(turn, (0, pair), _STEP), load(turn, (1, pair), _STEP)
        for row in range(count):
            keep_rolled()
            first, second = load(rows, (row, pair), _STEP), load(rows, (row, pairs + pair), _STEP)
            store(out, (row, pair), first * cos - second * sin)
            store(out, (row, pairs + pair), second * cos + first * sin)


@inlined
def set_turn(turn: np.ndarray, batch: Batch, distance: int) -> None:
    """Cosines and sines, as `Rope.turn` gives them."""
    for pair in range(0, turn.shape[1], _STEP):
        keep_rolled()
        whole = wrapped_product(load(batch.whole, (pair,), _STEP), distance)
        half = (whole + load(batch.remainder, (pair,), _STEP) * distance) * (math.pi / 2**32)
        cos, sin = _series(_COSINE, half * half), _series(_SINE, half * half) * half
        store(turn, (0, pair), (cos - sin) * (cos + sin))
        store(turn, (1, pair), 2 * sin * cos)


@inlined
def _series(terms: tuple, x: Any) -> Any:
    return (((((terms[6] * x + terms[5]) * x + terms[4]) * x + terms[3]) * x + terms[2]) * x + terms[1]) * x + terms[0]
