"""From a plan to jobs of even size, and from the jobs' results back to tokens.

A *row* is one query head of one token. The heads that share a KV head are neighbouring rows, so one product serves
them all. A *job* is up to `JOB_ROWS` rows of one tile against one *piece* of its slices, and is run for each KV head.
It writes one *slab* of results for each `SLAB` rows.

A schedule depends on the plan and on static sizes alone, so XLA computes it once for all layers with the same window.
"""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from akvjax.attention.plan import LENGTH, PAGE, POSITION, SHIFT, Plan
from akvjax.attention.reference import HIDDEN
from akvjax.cache.timeline import NEVER

SLAB = 64
"""The rows of one product by a warpgroup."""
JOB_ROWS = 2 * SLAB

_NOWHERE = -1
# Merging has a static shape: it costs the same whether or not anything was split.
_MOST_PARTIAL_RESULTS = 2048
_MOST_FINE_TOKENS = 64


class Job(NamedTuple):
    first_row: Array
    rows: Array
    place: Array
    """The first row's position times the group's size, plus its head's place in the group."""
    first_slice: Array
    stop_slice: Array
    first_slab: Array


class Work(NamedTuple):
    """What the kernel reads of a schedule."""

    jobs: Int[Array, "_ 6"]
    """The fields of each `Job`, longest first, then at least one job of no rows."""
    slices: Int[Array, "_ 4"]
    """The plan's, followed by a step of padding."""
    step_slices: Int[Array, "slice"]
    """The slices in a step from this one: as many as the kernel takes, or fewer if the shift changes sooner."""
    whole_from: Int[Array, "slice"]
    """The first position that sees every row of a full step from this slice on, or `NEVER` if a row is dead."""


class Schedule(NamedTuple):
    work: Work
    slabs: int
    """A bound on the slabs that the jobs write."""
    sources: Int[Array, "token _"]
    """Where the rows of each token's pieces start among the slabs' rows, or `_NOWHERE`."""
    fine_tokens: Int[Array, "_"]
    """The tokens with more pieces than `sources` holds, padded with an index out of range."""
    fine_sources: Int[Array, "_ _"]
    """As `sources`, for those tokens."""


class _Cuts(NamedTuple):
    """How each tile is cut: its rows into bands of `JOB_ROWS`, and its slices into pieces."""

    first_query: Array
    queries: Array
    first_slice: Array
    stop_slice: Array
    bands: Array
    pieces: Array
    slabs: Array
    """For each piece."""
    first_slab: Array


