"""From a plan to jobs of even size, and from the jobs' results back to tokens.

A *row* is one query head of one token. The heads that share a KV head are neighbouring rows, so one product serves
them all. A *job* is up to `JOB_ROWS` rows of one tile against one *piece* of its slices, and is run for each KV head.
It writes one *slab* of results for each `SLAB` rows.

A schedule depends on the plan and on static sizes alone, so XLA computes it once for all layers with the same window.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from akvjax.attention.plan import LENGTH, PAGE, POSITION, SHIFT, Plan
from akvjax.attention.reference import HIDDEN

SLAB = 64
"""The rows that one warpgroup computes: the height of a `wgmma`."""
JOB_ROWS = 2 * SLAB
STEP = 4
"""The slices that the kernel takes at once."""
NEVER = 2**30
"""A position that no query reaches."""

_SHORTEST_PIECE = 4 * STEP  # with fewer slices, starting a job would cost more than it saves
# Merging has a static shape, so it costs the product of these two whether or not anything was split.
_MOST_PIECES = 32
_MOST_SPLIT_TOKENS = 64


class Jobs(NamedTuple):
    """One entry for each job, longest first."""

    first_row: Array
    rows: Array
    place: Array
    """The first row's position times the group's size, plus its head's place in the group."""
    first_slice: Array
    stop_slice: Array
    first_slab: Array


class Work(NamedTuple):
    """What the kernel reads of a schedule."""

    count: Int[Array, "1"]
    jobs: Jobs
    slices: Int[Array, "slice 4"]
    run_stops: Int[Array, "slice"]
    """The next slice with another shift."""
    whole_from: Int[Array, "slice"]
    """The first position that sees every row of the `STEP` pages from this slice on, or `NEVER` if a row is dead."""


class Schedule(NamedTuple):
    work: Work
    slabs: int
    """A bound on the slabs that the jobs write."""
    sources: Int[Array, "token"]
    """Where each token's rows start among the slabs' rows, or -1 for padding."""
    split_tokens: Int[Array, " _"]
    """The tokens whose results come in several pieces, padded with an index out of range."""
    split_sources: Int[Array, "_ _"]
    """As `sources`, for each piece of each of those tokens."""


