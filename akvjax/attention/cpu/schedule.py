"""What happens around the jobs of CPU attention: the write before, the cutting of a plan into jobs, the merge after."""

import math

import numba
import numpy as np

from akvjax.attention.cpu.job import Batch, Job, token_and_head
from akvjax.attention.cpu.narrow import MOST_ROWS, MOST_SLICES
from akvjax.attention.plan import FIRST_QUERY, FIRST_SLICE, LENGTH, POSITION, QUERIES, STOP_SLICE
from akvjax.cpu.simd import LANES, inner, load, store, zeros


@inner
def write(entries: np.ndarray, new: np.ndarray, slots: np.ndarray, share: int, shares: int) -> None:
    """Store each token's keys, or its values, at its slot."""
    for token in range(share, len(new), shares):
        for kv_head in range(new.shape[1]):
            slot = slots[token]
            for column in range(new.shape[2]):
                entries[kv_head, slot, column] = new[token, kv_head, column]


def most_results(tokens: int, heads: int, kv_heads: int, slices: int) -> int:
    """A bound on the rows of all jobs. Only a segment's last tile has narrow jobs, so a slice is in one such tile."""
    return tokens * heads + slices // MOST_SLICES * max(heads, MOST_ROWS * kv_heads)


@numba.njit(error_model="numpy", no_cpython_wrapper=True)
def make_jobs(batch: Batch, tiles: np.ndarray) -> list[Job]:
    """A long context is split among narrow jobs, so that one request can fill every core."""
    kv_heads, slices = batch.pool.shape[1], batch.slices
    group, jobs, results = batch.query.shape[1] // kv_heads, [], 0
    for tile in range(len(tiles)):
        first_row = tiles[tile, FIRST_QUERY] * group
        stop_row = first_row + tiles[tile, QUERIES] * group
        while first_row < stop_row:
            wide = tiles[tile, QUERIES] > 1 and stop_row - first_row > LANES // 4
            rows = min(stop_row - first_row, LANES if wide else MOST_ROWS)
            earliest = batch.positions[first_row // group] - batch.window + 1
            latest = batch.positions[(first_row + rows - 1) // group]
            first, stop = int(np.intp(tiles[tile, FIRST_SLICE])), int(np.intp(tiles[tile, STOP_SLICE]))
            while slices[first, POSITION] + slices[first, LENGTH] <= earliest:
                first += 1
            while slices[stop - 1, POSITION] > latest:
                stop -= 1
            step = stop - first if wide else MOST_SLICES
            for kv_head in range(kv_heads):
                for start in range(first, stop, step):
                    jobs.append(Job(kv_head, first_row, rows, start, min(start + step, stop), results, wide))
                    results += rows
            first_row += rows
    return jobs


@inner
def clear(output: np.ndarray, sums: np.ndarray, sinks: np.ndarray, share: int, shares: int) -> None:
    """Start each row's softmax from its sink alone. `sums` holds a row's peak score and its sum of weights."""
    for token in range(share, len(output), shares):
        for head in range(output.shape[1]):
            sums[token, head, 0], sums[token, head, 1] = sinks[head] / math.log(2), 1
            for column in range(0, output.shape[2], LANES):
                store(output, (token, head, column), zeros(1, LANES)[0])


@inner
def merge(
    output: np.ndarray, sums: np.ndarray, batch: Batch, job: Job, results: np.ndarray, share: int, shares: int
) -> None:
    """Add a job's results to the weighted means in `output`."""
    dim = output.shape[2]
    for row in range(job.rows):
        token, head = token_and_head(batch, job, row)
        if token % shares == share:
            peak, lead = results[row, dim], results[row, dim] - sums[token, head, 0]
            lesser = np.exp2(-abs(lead))  # the side with the higher peak keeps its weights
            kept, added = (lesser, np.float32(1)) if lead > 0 else (np.float32(1), lesser)
            earlier = sums[token, head, 1] * kept
            total = earlier + results[row, dim + 1] * added
            sums[token, head, 0], sums[token, head, 1] = peak if lead > 0 else sums[token, head, 0], total
            for column in range(0, dim, LANES):
                mean = load(output, (token, head, column), LANES) * (earlier / total)
                store(output, (token, head, column), mean + load(results, (row, column), LANES) * (added / total))
