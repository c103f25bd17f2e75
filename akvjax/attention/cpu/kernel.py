"""One job of CPU attention: some *rows* of a tile, each one query head of one token, against some of its slices.

A *wide* job has a row in each lane. It copies keys to a scratch block, turning them by their shift as it goes.
A *narrow* job has too few rows for that, as in decode. It reads the pool in place and turns its queries back instead.

Either leaves, for each row, the values' weighted sum, then the peak score and the sum of weights. Scores are in base 2.
"""

import math
from typing import NamedTuple

import numba
import numpy as np

from akvjax.attention.plan import LENGTH, PAGE, POSITION, SHIFT, SLOT
from akvjax.cpu.product import multiply
from akvjax.cpu.simd import (
    LANES,
    REGISTER,
    add_products,
    exp2,
    inlined,
    inner,
    largest,
    load,
    maximum,
    prefetch,
    row_sums,
    scratch,
    store,
    summed,
    where_within,
    zeros,
)

HIDDEN = np.float32(-1e30)
NARROW_ROWS, NARROW_SLICES = 16, 32
"""The most that a narrow job takes."""

_BLOCK = 96  # keys that a wide job takes at once
_AHEAD = 2  # slices between the prefetch and the read
_STEPS = np.arange(PAGE, dtype=np.float32)
_SINE = tuple(np.float32((-1) ** n / math.factorial(2 * n + 1)) for n in range(6, -1, -1))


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


class Scratch(NamedTuple):
    """One thread's working memory. Wide jobs use it by [dim or key, row], and narrow ones by [row, dim or key]."""

    queries: np.ndarray
    scores: np.ndarray
    wide_queries: np.ndarray
    wide_scores: np.ndarray
    mixed: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    key_offsets: np.ndarray
    row_offsets: np.ndarray  # offsets are positions, less that of the job's first row
    turn: np.ndarray


@numba.njit(no_cpython_wrapper=True)
def make_scratch(dim: int, pairs: int) -> Scratch:
    narrow = scratch(NARROW_ROWS, dim), scratch(NARROW_ROWS, NARROW_SLICES * PAGE)
    wide = scratch(dim, LANES), scratch(_BLOCK, LANES), scratch(dim, LANES), scratch(_BLOCK, dim), scratch(_BLOCK, dim)
    return Scratch(*narrow, *wide, scratch(1, _BLOCK)[0], scratch(1, LANES)[0], scratch(2, pairs))


@inlined
def token_and_head(batch: Batch, job: Job, row: int) -> tuple[int, int]:
    group = batch.query.shape[1] // batch.pool.shape[1]
    token, member = divmod(job.first_row + row, group)
    return token, job.kv_head * group + member


@inner
def _begin(batch: Batch, job: Job, work: Scratch) -> tuple[int, np.float32]:
    """Set the rows' offsets. Gives the first row's position, and the scale of the scores."""
    first_token = token_and_head(batch, job, 0)[0]
    for row in range(len(work.row_offsets) if job.wide else job.rows):
        work.row_offsets[row] = token_and_head(batch, job, min(row, job.rows - 1))[0] - first_token
    return batch.positions[first_token], np.float32(1 / math.sqrt(batch.query.shape[2]) / math.log(2))


@inner
def do_narrow(batch: Batch, job: Job, work: Scratch, results: np.ndarray) -> None:
    origin, scale = _begin(batch, job, work)
    dim, keys, values = batch.query.shape[2], batch.pool[0, job.kv_head], batch.pool[1, job.kv_head]
    slices, scores = batch.slices[job.first_slice : job.stop_slice], work.scores[: job.rows]
    for index in range(len(slices)):
        _prefetch_slice(keys, slices, index + _AHEAD)
        _prefetch_slice(values, slices, index)
        shift, skipped = slices[index, SHIFT], slices[index, SLOT] % PAGE
        if index == 0 or shift != slices[index - 1, SHIFT]:
            _set_turn(work.turn, batch, -shift)
            for row in range(job.rows):
                token, head = token_and_head(batch, job, row)
                for column in range(0, dim, LANES):
                    store(work.queries, (row, column), load(batch.query, (token, head, column), LANES) * scale)
                _rotate(work.queries, row, work.turn)
        # The whole page is scored, and then what lies outside the slice or the window is hidden.
        for row in range(job.rows):
            sums, page = zeros(PAGE, REGISTER), slices[index, SLOT] - skipped
            for column in range(0, dim, REGISTER):
                sums = add_products(sums, keys, (page, column), load(work.queries, (row, column), REGISTER))
            reach = origin + np.intp(work.row_offsets[row]) - slices[index, POSITION] + 1
            start, stop = skipped + max(reach - batch.window, 0), skipped + min(reach, slices[index, LENGTH])
            store(
                scores, (row, index * PAGE), where_within(load(_STEPS, (0,), PAGE), start, stop, row_sums(sums), HIDDEN)
            )
    for row in range(job.rows):
        peaks, totals = load(scores, (row, 0), PAGE), zeros(1, PAGE)[0]
        for index in range(1, len(slices)):
            peaks = maximum(peaks, load(scores, (row, index * PAGE), PAGE))
        peak = largest(peaks)
        for index in range(len(slices)):
            weights = exp2(load(scores, (row, index * PAGE), PAGE) - peak)
            store(scores, (row, index * PAGE), weights)
            totals = totals + weights
        results[row, dim], results[row, dim + 1] = peak, summed(totals)
    for index in range(len(slices)):
        slot = slices[index, SLOT]
        for column in range(0, dim, LANES):
            rows = values[slot : slot + slices[index, LENGTH], column:]
            multiply(results[:, column:], scores[:, index * PAGE + slot % PAGE :], rows, index > 0, None)


