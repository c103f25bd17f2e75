"""The pool's dtype, and its size: what the weights and a step leave of each device's memory."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import DTypeLike

from akvjax.attention.backends import pool_width, sixteen_bits
from akvjax.attention.plan import PAGE
from akvjax.errors import InputError
from akvjax.models.capacity import Memory, require_room, weight_bytes
from akvjax.models.config import DTYPES, Config
from akvjax.models.decoder import Decoder
from akvjax.models.experts import Experts
from akvjax.models.loader import Pack, as_it_is, bytes_of

POOL_DTYPES = {"fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"} | {name: name for name in DTYPES}
_POOL_ALIASES = {"fp8": "float8_e4m3fn", "bf16": "bfloat16"}  # vLLM's and SGLang's
# By default a pool takes this share of what is left. In main memory it also has at most this many slots.
_DEVICE_SHARE, _HOST_SHARE, _HOST_TOKENS = 0.9, 0.5, 65_536


def pool_dtype(config: Config, dtype: DTypeLike) -> np.dtype:
    """By default float16 where there is one: entries need bfloat16's range less than they need three more bits."""
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name == "auto":
        return jnp.dtype("float32" if config.dtype == "float32" else sixteen_bits())
    if (name := (POOL_DTYPES | _POOL_ALIASES).get(name, name)) not in POOL_DTYPES.values():
        raise InputError(f"There is no KV cache dtype {name!r}. Choose auto, {', '.join(POOL_DTYPES)}.")
    return jnp.dtype(name)


def slot_bytes(config: Config, dtype: np.dtype) -> int:
    """On each device."""
    return 2 * config.layers * config.own_heads[1] * pool_width(config.head_dim) * dtype.itemsize


def step_bytes(config: Config, tokens: int, requests: int) -> int:
    """A bound on one device's scratch memory: one layer's activations, and the sampler's rows of the vocabulary."""
    floats = 8 * config.hidden_size + 8 * config.own_heads[0] * config.head_dim
    floats += 3 * config.intermediate_size // config.tp_size
    if mixture := config.mixture:
        floats += mixture.active * (2 * config.hidden_size + 3 * mixture.intermediate_size)
    return 2**28 + 4 * (tokens * floats + 12 * requests * config.vocab_size)


def require_room_to_pack(model: Decoder, pack: Pack, memory: Memory) -> None:
    """A kernel's layout is a second copy: on a CPU of all of a loaded model, and on a GPU of its experts."""
    experts = [layer.mlp for layer in model.layers if isinstance(layer.mlp, Experts)]
    if pack is not as_it_is and (size := bytes_of(model if memory.shared else experts)) > memory.free:
        raise InputError(
            f"The kernels need a copy of {size / 1e9:.1f} GB of this loaded model, but {memory.free / 1e9:.1f} GB is "
            "free. Delete the model, and give the engine its source."
        )


def count_pages(
    config: Config, dtype: np.dtype, memory: Memory, step: tuple[int, int], tokens: int | None, fraction: float | None
) -> int:
    """Pages for `tokens` slots, or for what the weights leave of `fraction` of the memory, which holds none yet.

    `step` is the most tokens and requests in one.
    """
    slot, weights = slot_bytes(config, dtype), weight_bytes(config)

    def need(split: Config) -> int:
        return weight_bytes(split) + step_bytes(split, *step) + 2 * PAGE * slot_bytes(split, dtype)

    require_room(config, memory, need)
    most = (memory.free - weights - step_bytes(config, *step)) // slot
    if tokens is None:
        default = min(int(most * _HOST_SHARE), _HOST_TOKENS) if memory.shared else int(most * _DEVICE_SHARE)
        tokens = default if fraction is None else min(int(memory.total * fraction - weights) // slot, most)
    if tokens > most:
        raise InputError(
            f"A pool of {tokens} tokens takes {tokens * slot / 1e9:.1f} GB, but beside the model "
            f"{most * slot / 1e9:.1f} GB is free. Lower max_total_tokens to {most} or less."
        )
    if tokens < PAGE:
        raise InputError(
            f"The weights take {weights / 1e9:.2f} GB of {memory.total / 1e9:.1f} GB, which leaves no room for a pool. "
            "Raise mem_fraction_static, or use a smaller model."
        )
    return tokens // PAGE
