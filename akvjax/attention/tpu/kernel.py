"""One block of tokens against the pool. It makes one *visit* for each segment that has tokens in it.

A visit reads its segment's slices a *chunk* at a time, since scalar memory cannot hold a whole plan. It copies their
pages a *step* at a time, one step ahead of the products. A step is a few slices with one shift.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from akvjax.attention.plan import LENGTH, PAGE, POSITION, SHIFT, SLOT, TILE
from akvjax.cache.timeline import NEVER
from akvjax.rope import angle

Ref = Any

SUBLANES, LANES = 8, 128
"""The shape of a vector register."""
CHUNK, STEP = 256, 16
"""The most slices in each."""
_KEYS, _VALUES = range(2)


class Refs(NamedTuple):
    visits: Ref
    slices: Ref
    pages: Ref
    """The pool, by keys or values, KV head and page. It and `slices` stay in main memory."""
    queries: Ref
    floors: Ref
    """Each row's sink, or `HIDDEN`."""
    frequencies: Ref
    remainders: Ref
    """With `frequencies`, `Rope.fixed_point` for each lane: zero past the rotary width."""
    mixed: Ref
    """The result. Until the end, it is the online softmax's weighted sum."""
    peak: Ref
    total: Ref
    turned: Ref
    """The queries, turned back by the step's shift."""
    chunk: Ref
    stages: Ref
    arrived: Ref


class Visit(NamedTuple):
    tokens: Array
    first_slice: Array
    stop_slice: Array
    """Both are -1 for padding."""
    position: Array
    """That of the first token."""


def attend_block(refs: Refs, group: int, pairs: int, window: int | None) -> None:
    block, (at_once, rows, _) = refs.visits.shape[1], refs.queries.shape
    kv_heads = pl.ds(pl.program_id(0) * at_once, at_once)
    # A sink is a first key, whose value is zero. With none, the first real key wipes out this one's weight.
    refs.peak[...], refs.total[...] = refs.floors[...], jnp.ones(refs.total.shape, jnp.float32)
    refs.mixed[...] = jnp.zeros(refs.mixed.shape, jnp.float32)
    # A decode computes only the few aligned rows around its own.
    few = min(pl.cdiv(group + SUBLANES - 1, SUBLANES) * SUBLANES, rows)

    def visit_from(token: Array) -> Array:
        visit = Visit(*(refs.visits[field, token] for field in range(4)))
        first_row = token * group
        near = pl.multiple_of(jnp.minimum(first_row & -SUBLANES, rows - few), SUBLANES)

        def visitor(start: Array | int, height: int) -> _Visitor:
            return _Visitor(refs, visit, pl.ds(start, height), first_row - start, kv_heads, group, pairs, window)

        lax.cond(visit.tokens == 1, visitor(near, few).run, visitor(0, rows).run)
        return token + visit.tokens

    lax.while_loop(lambda token: token < block, visit_from, jnp.int32(0))
    refs.mixed[...] /= refs.total[...]