def make_schedule(plan: Plan, kv_heads: int, group: int, window: int | None, blocks: int) -> Schedule:
    """Cut the plan into jobs that keep `blocks` thread blocks equally busy."""
    positions, slices = jnp.asarray(plan.positions), jnp.asarray(plan.slices)
    tokens = len(positions)
    tiles = jnp.asarray(plan.tiles)[:tokens]
    first_query, queries, first_slice, stop_slice = tiles.T
    if window is not None:
        first_slice = _first_slice_to_reach(positions[first_query] - window + 1, slices, first_slice, stop_slice)
    rows, lengths = queries * group, stop_slice - first_slice
    bands, slabs = _ceil_divide(rows, JOB_ROWS), _ceil_divide(rows, SLAB)

    wanted_jobs = max(1, 2 * blocks // kv_heads)
    most_pieces = max(1, min(_MOST_PIECES, blocks // kv_heads))
    piece_length = jnp.maximum(_ceil_divide((bands * lengths).sum(), wanted_jobs), _SHORTEST_PIECE)
    pieces = _ration(jnp.clip(lengths // piece_length, 1, most_pieces), queries)

    # Pieces are rounded down, so the tiles that are split make at most `wanted_jobs` between them.
    tile, within = _spread(bands * pieces, len(tiles) + tokens * group // JOB_ROWS + wanted_jobs)
    piece, band = jnp.divmod(within, jnp.maximum(bands[tile], 1))
    first_slabs = jnp.cumsum(slabs * pieces) - slabs * pieces
    steps = _ceil_divide(lengths, STEP)[tile]
    jobs = Jobs(
        first_row=first_query[tile] * group + band * JOB_ROWS,
        rows=jnp.minimum(rows[tile] - band * JOB_ROWS, JOB_ROWS),
        place=positions[first_query[tile]] * group + band * JOB_ROWS,
        first_slice=first_slice[tile] + steps * piece // pieces[tile] * STEP,
        stop_slice=jnp.minimum(first_slice[tile] + steps * (piece + 1) // pieces[tile] * STEP, stop_slice[tile]),
        first_slab=first_slabs[tile] + piece * slabs[tile] + band * (JOB_ROWS // SLAB),
    )
    count = (bands * pieces).sum(keepdims=True)
    order = jnp.argsort(jnp.where(jnp.arange(len(tile)) < count, jobs.first_slice - jobs.stop_slice, 1))
    work = Work(count, Jobs(*(column[order] for column in jobs)), slices, _run_stops(slices), _whole_from(slices))

    tile, within = _spread(queries, tokens)
    sources = jnp.where(within < queries[tile], first_slabs[tile] * SLAB + within * group, -1)
    tile, within = _spread(jnp.where(pieces > 1, queries, 0), min(tokens, _MOST_SPLIT_TOKENS))
    split_tokens = jnp.where((pieces[tile] > 1) & (within < queries[tile]), first_query[tile] + within, tokens)
    piece = jnp.arange(most_pieces)
    split_sources = (first_slabs[tile, None] + piece * slabs[tile, None]) * SLAB + within[:, None] * group
    split_sources = jnp.where((split_tokens[:, None] < tokens) & (piece < pieces[tile, None]), split_sources, -1)
    most_slabs = len(tiles) + tokens * group // SLAB + wanted_jobs * (JOB_ROWS // SLAB)
    return Schedule(work, most_slabs, sources, split_tokens, split_sources)


def collect(
    schedule: Schedule,
    means: Float[Array, "kv_head _ dim"],
    log_totals: Float[Array, "kv_head _"],
    sinks: Float[Array, "kv_head _"],
) -> Float[Array, "token kv_head _ dim"]:
    """Each token's result, from the slabs' weighted means of values and the logarithms of their total weights."""
    kv_heads, group = sinks.shape

    def merge(sources: Int[Array, "_ _"]) -> Array:
        # Slabs that no job wrote may hold NaN, so what is read of them is replaced, not multiplied by zero.
        used = (sources >= 0)[..., None, None]
        rows = jnp.arange(kv_heads)[:, None], jnp.maximum(sources, 0)[..., None, None] + jnp.arange(group)
        logits = jnp.where(used, log_totals[rows], HIDDEN)
        # A sink is one more piece, whose mean is zero.
        total = jnp.logaddexp(jax.nn.logsumexp(logits, axis=1, keepdims=True), sinks)
        return jnp.where(used[..., None], jnp.exp(logits - total)[..., None] * means[rows], 0).sum(1)

    whole = merge(schedule.sources[:, None])
    return whole.at[schedule.split_tokens].set(merge(schedule.split_sources), mode="drop")


def _ceil_divide(dividend: Array, divisor: int) -> Array:
    return (dividend + divisor - 1) // divisor


def _spread(counts: Int[Array, "tile"], capacity: int) -> tuple[Array, Array]:
    """Lay out `counts` items for each tile. Give each item's tile, and its place there: past the count for padding."""
    stops, items = jnp.cumsum(counts), jnp.arange(capacity)
    tile = (items[:, None] >= stops[:-1]).sum(1)
    return tile, items - (stops - counts)[tile]


def _ration(pieces: Int[Array, "tile"], queries: Int[Array, "tile"]) -> Int[Array, "tile"]:
    """Split only as many tokens as can be merged. Small tiles go first, so that no prefill crowds out a decode."""
    rank = queries * len(queries) + jnp.arange(len(queries))
    taken = jnp.where((rank <= rank[:, None]) & (pieces > 1), queries, 0).sum(1)
    return jnp.where(taken <= _MOST_SPLIT_TOKENS, pieces, 1)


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


def _run_stops(slices: Int[Array, "slice 4"]) -> Int[Array, "slice"]:
    shifts = slices[:, SHIFT]
    stops = jnp.where(shifts != jnp.roll(shifts, -1), jnp.arange(len(slices)) + 1, len(slices))
    return lax.cummin(stops, reverse=True)


def _whole_from(slices: Int[Array, "slice 4"]) -> Int[Array, "slice"]:
    ahead = jnp.stack([jnp.roll(slices, -distance, axis=0) for distance in range(STEP)])
    return jnp.where((ahead[..., LENGTH] == PAGE).all(0), ahead[-1, :, POSITION] + PAGE - 1, NEVER)