@inner
def do_wide(batch: Batch, job: Job, work: Scratch, results: np.ndarray) -> None:
    origin, scale = _begin(batch, job, work)
    dim, scores, mixed = batch.query.shape[2], work.wide_scores, work.mixed
    for row in range(mixed.shape[1]):
        token, head = token_and_head(batch, job, min(row, job.rows - 1))
        for column in range(dim):
            work.wide_queries[column, row] = batch.query[token, head, column] * scale
    totals, index, last = zeros(1, LANES)[0], job.first_slice, work.row_offsets[-1]
    peaks = totals + HIDDEN
    for column in range(dim):
        store(mixed, (column, 0), totals)
    while index < job.stop_slice:
        index, count = _gather(batch, job, work, index, origin)
        multiply(scores, work.keys[:count], work.wide_queries, False, None)
        earlier = peaks
        for key in range(count):
            score, offset = load(scores, (key, 0), LANES), work.key_offsets[key]
            if offset > 0 or last - offset >= batch.window:
                score = where_within(load(work.row_offsets, (0,), LANES) - offset, 0, batch.window, score, HIDDEN)
                store(scores, (key, 0), score)
            peaks = maximum(peaks, score)
        # The online softmax: what was summed so far is rescaled to the new peak.
        kept = exp2(earlier - peaks)
        totals = totals * kept
        for column in range(dim):
            store(mixed, (column, 0), load(mixed, (column, 0), LANES) * kept)
        for key in range(count):
            weights = exp2(load(scores, (key, 0), LANES) - peaks)
            store(scores, (key, 0), weights)
            totals = totals + weights
        multiply(mixed, work.values.T, scores[:count], True, None)
    store(scores, (0, 0), peaks)
    store(scores, (1, 0), totals)
    for row in range(job.rows):
        for column in range(dim):
            results[row, column] = mixed[column, row]
        results[row, dim], results[row, dim + 1] = scores[0, row], scores[1, row]


@inner
def _gather(batch: Batch, job: Job, work: Scratch, index: int, origin: int) -> tuple[int, int]:
    """Fill the scratch block from slice `index` on. Gives the first slice left out, and the number of keys."""
    keys, values = batch.pool[0, job.kv_head], batch.pool[1, job.kv_head]
    count, slices = 0, batch.slices[: job.stop_slice]
    while index < len(slices) and count + slices[index, LENGTH] <= _BLOCK:
        _prefetch_slice(keys, slices, index + _AHEAD)
        _prefetch_slice(values, slices, index + _AHEAD)
        slot, shift = slices[index, SLOT], slices[index, SHIFT]
        if index == job.first_slice or shift != slices[index - 1, SHIFT]:
            _set_turn(work.turn, batch, shift)
        for step in range(slices[index, LENGTH]):
            for column in range(0, keys.shape[1], LANES):
                store(work.keys, (count, column), load(keys, (slot + step, column), LANES))
                store(work.values, (count, column), load(values, (slot + step, column), LANES))
            if shift:
                _rotate(work.keys, count, work.turn)
            work.key_offsets[count] = slices[index, POSITION] + step - origin
            count += 1
        index += 1
    return index, count


@inlined
def _prefetch_slice(entries: np.ndarray, slices: np.ndarray, index: int) -> None:
    if index < len(slices):
        for slot in range(slices[index, SLOT], slices[index, SLOT] + slices[index, LENGTH]):
            for column in range(0, entries.shape[1], LANES):
                prefetch(entries, (slot, column), LANES)


@inlined
def _rotate(matrix: np.ndarray, row: int, turn: np.ndarray) -> None:
    pairs = turn.shape[1]
    for pair in range(0, pairs, 8):
        cos, sin = load(turn, (0, pair), 8), load(turn, (1, pair), 8)
        first, second = load(matrix, (row, pair), 8), load(matrix, (row, pairs + pair), 8)
        store(matrix, (row, pair), first * cos - second * sin)
        store(matrix, (row, pairs + pair), second * cos + first * sin)


@inner
def _set_turn(turn: np.ndarray, batch: Batch, distance: int) -> None:
    """Cosines and sines, as `Rope.turn` gives them."""
    for pair in range(len(batch.whole)):
        phase = distance * batch.whole[pair] + np.int32(np.float32(distance) * batch.remainder[pair])
        turn[0, pair], turn[1, pair] = _sine(np.int32(phase + 2**30)), _sine(np.int32(phase))


@inlined
def _sine(phase: np.int32) -> np.float32:
    """The sine of a phase in 2**-32ths of a revolution, as a polynomial that the caller's loop can vectorise."""
    size = abs(np.float32(phase))
    x = np.copysign(min(size, np.float32(2**31) - size), np.float32(phase)) * np.float32(math.tau / 2**32)
    series = np.float32(0)
    for term in _SINE:
        series = series * (x * x) + term
    return series * x
