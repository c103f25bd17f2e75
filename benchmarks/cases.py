"""What attention is timed on: the shape of a layer, the histories of a batch, and their plans."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from akvjax.attention.backends import sixteen_bits
from akvjax.attention.plan import PAGE, TILE, Plan, PlanBuilder, slices_seen_by
from akvjax.cache.history import History
from akvjax.cache.timeline import Timeline
from akvjax.rope import Rope

K = 1024
Requests = tuple[tuple[History, int], ...]
"""Each request's history, and how many of its last tokens are queries."""
Segment = tuple[list[int], np.ndarray]
"""The slots of some queries, and the slices that they read."""


@dataclass(frozen=True)
class Layer:
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    pool: str | None = None
    """The pool's dtype, if it is not the device's 16-bit one."""
    window: int | None = None
    sinks: bool = False
    rotary: float = 1.0

    @property
    def dtype(self) -> str:
        return self.pool or sixteen_bits()

    def options(self) -> dict[str, Any]:
        sinks = np.linspace(-1, 3, self.heads, dtype=np.float32) if self.sinks else None
        rope = Rope.from_parameters({"rope_theta": 1e6, "partial_rotary_factor": self.rotary}, self.dim)
        return {"rope": rope, "window": self.window, "sinks": sinks}


def plain(length: int) -> History:
    return History().append(np.zeros(length, np.int32))


def surviving_runs(runs: int) -> History:
    """Runs of 30 to 500 tokens, with a dropped stretch after each, so that each has its own shift."""
    history = History()
    for length, gap in np.random.default_rng(0).integers(30, 501, (runs, 2)).tolist():
        stop = len(history) + length + gap
        history = history.append([0] * (length + gap)).drop(range(stop - gap, stop))
    return history.repos().append([0])


def rolling_drop(length: int, keep: int = 12, shrink: int = 1) -> History:
    """Turns of 30 to 500 tokens and a tool result of 200 to 2,000, over `shrink`. Each drops an old result."""
    random, history, results = np.random.default_rng(0), History(), []
    while len(history) < length:
        if len(results) > keep:
            history = history.drop(results.pop(0)).repos()
        start = len(history) + int(random.integers(30, 501)) // shrink
        results.append(range(start, start + int(random.integers(200, 2001)) // shrink))
        history = history.append([0] * (min(results[-1].stop, length) - len(history)))
    return history


def pages_for(requests: Requests) -> int:
    return sum(-(-len(history) // PAGE) for history, _ in requests)


def segments(requests: Requests) -> Iterator[Segment]:
    """Pages are shuffled, as a pool's are after some use."""
    pages = iter(1 + np.random.default_rng(0).permutation(pages_for(requests)))
    for history, queries in requests:
        timeline, length = Timeline(history), len(history)
        slots = (np.fromiter(pages, int, -(-length // PAGE))[:, None] * PAGE + np.arange(PAGE)).ravel()
        for start, stop in timeline.segments(length):
            if stop > length - queries:
                yield slots[max(start, length - queries) : stop].tolist(), slices_seen_by(timeline, stop - 1, slots)


def plan_of(parts: list[Segment], multiple: int = 8) -> Plan:
    """One pass, padded to a multiple of this many tokens. Like the engine's, its table of slices has room to spare."""
    builder = PlanBuilder()
    for part in parts:
        builder.add(*part)
    tokens = -(-len(builder.slots) // multiple) * multiple
    slices = max(16 * K, 1 << builder.slice_count.bit_length())
    return builder.build(tokens, min(tokens, tokens // TILE + 128), slices)


def work_of(layer: Layer, plan: Plan) -> tuple[int, int]:
    """The bytes of visible keys and values, counted once for each tile, and the operations on visible pairs."""
    entries = pairs = 0
    for first_query, queries, first, stop in plan.tiles[plan.tiles[:, 1] > 0].tolist():
        _, lengths, positions, _ = plan.slices[first:stop].T
        seen = lengths[:-1].sum() + plan.positions[first_query : first_query + queries] - positions[-1] + 1
        seen = np.minimum(seen, layer.window or seen)
        entries, pairs = entries + int(seen[-1]), pairs + int(seen.sum())
    entry_bytes = 2 * layer.kv_heads * layer.dim * jnp.dtype(layer.dtype).itemsize
    return entries * entry_bytes, pairs * 4 * layer.heads * layer.dim
