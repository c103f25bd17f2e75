"""Batches for the attention back ends, with answers from the float64 oracle."""

from dataclasses import dataclass

import numpy as np

from akvjax.attention.plan import PAGE, Plan, PlanBuilder, slices_seen_by
from akvjax.cache.timeline import Timeline
from akvjax.rope import Rope
from tests import oracles


@dataclass
class Case:
    inputs: list  # query, key and value
    pool: np.ndarray
    plan: Plan
    options: dict
    expected: np.ndarray
    expected_pool: np.ndarray


def scattered_slots(random, length, pages):
    """Slots in shuffled pages, now and then leaving a page early or entering one late, as branches do."""
    slots = []
    while len(slots) < length:
        start = int(random.integers(0, PAGE)) if random.random() < 0.2 else 0
        stop = int(random.integers(start, PAGE)) + 1 if random.random() < 0.2 else PAGE
        page = pages.pop()
        slots += range(page * PAGE + start, page * PAGE + stop)
    return np.array(slots[:length])


def make_case(requests, *, heads=4, kv_heads=2, dim=64, rotary=1.0, dtype="float16", window=None, sinks=False, gain=1):
    """`requests` are (steps, count): the last `count` tokens are queries, and the rest are in the pool already.

    Every slot that the plan does not read holds NaN, dropped entries included.
    """
    random = np.random.default_rng(0)
    rope = Rope.from_parameters({"rope_theta": 1e4, "partial_rotary_factor": rotary}, dim)
    sinks = random.normal(1, 2, heads).astype(np.float32) if sinks else None
    lengths = [len(oracles.history_of(steps)) for steps, _ in requests]
    pages = (1 + random.permutation(sum(lengths) // 8 + 8 * len(requests))).tolist()
    pool = np.full((2, kv_heads, (len(pages) + 1) * PAGE, dim), np.nan, dtype)
    after, builder, inputs, expected = pool.copy(), PlanBuilder(), [], []
    for (steps, count), length in zip(requests, lengths, strict=True):
        views, timeline = oracles.ListCache(steps, length - count).views, Timeline(oracles.history_of(steps))
        query, key, value = (random.standard_normal((length, n, dim)) for n in (heads, kv_heads, kv_heads))
        query *= gain
        born = [oracles.rotated(x, np.arange(length), rope.frequencies) for x in (query, key)] + [value]
        born = [x.astype(np.float32) for x in born]
        stored = np.stack(born[1:]).swapaxes(1, 2).astype(dtype)
        slots, first = scattered_slots(random, length, pages), length - count
        cached = [index for index in views[first] if index < first]
        pool[:, :, slots[cached]] = after[:, :, slots[cached]] = stored[:, :, cached]
        after[:, :, slots[first:]] = stored[:, :, first:]
        for start, stop in timeline.segments(length):
            if stop > first:
                builder.add(slots[max(start, first) : stop].tolist(), slices_seen_by(timeline, stop - 1, slots))
        inputs.append([x[first:] for x in born])
        # The oracle starts from the rounded entries, so that only the back end's own error is measured.
        key, value = stored.swapaxes(1, 2).astype(np.float64)
        key = oracles.rotated(key, -np.arange(length), rope.frequencies)
        for index in range(first, length):
            expected.append(oracles.attention(query[index], key, value, views[index], rope.frequencies, window, sinks))
    padding = [(0, 3), (0, 0), (0, 0)]
    plan = builder.build(len(expected) + 3, len(builder.tiles) + 2, builder.slice_count + 5)
    inputs = [np.pad(np.concatenate(parts), padding, constant_values=7) for parts in zip(*inputs, strict=True)]
    return Case(inputs, pool, plan, {"rope": rope, "window": window, "sinks": sinks}, np.pad(expected, padding), after)


def plain(length):
    return [("append", [0] * length)]


def edited(seed, length):
    return oracles.random_steps(np.random.default_rng(seed), length)


def mixed_batch():
    return [(edited(1, 150), 1), (plain(37), 1), (edited(2, 100), 100), (plain(110), 70), (edited(3, 90), 3)]
