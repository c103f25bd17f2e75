"""A job of few rows, as in decode. It reads the pool in place, and turns its queries back for each run.

Rows are taken four at a time, as a *quad*. Keys are taken one at a time, so a slice costs only what it holds.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from akvjax.attention.cpu.job import HIDDEN, Batch, Job, rotate, set_turn, take_queries
from akvjax.attention.plan import LENGTH, PAGE, POSITION, SHIFT, SLOT
from akvjax.cpu.simd import (
    LANES,
    REGISTER,
    add_outer,
    add_products,
    exp2,
    inlined,
    inner,
    keep_rolled,
    load,
    maximum,
    prefetch,
    quad_sums,
    rolled,
    scratch,
    store,
    where_within,
    zeros,
)

MOST_ROWS, MOST_SLICES = 16, 64

_QUAD = 4
_AHEAD = 48  # keys or values between the prefetch and the read


class Scratch(NamedTuple):
    """One thread's working memory."""

    reads: np.ndarray  # the rows of the pool that a job reads: its keys, and then its values
    born: np.ndarray  # the queries as they came
    queries: np.ndarray
    offsets: np.ndarray
    scores: np.ndarray  # by [key, row]
    turn: np.ndarray


@numba.njit(no_cpython_wrapper=True)
def make_scratch(dim: int, frequencies: int) -> Scratch:
    keys, queries = (MOST_SLICES + 1) * PAGE, scratch(2 * _QUAD + 1, dim)
    parts = queries[:_QUAD], queries[_QUAD:-1], queries[-1], scratch(keys, _QUAD), scratch(2, frequencies)
    return Scratch(np.empty(2 * keys + _AHEAD, np.intp), *parts)


@inner
def do(batch: Batch, job: Job, work: Scratch, results: np.ndarray) -> None:
    entries, reads, scores = batch.pool[0, job.kv_head], work.reads, work.scores
    slices, dim = batch.slices[job.first_slice : job.stop_slice], entries.shape[1]
    count = _list_reads(reads, slices, batch.pool.shape[1] * len(entries))
    for at in range(_AHEAD):
        for column in range(0, dim, LANES):
            keep_rolled()
            prefetch(entries, (reads[at], column), LANES)
    values, coming = reads[count:], reads[count + _AHEAD :]
    for first in range(0, job.rows, _QUAD):
        rows = results[first : min(first + _QUAD, job.rows)]
        _score(batch, work, slices, entries, take_queries(work.born, work.offsets, batch, job, first))
        peaks, totals = _weigh(scores, count)
        for column in range(0, dim, LANES):
            sums = zeros(_QUAD, LANES)
            for key in range(count):
                prefetch(entries, (coming[key], column), LANES)
                sums = add_outer(sums, scores.T, (0, key), load(entries, (values[key], column), LANES))
            for row in range(len(rows)):
                store(rows, (row, column), sums[row])
        store(scores, (0, 0), peaks)  # to be read a lane at a time
        store(scores, (_QUAD, 0), totals)
        for row in range(len(rows)):
            rows[row, dim], rows[row, dim + 1] = scores[0, row], scores[_QUAD, row]


@inlined
def _list_reads(reads: np.ndarray, slices: np.ndarray, to_values: int) -> int:
    """Gives the number of keys. The last read is repeated, for the prefetch."""
    count = 0
    for index in range(len(slices)):
        page, slot = reads[count:], slices[index, SLOT]
        for step in range(PAGE):  # a fixed number, so that there is no loop
            page[step] = slot + step
        count += slices[index, LENGTH]
    values = reads[count:]
    for key in range(count):
        values[key] = reads[key] + to_values
    values[count : count + _AHEAD] = values[count - 1]
    return count


@inlined
def _score(batch: Batch, work: Scratch, slices: np.ndarray, entries: np.ndarray, origin: int) -> None:
    queries, reads, coming, offsets = work.queries, work.reads, work.reads[_AHEAD:], load(work.offsets, (0,), _QUAD)
    for row in range(_QUAD):
        for column in range(0, entries.shape[1], LANES):
            keep_rolled()
            store(queries, (row, column), load(work.born, (row, column), LANES))
    first, shift = 0, 0
    for index in range(len(slices)):
        if slices[index, SHIFT] != shift:
            shift = slices[index, SHIFT]
            set_turn(work.turn, batch, -shift)
            rotate(queries, work.born, _QUAD, work.turn)
        distance, length = origin - slices[index, POSITION], slices[index, LENGTH]
        hides = distance < length - 1 or distance + _QUAD > batch.window
        for key in range(first, first + length):
            sums, at, column = zeros(_QUAD, REGISTER), np.uintp(key), 0
            while True:  # a head is never empty
                keep_rolled()
                prefetch(entries, (coming[at], column), LANES)
                for lane in range(0, LANES, REGISTER):
                    numbers = load(entries, (reads[at], column + lane), REGISTER)
                    sums = add_products(sums, queries, (0, column + lane), numbers)
                column += LANES
                if column == entries.shape[1]:
                    break
            scores = quad_sums(sums)
            if hides:
                scores = where_within(offsets + (distance + first - key), 0, batch.window, scores, HIDDEN)
            store(work.scores, (key, 0), scores)
        first += length


@inlined
def _weigh(scores: np.ndarray, count: int) -> tuple[Any, Any]:
    """Replace scores with weights, four keys at a time. Gives each row's peak score and its sum of weights."""
    totals = zeros(1, 16)[0]
    peaks = totals + HIDDEN
    store(scores, (count, 0), peaks)
    for key in range(0, count, 4):
        peaks = maximum(peaks, load(scores, (key, 0), 16))
    peaks = maximum(peaks, rolled(peaks, 4))
    peaks = maximum(peaks, rolled(peaks, 8))
    for key in range(0, count, 4):
        weights = exp2(load(scores, (key, 0), 16) - peaks)
        store(scores, (key, 0), weights)
        totals = totals + weights
    totals = totals + rolled(totals, 4)
    return peaks, totals + rolled(totals, 8)
