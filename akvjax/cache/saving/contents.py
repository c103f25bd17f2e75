"""The arrays that are stored, and the checks that a cache, a history and a model belong together."""

import math

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from akvjax.cache.history import History, require_within
from akvjax.cache.kvcache import KVCache, is_traced
from akvjax.cache.timeline import NEVER, Timeline
from akvjax.cpu.memory import aligned
from akvjax.errors import InputError
from akvjax.models.decoder import Decoder

_BATCH = 256  # tokens
_TOLERANCE = 0.02  # bfloat16 rounds a value by 0.004 at most


def arrays_of(model: Decoder, cache: KVCache, history: History) -> dict[str, np.ndarray]:
    """The arrays to store, once it is clear that the three belong together."""
    if is_traced(cache) or cache.live.ndim != 1:
        raise InputError("This cache is traced, or is a batch of caches. Save one at a time, outside jit and vmap.")
    if cache.config != model.config:
        raise InputError("This cache was made for another model or dtype. Give the model that made it.")
    if cache.overflowed:
        raise InputError("This cache has overflowed, so it gives only NaN. Save one from before it did.")
    indices, positions, live = jax.device_get((cache.indices, cache.positions, cache.live))
    used = np.count_nonzero(indices != NEVER)
    keys, values = (np.asarray(part)[:, :, :used] for part in (cache.keys, cache.values))
    survivors, places = (part[:-1] for part in Timeline(history).seen_by(len(history)))
    if len(history) != cache.length:
        raise _not_its_history(f"it has {len(history)} tokens, and the cache has had {cache.length}")
    if len(differing := np.setxor1d(survivors, indices[live])):
        raise _not_its_history(f"token {differing[0]} is dropped in only one of them")
    if history.next_position != cache.next_position or (places != positions[live]).any():
        raise _not_its_history("their positions differ, as after a repos of only one of them")
    require_within(history.tokens, model.config.vocab_size, "Token id", "the model's vocabulary")
    _require_tokens(model, indices[:used], history.tokens[indices[:used]], values[0].swapaxes(0, 1))
    arrays = {"keys": keys, "values": values, "indices": indices, "positions": positions, "live": live}
    return {name: part for name, part in (arrays | {"tokens": history.tokens}).items() if part.size}  # as orbax needs


def _require_tokens(model: Decoder, indices: np.ndarray, ids: np.ndarray, values: np.ndarray) -> None:
    """A cache keeps no token ids, but a value in the first layer depends on its token alone."""
    for start in range(0, len(ids), _BATCH):
        own = slice(start, start + _BATCH)
        expected = np.asarray(_first_values(model, np.resize(ids[own], _BATCH)))[: len(ids[own])]
        errors = np.linalg.norm(values[own].astype(np.float32).reshape(expected.shape) - expected, axis=1)
        if len(wrong := start + np.flatnonzero(~(errors <= _TOLERANCE * np.linalg.norm(expected, axis=1)))):
            index, id = indices[wrong[0]], ids[wrong[0]]
            raise _not_its_history(f"the entry of token {index} is not what this model computes for the id {id}")


@jax.jit
def _first_values(model: Decoder, ids: Int[Array, "token"]) -> Float[Array, "token _"]:
    layer, config = model.layers[0], model.config
    return layer.qkv(layer.attention_norm(model.embedding.rows(ids)))[:, -config.kv_heads * config.head_dim :]


def _not_its_history(cause: str) -> InputError:
    return InputError(f"This history does not belong to the cache: {cause}. Give the history and model that made it.")


def filled(shape: tuple[int, ...], dtype: np.dtype, used: np.ndarray | None) -> np.ndarray:
    """The used slots and then zeros, in memory that the CPU's back end takes without a copy."""
    whole = aligned(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
    if used is not None:
        whole[:, :, : used.shape[2]] = used
    return whole
