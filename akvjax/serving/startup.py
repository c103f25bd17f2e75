"""The choices made once, when an engine starts: its back end, its dtypes and the size of its pool."""

import ctypes

import jax
import numpy as np
import psutil
from jaxtyping import DTypeLike

from akvjax.attention import backends
from akvjax.attention.plan import PAGE
from akvjax.errors import InputError
from akvjax.models import checkpoint
from akvjax.models.config import Config
from akvjax.models.decoder import Decoder

# By default a pool in main memory has this many slots, or this share of what is free.
_CPU_TOKENS, _CPU_SHARE = 65_536, 0.5
_DEVICE_FRACTION = 0.85


def pool_dtype(config: Config) -> np.dtype:
    """float16 for any 16-bit model: keys and values need bfloat16's range less than they need three more bits."""
    return np.dtype("float32" if config.dtype == "float32" else "float16")


def choose_backend(name: str, config: Config) -> str:
    """The back end to use, after checking its kernels against the reference at this model's shapes."""

    def check(wanted: str) -> None:
        shapes = config.heads, config.kv_heads, config.head_dim
        for window in set(config.windows):
            backends.check_attention(backends.backend(wanted), *shapes, pool_dtype(config), config.rope, window)
        if wanted == "cpu":
            from akvjax.models.packed import check_product  # Numba is imported only where it is used

            check_product(config.dtype)

    return backends.choose(name, check)


def prepare_model(
    model: Decoder | checkpoint.Source, config: Config, dtype: DTypeLike, load_format: str, backend: str
) -> Decoder:
    """The model as the back end wants it. One that was passed in is left as it is."""
    if backend != "cpu":
        return model if isinstance(model, Decoder) else checkpoint.load(model, dtype, load_format=load_format)
    from akvjax.models.packed import packed

    if isinstance(model, Decoder):
        return packed(model)
    return packed(checkpoint.load(model, config.dtype, load_format=load_format))


def release_compiler_memory() -> None:
    """glibc would keep the hundreds of megabytes that loading and compiling have freed."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def count_pages(model: Decoder, dtype: np.dtype, tokens: int | None, fraction: float | None) -> int:
    """Pages for `tokens` slots, or for what is left of `fraction` of the memory after the weights."""
    config = model.config
    slot_bytes = 2 * config.layers * config.kv_heads * config.head_dim * dtype.itemsize
    if jax.default_backend() == "cpu":
        memory = psutil.virtual_memory()
        total, free = memory.total, memory.available
        default = min(_CPU_TOKENS * slot_bytes, free * _CPU_SHARE)
    else:
        stats = jax.devices()[0].memory_stats()
        total, free = stats["bytes_limit"], stats["bytes_limit"] - stats["bytes_in_use"]
        default = free - total * (1 - _DEVICE_FRACTION)
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(model))
    if tokens is None:
        tokens = int((default if fraction is None else min(total * fraction - weights, free)) // slot_bytes)
        if tokens < PAGE:
            raise InputError(
                f"The weights take {weights / 1e9:.2f} GB of {total / 1e9:.1f} GB, which leaves no room for a pool. "
                "Raise mem_fraction_static, or use a smaller model."
            )
    if tokens * slot_bytes > free:
        raise InputError(
            f"A pool of {tokens} tokens takes {tokens * slot_bytes / 1e9:.1f} GB, but {free / 1e9:.1f} GB is free. "
            f"Lower max_total_tokens to {int(free // slot_bytes)} or less."
        )
    return tokens // PAGE
