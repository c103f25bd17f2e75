"""A job with a row in each lane, as in prefill. It copies keys to a block, turning them by their shift as it goes."""

from typing import Any, NamedTuple

import numba
import numpy as np

from akvjax.attention.cpu.job import HIDDEN, Batch, Job, rotate, set_turn, take_queries
from akvjax.attention.plan import LENGTH, POSITION, SHIFT, SLOT
from akvjax.cpu.multiply import multiply
from akvjax.cpu.pairs import STRETCH, round_columns, round_rows
from akvjax.cpu.simd import (
    LANES,
    exp2,
    inlined,
    inner,
    keep_rolled,
    load,
    maximum,
    prefetch,
    scratch,
    store,
    where_within,
    zeros,
)

_BLOCK = 96  # keys that are taken at once
_AHEAD = 2  # slices between the prefetch and the read


class Scratch(NamedTuple):
    """One thread's working memory."""

    queries: np.ndarray  # by [dim, row], as `mixed` and `added` are
    mixed: np.ndarray
    added: np.ndarray
    scores: np.ndarray  # by [key, row]
    keys: np.ndarray
    values: np.ndarray
    key_offsets: np.ndarray
    row_offsets: np.ndarray
    turn: np.ndarray


class Rounded(NamedTuple):
    """More of it, for products in `pairs`."""

    queries: np.ndarray
    weights: np.ndarray
    entries: np.ndarray  # the keys, and then the values
    key_units: np.ndarray
    value_units: np.ndarray


@numba.njit(no_cpython_wrapper=True)
def make_scratch(dim: int, frequencies: int) -> tuple[Scratch, Rounded]:
    work = Scratch(
        queries=scratch(dim, LANES),
        mixed=scratch(dim, LANES),
        added=scratch(dim, LANES),
        scores=scratch(_BLOCK, LANES),
        keys=scratch(_BLOCK, dim),
        values=scratch(_BLOCK, dim),
        key_offsets=scratch(1, _BLOCK)[0],
        row_offsets=scratch(1, LANES)[0],
        turn=scratch(2, frequencies),
    )
    return work, Rounded(
        queries=scratch(dim // 2, LANES).view(np.int32),
        weights=scratch(_BLOCK // 2, LANES).view(np.int32),
        entries=scratch(_BLOCK, dim).view(np.int32),
        key_units=scratch(_BLOCK, dim // STRETCH),
        value_units=scratch(dim, 1),
    )


@inner
def do(batch: Batch, job: Job, work: Scratch, rounded: Rounded | None, results: np.ndarray) -> None:
    dim, scores, mixed = batch.query.shape[2], work.scores, work.mixed
    origin = take_queries(work.keys[:LANES], work.row_offsets, batch, job, 0)  # on their way to being transposed
    totals, index, last = zeros(1, LANES)[0], job.first_slice, work.row_offsets[-1]
    for column in range(dim):
        store(mixed, (column, 0), totals)
        for row in range(LANES):
            work.queries[column, row] = work.keys[row, column]
    peaks, unit = totals + HIDDEN, totals + 1
    if rounded is not None:
        unit = round_columns(rounded.queries, work.queries)
    while index < job.stop_slice:
        index, count = _gather(batch, job, work, index, origin)
        _score(work, rounded, count)
        earlier = peaks
        for key in range(count):
            score, offset = load(scores, (key, 0), LANES) * unit, work.key_offsets[key]
            if offset > 0 or last - offset >= batch.window:
                score = where_within(load(work.row_offsets, (0,), LANES) - offset, 0, batch.window, score, HIDDEN)
            store(scores, (key, 0), score)
            peaks = maximum(peaks, score)
        # The online softmax: what was summed so far is rescaled to the new peak.
        kept = exp2(earlier - peaks)
        totals = totals * kept
        for key in range(count):
            keep_rolled()
            weights = exp2(load(scores, (key, 0), LANES) - peaks)
            store(scores, (key, 0), weights)
            totals = totals + weights
        added = _mix(work, rounded, count)
        for column in range(dim):
            store(
                mixed,
                (column, 0),
                load(mixed, (column, 0), LANES) * kept + load(work.added, (column, 0), LANES) * added,
            )
    store(scores, (0, 0), peaks)
    store(scores, (1, 0), totals)
    for row in range(job.rows):
        for column in range(dim):
            results[row, column] = mixed[column, row]
        results[row, dim], results[row, dim + 1] = scores[0, row], scores[1, row]


@inner
def _score(work: Scratch, rounded: Rounded | None, count: int) -> None:
    if rounded is None:
        multiply(work.scores, work.keys[:count], work.queries, False, None, None)
    else:
        round_rows(rounded.entries, rounded.key_units, work.keys[:count])
        multiply(work.scores, rounded.entries[:count], rounded.queries, False, rounded.key_units, None)


@inlined
def _mix(work: Scratch, rounded: Rounded | None, count: int) -> Any:
    """Set `added` to the block's weighted values. Gives the unit that each row's are in."""
    if rounded is None:
        multiply(work.added, work.values.T, work.scores[:count], False, None, None)
        return zeros(1, LANES)[0] + 1
    for column in range(0, work.values.shape[1], LANES):
        units = round_columns(rounded.entries[:, column:], work.values[:count, column:])
        store(rounded.value_units, (column, 0), units)
    unit = round_columns(rounded.weights, work.scores[:count])
    multiply(work.added, rounded.entries.T, rounded.weights[: (count + 1) // 2], False, rounded.value_units, None)
    return unit


@inner
def _gather(batch: Batch, job: Job, work: Scratch, index: int, origin: int) -> tuple[int, int]:
    """Fill the block from slice `index` on. Gives the first slice left out, and the number of keys."""
    keys, values = batch.pool[0, job.kv_head], batch.pool[1, job.kv_head]
    count, slices = 0, batch.slices[: job.stop_slice]
    while index < len(slices) and count + slices[index, LENGTH] <= _BLOCK:
        slot, length, shift = slices[index, SLOT], slices[index, LENGTH], slices[index, SHIFT]
        coming, offsets = slices[min(index + _AHEAD, len(slices) - 1), SLOT], work.key_offsets[count:]
        for column in range(0, keys.shape[1], LANES):
            for step in range(length):
                keep_rolled()
                prefetch(keys, (coming + step, column), LANES)
                prefetch(values, (coming + step, column), LANES)
                store(work.keys, (count + step, column), load(keys, (slot + step, column), LANES))
                store(work.values, (count + step, column), load(values, (slot + step, column), LANES))
                offsets[step] = slices[index, POSITION] + step - origin
        if shift:
            if index == job.first_slice or shift != slices[index - 1, SHIFT]:
                set_turn(work.turn, batch, shift)
            rotate(work.keys[count:], work.keys[count:], length, work.turn)
        count, index = count + length, index + 1
    return index, count