def make_schedule(plan: Plan, kv_heads: int, group: int, window: int | None, blocks: int, step: int) -> Schedule:
    """Cut the plan into jobs that keep `blocks` thread blocks equally busy, as they take `step` slices at once."""
    positions, slices = jnp.asarray(plan.positions), jnp.asarray(plan.slices)
    tokens = len(positions)
    tiles = jnp.asarray(plan.tiles)[:tokens]  # any later tile is padding
    first_query, queries, first_slice, stop_slice = tiles.T
    if window is not None:
        first_slice = _first_slice_to_reach(positions[first_query] - window + 1, slices, first_slice, stop_slice)
    bands, slabs = _ceil_divide(queries * group, JOB_ROWS), _ceil_divide(queries * group, SLAB)

    # Any token may have `coarse` pieces, and a few may have `fine`.
    fine = max(1, min(blocks // kv_heads, _MOST_PARTIAL_RESULTS // min(tokens, _MOST_FINE_TOKENS)))
    coarse = max(1, min(fine, _MOST_PARTIAL_RESULTS // tokens))
    # Aim for two jobs a block. Rounding down, the tiles that are split make at most `wanted_jobs` between them.
    wanted_jobs = max(1, 2 * blocks // kv_heads)
    steps = _ceil_divide(stop_slice - first_slice, step)
    pieces = jnp.minimum(wanted_jobs * steps // jnp.maximum((bands * steps).sum(), 1), steps)
    pieces = _ration(jnp.clip(pieces, 1, fine), queries, coarse)
    first_slab = jnp.cumsum(slabs * pieces) - slabs * pieces
    cuts = _Cuts(first_query, queries, first_slice, stop_slice, bands, pieces, slabs, first_slab)

    jobs = _jobs(cuts, positions, group, step, capacity=len(tiles) + tokens * group // JOB_ROWS + wanted_jobs + 1)
    most_slabs = len(tiles) + tokens * group // SLAB + wanted_jobs * (JOB_ROWS // SLAB)
    _, sources = _sources(cuts, queries, group, tokens, coarse, tokens)
    fine_queries, fine_tokens = jnp.where(pieces > coarse, queries, 0), _MOST_FINE_TOKENS if fine > coarse else 0
    finely_cut = _sources(cuts, fine_queries, group, fine_tokens, fine, tokens)
    return Schedule(Work(jobs, *_steps(slices, step)), most_slabs, sources, *finely_cut)


def collect(
    schedule: Schedule,
    means: Float[Array, "kv_head _ dim"],
    log_totals: Float[Array, "kv_head _"],
    sinks: Float[Array, "head"] | None,
    group: int,
) -> Float[Array, "token kv_head _ dim"]:
    """Each token's result, from the slabs' weighted means of values and the logarithms of their total weights."""
    kv_heads, rows, dim = means.shape
    # A sink is one more piece, whose mean is zero.
    sink = HIDDEN if sinks is None else sinks.reshape(kv_heads, group, 1)
    offsets = jnp.arange(kv_heads)[:, None] * rows + jnp.arange(group)

    def piece(source: Array) -> tuple[Array, Array]:
        # Slabs that no job wrote may hold NaN, so what is read of them is replaced, not multiplied by zero.
        used, own = source[..., None] != _NOWHERE, jnp.maximum(source, 0) + offsets
        logit, mean = _take(log_totals.ravel(), own[..., None].repeat(dim, -1)), _take(means.reshape(-1, dim), own)
        return jnp.where(used, logit, HIDDEN), jnp.where(used, mean, 0).astype(jnp.float32)

    def merge(sources: Array) -> Array:
        # Unrolled, and with weights for every element: XLA would give each reduction or broadcast a launch of its own.
        logits, parts = zip(*map(piece, sources.T[..., None, None]), strict=True)
        peak = reduce(jnp.maximum, logits, sink)
        weights = [jnp.exp(logit - peak) for logit in logits]
        return sum(map(jnp.multiply, weights, parts)) / sum(weights, jnp.exp(sink - peak))

    results = merge(schedule.sources)
    if len(schedule.fine_tokens):
        return results.at[schedule.fine_tokens].set(merge(schedule.fine_sources), mode="drop")
    return results


def _take(array: Array, rows: Array) -> Array:
    """By rows: XLA then loads whole vectors, and an index cannot outgrow 32 bits."""
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _jobs(cuts: _Cuts, positions: Int[Array, "token"], group: int, step: int, capacity: int) -> Int[Array, "_ 6"]:
    cut, within, used = _spread(cuts, cuts.bands * cuts.pieces, capacity)
    piece, band = jnp.divmod(within, jnp.maximum(cut.bands, 1))
    steps = _ceil_divide(cut.stop_slice - cut.first_slice, step)
    jobs = Job(
        first_row=cut.first_query * group + band * JOB_ROWS,
        rows=jnp.where(used, jnp.minimum(cut.queries * group - band * JOB_ROWS, JOB_ROWS), 0),
        place=positions[cut.first_query] * group + band * JOB_ROWS,
        first_slice=cut.first_slice + steps * piece // cut.pieces * step,
        stop_slice=jnp.minimum(cut.first_slice + steps * (piece + 1) // cut.pieces * step, cut.stop_slice),
        first_slab=cut.first_slab + piece * cut.slabs + band * (JOB_ROWS // SLAB),
    )
    return jnp.stack(jobs, 1)[jnp.argsort(jnp.where(used, jobs.first_slice - jobs.stop_slice, 1))]


def _sources(cuts: _Cuts, queries: Array, group: int, capacity: int, pieces: int, tokens: int) -> tuple[Array, Array]:
    """List this many `queries` of each tile: their tokens, and where the rows of each of their pieces start."""
    cut, within, used = _spread(cuts, queries, capacity)
    piece = jnp.arange(pieces)[:, None]
    sources = (cut.first_slab + piece * cut.slabs) * SLAB + within * group
    sources = jnp.where(used & (piece < cut.pieces), sources, _NOWHERE)
    return jnp.where(used, cut.first_query + within, tokens), sources.T


def _ceil_divide(dividend: Array, divisor: int) -> Array:
    return (dividend + divisor - 1) // divisor


def _spread(cuts: _Cuts, counts: Int[Array, "tile"], capacity: int) -> tuple[_Cuts, Array, Array]:
    """Lay out `counts` items for each tile. Give each item's tile, its place there, and whether it is not padding."""
    stops, items = jnp.cumsum(counts), jnp.arange(capacity)
    tile = (items[:, None] >= stops[:-1]).sum(1)
    return _Cuts(*(column[tile] for column in cuts)), items - (stops - counts)[tile], items < stops[-1]


def _ration(pieces: Int[Array, "tile"], queries: Int[Array, "tile"], coarse: int) -> Int[Array, "tile"]:
    """Let few tokens have more than `coarse` pieces. Small tiles go first, so that no prefill crowds out a decode."""
    rank = queries * len(queries) + jnp.arange(len(queries))
    taken = jnp.where((rank <= rank[:, None]) & (pieces > coarse), queries, 0).sum(1)
    return jnp.where(taken <= _MOST_FINE_TOKENS, pieces, jnp.minimum(pieces, coarse))


def _first_slice_to_reach(
    position: Int[Array, "tile"], slices: Int[Array, "slice 4"], first: Int[Array, "tile"], stop: Int[Array, "tile"]
) -> Int[Array, "tile"]:
    """The first of each tile's slices with a key at or after `position`.

    A coarse search and then a fine one: bisection would be a chain of many tiny launches.
    """
    probes = int(len(slices) ** 0.5) + 1
    for stride in (probes, 1):
        probed = first[:, None] + stride * jnp.arange(1, probes + 1) - 1
        behind = slices[probed, POSITION] + slices[probed, LENGTH] <= position[:, None]
        first += stride * (behind & (probed < stop[:, None])).sum(1)
    return first


def _steps(slices: Int[Array, "slice 4"], step: int) -> tuple[Int[Array, "_ 4"], Int[Array, "slice"], Array]:
    """`Work.slices`, `step_slices` and `whole_from`."""
    padded = jnp.pad(slices, [(0, step), (0, 0)])
    ahead = jnp.stack([padded[distance : distance + len(slices)] for distance in range(step)])
    lengths = jnp.where(ahead[..., SHIFT] == slices[:, SHIFT], step, jnp.arange(step)[:, None]).min(0)
    whole_from = jnp.where((ahead[..., LENGTH] == PAGE).all(0), ahead[-1, :, POSITION] + PAGE - 1, NEVER)
    return padded, lengths, whole_from
