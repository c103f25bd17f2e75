"""The operations that run the model: `append` to a cache, and `replay` of a whole history."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from akvjax.attention import reference
from akvjax.attention.plan import TILE, Plan, PlanBuilder, padded, slices_seen_by
from akvjax.cache.history import History, Span, require_within
from akvjax.cache.kvcache import KVCache, as_integers, gathered, is_traced, moved_to
from akvjax.cache.segments import attention_for
from akvjax.cache.timeline import NEVER, Timeline
from akvjax.errors import InputError, position_limit_error, require_type
from akvjax.models.config import Config
from akvjax.models.decoder import Decoder
from akvjax.rope import Rope

Logits = Literal["all", "last"]

_ROOM = 256  # free slots that `replay` leaves, at least


def append(
    model: Decoder, cache: KVCache, token_ids: Iterable[int] | Int[Array, "token"], *, logits: Logits = "all"
) -> tuple[KVCache, Float[Array, "token vocab"]]:
    """Compute each token's KV from the active cache, at the next position, and add it.

    Gives the new cache and each token's logits; with `logits="last"`, only the last token's row. Too many tokens for
    the cache or for the model's positions raise. When traced, where nothing can raise, they set `overflowed` and give
    NaN logits.
    """
    require_type(cache, KVCache, "Give a KVCache; a History has its own method, history.append(ids)")
    ids, config = as_integers(token_ids, "token ids"), model.config
    if cache.config != config:
        raise InputError("This cache was made for another model or dtype. Start from KVCache.empty(model.config, ...).")
    if not is_traced(ids):
        _require_vocabulary(np.asarray(ids), config)
    if not is_traced(cache.indices, cache.next_position):
        _require_room(cache, len(ids))
    count, size = len(ids), _bucket(len(ids))
    ids = (jnp if is_traced(ids) else np).pad(ids, (0, size - count))
    positions, real = cache.next_position + np.arange(size, dtype=np.int32), np.arange(size) < count
    attend = Partial(_attend_to_cache, cache=cache, positions=positions, real=real)
    hidden, entries = model(ids, real, positions, attend, range(config.layers))
    cache = _stored(cache, entries, ids, positions, real)
    rows = _logits(model, hidden, count, logits)
    return cache, jnp.where(cache.overflowed, jnp.nan, rows) if is_traced(cache) or cache.overflowed else rows


def replay(
    model: Decoder,
    history: History,
    *,
    logits: Logits = "all",
    capacity: int | None = None,
    attention_backend: str = "auto",
) -> tuple[KVCache, Float[Array, "token vocab"]]:
    """What applying `history` step by step would give, from one segment-batch pass.

    The cache holds every token in the slot of its index. By default its capacity leaves at least 256 slots free.
    `attention_backend` is as for `Engine`, but under `grad` and `vmap` it is always the reference.
    """
    require_type(history, History, "Give a History, such as History().append(ids)")
    config, count = model.config, len(history)
    capacity = (-(-count // _ROOM) + 1) * _ROOM if capacity is None else capacity
    if capacity < max(count, 1):
        raise InputError(f"A capacity of {capacity} cannot hold the history's {count} tokens. Give at least that.")
    timeline = Timeline(history)
    plan = plan_for(timeline, timeline.segments(count))
    hidden, entries = run(model, history, Partial(attention_for(model, attention_backend, plan), plan=plan))

    size, (survivors, positions) = len(hidden), (values[:-1] for values in timeline.seen_by(count))
    sources = np.where(np.arange(capacity) < count, np.arange(capacity), size)
    live, placed = np.zeros(capacity, bool), padded(np.arange(count), capacity)
    live[survivors], placed[survivors] = True, positions
    cache = _from_entries(entries, sources, live, placed, count, history.next_position, config)
    return cache, _logits(model, hidden, count, logits)


def plan_for(timeline: Timeline, segments: Iterable[Span]) -> Plan:
    """The plan in which these tokens are the queries, one after another, and every key is in the slot of its index."""
    builder, segments = PlanBuilder(), list(segments)
    slots = np.arange(max((stop for _, stop in segments), default=0), dtype=np.int32)
    for start, stop in segments:
        builder.add(slots[start:stop].tolist(), slices_seen_by(timeline, stop - 1, slots))
    reach = _bucket(max((stop - first for _, _, first, stop in builder.tiles), default=0), least=32)
    sizes = zip((len(builder.slots), len(builder.tiles), builder.slice_count), (TILE, 4, 256), strict=True)
    tokens, tiles, slices = (_bucket(count, least) for count, least in sizes)
    return builder.build(tokens, tiles, slices, reach)


def run(model: Decoder, history: History, attend: Partial) -> tuple[Float[Array, "token hidden"], list[Any]]:
    """The last layer's output for a history's tokens, padded as a plan of them all is, and what `attend` left."""
    config, size = model.config, _bucket(len(history), least=TILE)
    _require_vocabulary(history.tokens, config)
    if history.peak_position > config.max_positions:
        raise position_limit_error(history.peak_position, config.max_positions)
    indices, attend = np.arange(size, dtype=np.int32), jax.device_put(attend)  # once, and not for each layer
    return model(padded(history.tokens, size), indices < len(history), indices, attend, [None] * config.layers)


def _bucket(count: int, least: int = 1) -> int:
    """Round up by at most a quarter, so that lengths close together share a compilation."""
    step = 1 << max(count.bit_length() - 3, 2 if count > 1 else 0)
    return max(-(-count // step) * step, least)


def _require_vocabulary(ids: np.ndarray, config: Config) -> None:
    require_within(ids, config.vocab_size, "Token id", "the model's vocabulary")


def _require_room(cache: KVCache, count: int) -> None:
    used, needed = int(np.count_nonzero(np.asarray(cache.indices) != NEVER)), int(cache.next_position) + count
    if used + count > cache.capacity:
        raise InputError(
            f"The cache is full: {count} more tokens do not fit with {used} of its {cache.capacity} slots used. "
            "Free dropped slots with compact(cache), or grow it with compact(cache, capacity=...)."
        )
    if needed > cache.config.max_positions:
        raise position_limit_error(needed, cache.config.max_positions)


def _logits(model: Decoder, hidden: Float[Array, "token hidden"], count: int, which: Logits) -> Array:
    if which not in ("all", "last"):
        raise InputError(f"logits={which!r} is not an option. Choose 'all' or 'last'.")
    return model.logits(hidden)[:count] if which == "all" else model.logits(hidden[max(count - 1, 0) : count])


def _attend_to_cache(
    query: Float[Array, "token head dim"],
    key: Float[Array, "token kv_head dim"],
    value: Float[Array, "token kv_head dim"],
    layer: Int[Array, ""],
    *,
    cache: KVCache,
    positions: Int[Array, "token"],
    real: Array,
    rope: Rope,
    window: int | None,
    sinks: Float[Array, "head"] | None,
) -> tuple[Float[Array, "token head dim"], tuple[Array, Array]]:
    """Attend to one layer of the cache and to the new tokens. Its keys are already at their positions."""
    keys, values = key.swapaxes(0, 1), value.swapaxes(0, 1).astype(cache.values.dtype)
    cached_keys, cached_values = cache.keys[layer], jnp.where(cache.live[:, None], cache.values[layer], 0)
    sink = reference.HIDDEN if sinks is None else sinks[:, None]

    def attend_one(token: tuple[Array, Array]) -> Array:
        one, position = token[0][None], token[1][None, None]
        old = reference.score(one, cached_keys, position - cache.positions, cache.live, window, few=len(query) == 1)
        new = reference.score(one, keys, position - positions, real, window)
        # One softmax over both, without the copies that joining them would take.
        peak = jnp.maximum(old.max(-1, keepdims=True), new.max(-1, keepdims=True))
        peak = jax.lax.stop_gradient(jnp.maximum(peak, sink))
        old, new = jnp.exp(old - peak), jnp.exp(new - peak)
        total = old.sum(-1, keepdims=True) + new.sum(-1, keepdims=True) + jnp.exp(sink - peak)
        return ((reference.mix(old, cached_values) + reference.mix(new, values)) / total)[0]

    # In batches, so that a long input needs no tokens × slots array.
    return jax.lax.map(attend_one, (query, positions), batch_size=2 * TILE), (keys, values)


@jax.jit
def _stored(cache: KVCache, entries: list[tuple[Array, Array]], ids: Array, positions: Array, real: Array) -> KVCache:
    """The cache with each layer's new entries in its next free slots."""
    count, order, config = real.sum(dtype=jnp.int32), jnp.arange(len(real), dtype=jnp.int32), cache.config
    slots = jnp.where(real, cache.used_slots + order, cache.capacity)
    rows = jnp.ix_(jnp.arange(config.layers), jnp.arange(config.kv_heads), slots)
    keys, values = (jnp.stack(layers) for layers in zip(*entries, strict=True))
    bad = (cache.used_slots + count > cache.capacity) | (cache.next_position + count > config.max_positions)
    return replace(
        cache,
        keys=cache.keys.at[rows].set(keys, mode="drop"),
        values=cache.values.at[rows].set(values, mode="drop"),
        indices=cache.indices.at[slots].set(cache.length + order, mode="drop"),
        positions=cache.positions.at[slots].set(positions, mode="drop"),
        live=cache.live.at[slots].set(True, mode="drop"),
        length=cache.length + count,
        next_position=cache.next_position + count,
        overflowed=cache.overflowed | bad | ((ids < 0) | (ids >= config.vocab_size)).any(),
    )


@jax.jit(static_argnames="config")
def _from_entries(
    entries: list[Any], sources: Array, live: Array, positions: Array, length: int, end: int, config: Config
) -> KVCache:
    """A cache of the tokens `sources`, with each key turned from its index to its position."""
    keys, values = (jnp.stack(layers).swapaxes(1, 2) for layers in zip(*entries, strict=True))
    indices = jnp.arange(keys.shape[2], dtype=jnp.int32)
    counts = jnp.int32(length), jnp.int32(end), jnp.bool_(False)
    whole = KVCache(keys, values.astype(config.dtype), indices, indices, indices >= 0, *counts, config)
    return moved_to(replace(gathered(whole, sources), live=live), positions)