@dataclass(frozen=True)
class _Visitor:
    refs: Refs
    visit: Visit
    rows: Any
    """The block's rows that are computed. Those that belong to other visits are left as they were."""
    first_row: Array
    """The visit's first, among those."""
    kv_heads: Any
    group: int
    pairs: int
    window: int | None

    def run(self) -> None:
        refs, (tokens, first, stop, _) = self.refs, self.visit
        if self.window is not None:
            # Each slice has a position of its own, and the last is under a tile ahead: earlier ones are out of reach.
            first = jnp.maximum(first, stop - self.window - tokens - TILE)

        def do_chunk(chunk: Array, turned_by: Array) -> Array:
            pltpu.sync_copy(refs.slices.at[chunk], refs.chunk)
            own_first, own_stop = (jnp.clip(bound - chunk * CHUNK, 0, CHUNK) for bound in (first, stop))
            return self._do_slices(own_first, own_stop, turned_by)

        lax.fori_loop(lax.div(first, CHUNK), lax.div(stop + CHUNK - 1, CHUNK), do_chunk, jnp.int32(NEVER))

    def _slice(self, index: Array, column: int) -> Array:
        return self.refs.chunk[column, jnp.minimum(index, CHUNK - 1)]

    def _do_slices(self, first: Array, stop: Array, turned_by: Array) -> Array:
        """Attend to these slices of the chunk. Give the shift that the queries are left turned by."""

        def is_behind(window: int, index: Array) -> Array:
            last = self._slice(index, POSITION) + self._slice(index, LENGTH) - 1
            return (index < stop) & (self.visit.position - last >= window)

        def do_step(state: tuple[Array, ...]) -> tuple[Array, ...]:
            first, slices, stage, turned_by = state
            next_slices, shift = self._request(first + slices, stop, 1 - stage), self._slice(first, SHIFT)
            pl.when(shift != turned_by)(lambda: self._turn_back(shift))
            pl.loop(0, slices)(lambda page: self._copy(first, page, stage).wait())
            self._absorb(stage, self._tidy(first, slices, stage))
            return first + slices, next_slices, 1 - stage, shift

        if self.window is not None:
            first = lax.while_loop(partial(is_behind, self.window), lambda index: index + 1, first)
        state: tuple[Array, ...] = first, self._request(first, stop, jnp.int32(0)), jnp.int32(0), turned_by
        return lax.while_loop(lambda state: state[1] > 0, do_step, state)[-1]

    def _request(self, first: Array, stop: Array, stage: Array) -> Array:
        """Start copying the step from this slice on, if there is one. Give the number of its slices."""

        def belongs(page: Array) -> Array:
            return (page < jnp.minimum(stop - first, STEP)) & (self._slice(first + page, SHIFT) == shift)

        def start(page: Array) -> Array:
            self._copy(first, page, stage).start()
            return page + 1

        shift = self._slice(first, SHIFT)
        return lax.while_loop(belongs, start, jnp.int32(0))

    def _copy(self, first: Array, page: Array, stage: Array) -> Any:
        refs, number = self.refs, lax.div(self._slice(first + page, SLOT), PAGE)
        source = refs.pages.at[:, self.kv_heads, number]
        return pltpu.make_async_copy(source, refs.stages.at[stage, :, :, page], refs.arrived.at[stage])

    def _turn_back(self, shift: Array) -> None:
        refs, pairs = self.refs, self.pairs
        angles = angle(jnp.full((1, LANES), shift), refs.frequencies[...], refs.remainders[...])
        cos, sin = jnp.cos(angles), jnp.sin(angles)

        @pl.loop(0, refs.queries.shape[0])
        def _(head: Array) -> None:
            own = refs.queries[head, self.rows]
            is_first = lax.broadcasted_iota(jnp.int32, own.shape, 1) < pairs
            partners = jnp.where(is_first, pltpu.roll(own, LANES - pairs, 1), -pltpu.roll(own, pairs, 1))
            refs.turned[head, self.rows] = own * cos + partners * sin

    def _tidy(self, first: Array, slices: Array, stage: Array) -> Array:
        """Zero dead values: they may be NaN, which a weight of zero would not remove.

        Give each key's position less the visit's. A dead one's is past the visit's last token.
        """
        stages, keys = self.refs.stages, lax.broadcasted_iota(jnp.int32, (1, STEP * PAGE), 1)

        def do_page(page: Array, offsets: Array) -> Array:
            slot, length, position = (self._slice(first + page, column) for column in (SLOT, LENGTH, POSITION))
            length, first_live = jnp.where(page < slices, length, 0), slot & (PAGE - 1)

            @pl.when(length < PAGE)
            def _() -> None:
                values = stages[stage, _VALUES, :, page].astype(jnp.float32)
                within = lax.broadcasted_iota(jnp.int32, values.shape, 1) - first_live
                live = (within >= 0) & (within < length)
                stages[stage, _VALUES, :, page] = jnp.where(live, values, 0).astype(stages.dtype)

            within = keys - (page * PAGE + first_live)
            return jnp.where((within >= 0) & (within < length), within + (position - self.visit.position), offsets)

        return lax.fori_loop(0, STEP, do_page, jnp.full(keys.shape, self.visit.tokens))

    def _absorb(self, stage: Array, offsets: Array) -> None:
        """One step of the online softmax, for each KV head: what was summed so far is rescaled to the new peak."""
        refs, exact = self.refs, self.refs.stages.dtype == jnp.float32
        dtype, precision = (jnp.float32, "highest") if exact else (jnp.bfloat16, "default")

        def row(columns: int) -> Array:
            return lax.broadcasted_iota(jnp.int32, (self.rows.size, columns), 0) - self.first_row

        def is_own(columns: int) -> Array:
            return (row(columns) >= 0) & (row(columns) < self.visit.tokens * self.group)

        def product(form: str, left: Array, which: int, head: Array) -> Array:
            right = refs.stages[stage, which, head].astype(dtype).reshape(-1, LANES)
            return jnp.einsum(form, left.astype(dtype), right, precision=precision, preferred_element_type=jnp.float32)

        # In rows rather than tokens, which spares a division.
        distance = row(STEP * PAGE) - offsets * self.group
        visible = is_own(STEP * PAGE) & (distance >= 0)
        if self.window is not None:
            visible &= distance < min(self.window * self.group, NEVER)

        # A decode's products are short, so its heads are unrolled to overlap.
        @pl.loop(0, refs.queries.shape[0], unroll=self.rows.size < LANES)
        def _(head: Array) -> None:
            at = head, self.rows
            scores = jnp.where(visible, product("qd,kd->qk", refs.turned[at], _KEYS, head), -jnp.inf)
            peak = jnp.maximum(refs.peak[at], scores.max(axis=1, keepdims=True))
            kept, weights = jnp.exp(refs.peak[at] - peak), jnp.exp(scores - peak)
            # Other visits' rows have no weight here, but one request's NaN must not reach another.
            added = jnp.where(is_own(LANES), product("qk,kd->qd", weights, _VALUES, head), 0)
            refs.peak[at], refs.total[at] = peak, refs.total[at] * kept + weights.sum(axis=1, keepdims=True)
            refs.mixed[at] = refs.mixed[at] * kept + added
