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

_NOWHERE = -1
_SHORTEST_PIECE = 4 * STEP  # with fewer slices, starting a job would cost more than it saves
# Merging has a static shape: it costs the same whether or not anything was split.
_MOST_SPLIT_TOKENS = 64
_MOST_PARTIAL_RESULTS = 2048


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

    job_count: Int[Array, "1"]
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
    """Where each token's rows start among the slabs' rows, or `_NOWHERE` for padding."""
    split_tokens: Int[Array, "_"]
    """The tokens whose results come in several pieces, padded with an index out of range."""
    split_sources: Int[Array, "_ _"]
    """As `sources`, for each piece of each of those tokens."""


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


def make_schedule(plan: Plan, kv_heads: int, group: int, window: int | None, blocks: int) -> Schedule:
    """Cut the plan into jobs that keep `blocks` thread blocks equally busy."""
    positions, slices = jnp.asarray(plan.positions), jnp.asarray(plan.slices)
    tokens = len(positions)
    tiles = jnp.asarray(plan.tiles)[:tokens]  # any later tile is padding
    first_query, queries, first_slice, stop_slice = tiles.T
    if window is not None:
        first_slice = _first_slice_to_reach(positions[first_query] - window + 1, slices, first_slice, stop_slice)
    bands, slabs = _ceil_divide(queries * group, JOB_ROWS), _ceil_divide(queries * group, SLAB)

    # Aim for two jobs a block. Rounding down, the tiles that are split make at most `wanted_jobs` between them.
    wanted_jobs, split_tokens = max(1, 2 * blocks // kv_heads), min(tokens, _MOST_SPLIT_TOKENS)
    most_pieces = max(1, min(blocks // kv_heads, _MOST_PARTIAL_RESULTS // split_tokens))
    lengths = stop_slice - first_slice
    piece_length = jnp.maximum(_ceil_divide((bands * lengths).sum(), wanted_jobs), _SHORTEST_PIECE)
    pieces = _ration(jnp.clip(lengths // piece_length, 1, most_pieces), queries)
    first_slab = jnp.cumsum(slabs * pieces) - slabs * pieces
    cuts = _Cuts(first_query, queries, first_slice, stop_slice, bands, pieces, slabs, first_slab)

    jobs = _jobs(cuts, positions, group, capacity=len(tiles) + tokens * group // JOB_ROWS + wanted_jobs)
    work = Work((bands * pieces).sum(keepdims=True), jobs, slices, _run_stops(slices), _whole_from(slices))
    most_slabs = len(tiles) + tokens * group // SLAB + wanted_jobs * (JOB_ROWS // SLAB)
    within = jnp.arange(tokens)[:, None] - first_query
    sources = jnp.where((within >= 0) & (within < queries), first_slab * SLAB + within * group, _NOWHERE).max(1)
    return Schedule(work, most_slabs, sources, *_splits(cuts, group, tokens, split_tokens, most_pieces))


def collect(
    schedule: Schedule,
    means: Float[Array, "kv_head _ dim"],
    log_totals: Float[Array, "kv_head _"],
    sinks: Float[Array, "head"] | None,
    group: int,
) -> Float[Array, "token kv_head _ dim"]:
    """Each token's result, from the slabs' weighted means of values and the logarithms of their total weights."""

    def gather(sources: Array) -> tuple[Array, Array]:
        # Slabs that no job wrote may hold NaN, so what is read of them is replaced, not multiplied by zero.
        used = (sources != _NOWHERE)[..., None, None]
        rows = jnp.arange(len(means))[:, None], jnp.maximum(sources, 0)[..., None, None] + jnp.arange(group)
        return jnp.where(used[..., None], means[rows], 0).astype(jnp.float32), jnp.where(used, log_totals[rows], HIDDEN)

    whole, whole_logits = gather(schedule.sources)
    parts, part_logits = gather(schedule.split_sources)
    totals = jax.nn.logsumexp(part_logits, axis=1, keepdims=True)
    if sinks is not None:
        # A sink is one more piece, whose mean is zero.
        sinks = sinks.reshape(-1, group)
        whole, totals = whole * jax.nn.sigmoid(whole_logits - sinks)[..., None], jnp.logaddexp(totals, sinks)
    merged = (jnp.exp(part_logits - totals)[..., None] * parts).sum(1)
    return whole.at[schedule.split_tokens].set(merged, mode="drop")


def _jobs(cuts: _Cuts, positions: Int[Array, "token"], group: int, capacity: int) -> Jobs:
    tile, within = _spread(cuts.bands * cuts.pieces, capacity)
    cut = _Cuts(*(column[tile] for column in cuts))
    piece, band = jnp.divmod(within, jnp.maximum(cut.bands, 1))
    steps = _ceil_divide(cut.stop_slice - cut.first_slice, STEP)
    jobs = Jobs(
        first_row=cut.first_query * group + band * JOB_ROWS,
        rows=jnp.minimum(cut.queries * group - band * JOB_ROWS, JOB_ROWS),
        place=positions[cut.first_query] * group + band * JOB_ROWS,
        first_slice=cut.first_slice + steps * piece // cut.pieces * STEP,
        stop_slice=jnp.minimum(cut.first_slice + steps * (piece + 1) // cut.pieces * STEP, cut.stop_slice),
        first_slab=cut.first_slab + piece * cut.slabs + band * (JOB_ROWS // SLAB),
    )
    order = jnp.argsort(jnp.where(within < cut.bands * cut.pieces, jobs.first_slice - jobs.stop_slice, 1))
    return Jobs(*(column[order] for column in jobs))


def _splits(cuts: _Cuts, group: int, tokens: int, capacity: int, most_pieces: int) -> tuple[Array, Array]:
    """A schedule's `split_tokens` and `split_sources`."""
    counts = jnp.where(cuts.pieces > 1, cuts.queries, 0)
    tile, within = _spread(counts, capacity)
    used, piece = within < counts[tile], jnp.arange(most_pieces)[:, None]
    sources = (cuts.first_slab[tile] + piece * cuts.slabs[tile]) * SLAB + within * group
    sources = jnp.where(used & (piece < cuts.pieces[tile]), sources, _NOWHERE)
    return jnp.where(used, cuts.first_query[tile] + within, tokens), sources.T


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
