"""The plan of one attention pass: which queries read which keys. Prefill, decode and restore all take this form.

Queries are cut at operations into *segments*. A segment reads a list of *slices*, each a stretch of one page.

Keys are stored rotated to their *index*, and queries arrive rotated to theirs. A repos brings a key closer to later
queries than its index says, by the slice's *shift*. So a kernel scores against the key turned forward by the shift,
or, which is the same and cheaper, turns the query back once for each *run* of slices that share a shift.
"""

from dataclasses import dataclass, field

import jax
import numpy as np
from jaxtyping import Array, Int

from akvjax.cache.timeline import Timeline
from akvjax.cpu.memory import aligned

PAGE = 16
"""Slots in a page. Padding is written to page 0, so a pool that is written to holds no entries there."""
TILE = 64
"""The most queries in a tile, the piece of a segment that a kernel takes at once."""
WIDEST_WINDOW = 2**30
"""Beyond any model's positions, yet small enough for sums with it to fit in 32 bits."""

# The columns of `Plan.slices`, then those of `Plan.tiles`.
SLOT, LENGTH, POSITION, SHIFT = range(4)
FIRST_QUERY, QUERIES, FIRST_SLICE, STOP_SLICE = range(4)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Plan:
    """Arrays of fixed capacity, padded at the end with zeros."""

    slots: Int[Array | np.ndarray, "token"]
    """Where each token's KV is written. Every write comes before any read."""
    positions: Int[Array | np.ndarray, "token"]
    """Consecutive within a tile. A key is visible when 0 <= query position - key position < window."""
    tiles: Int[Array | np.ndarray, "tile 4"]
    """In query order. The tiles of a segment share its slices, each stopping after the last that it can see."""
    slices: Int[Array | np.ndarray, "slice 4"]
    """In position order within a segment. `POSITION` is that of the first key; the others follow on."""
    reach: int | None = field(default=None, metadata={"static": True})
    """A bound on the slices of any tile. Reverse-mode differentiation needs it, to know its loops' lengths."""


def slices_seen_by(timeline: Timeline, index: int, slots: Int[np.ndarray, "token"]) -> Int[np.ndarray, "slice 4"]:
    """The slices for a segment that ends with token `index`, given the slot of each token that it reads."""
    indices, positions = timeline.seen_by(index)
    slots, squeezed = slots[indices], indices - positions
    follows = (np.diff(indices) == 1) & (np.diff(slots) == 1) & (np.diff(squeezed) == 0) & (slots[1:] % PAGE != 0)
    firsts = np.append(0, np.flatnonzero(~follows) + 1)
    lengths = np.diff(firsts, append=len(indices))
    return np.stack([slots[firsts], lengths, positions[firsts], squeezed[-1] - squeezed[firsts]], 1).astype(np.int32)


def extended(slices: Int[np.ndarray, "slice 4"], slot: int) -> Int[np.ndarray, "slice 4"]:
    """The slices after one more token is stored at `slot` with no operation before it. Reuses `slices`."""
    first, length, position, _ = slices[-1].tolist()
    if slot == first + length and slot % PAGE:
        slices[-1, LENGTH] += 1
        return slices
    return np.concatenate([slices, np.array([[slot, 1, position + length, 0]], np.int32)])


class PlanBuilder:
    """Collects segments, counting what they take of each of a plan's capacities."""

    def __init__(self) -> None:
        self.slots: list[int] = []
        self.positions: list[int] = []
        self.tiles: list[tuple[int, int, int, int]] = []
        self.slice_count = 0
        self._slices: list[np.ndarray] = []

    def add(self, slots: list[int], slices: Int[np.ndarray, "slice 4"]) -> None:
        """Add a segment whose tokens go to `slots`. They are the last keys of `slices`."""
        stop = int(slices[-1, POSITION] + slices[-1, LENGTH])
        for position in range(stop - len(slots), stop, TILE):
            queries = min(TILE, stop - position)
            seen = int(slices[:, POSITION].searchsorted(position + queries))
            self.tiles.append((len(self.positions), queries, self.slice_count, self.slice_count + seen))
            self.positions += range(position, position + queries)
        self.slots += slots
        self._slices.append(slices)
        self.slice_count += len(slices)

    def build(self, tokens: int, tiles: int, slices: int, reach: int | None = None) -> Plan:
        """The plan, padded to these capacities."""
        table = aligned(slices * 16).view(np.int32).reshape(slices, 4)
        if self._slices:
            np.concatenate(self._slices, out=table[: self.slice_count])
        tile_table = padded(np.reshape(self.tiles, (-1, 4)), tiles)
        return Plan(padded(self.slots, tokens), padded(self.positions, tokens), tile_table, table, reach)


def padded(values: list[int] | np.ndarray, length: int) -> Int[np.ndarray, "..."]:
    """`values` as int32, followed by zeros up to `length` rows."""
    rows = np.asarray(values, np.int32)
    result = np.zeros((length, *rows.shape[1:]), np.int32)
    result[: len(rows)] = rows
    return result
