"""The interface of an attention back end, and the choice among them."""

import logging
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, DTypeLike, Float

from akvjax.attention import reference
from akvjax.attention.plan import PAGE, Plan, PlanBuilder, slices_seen_by
from akvjax.cache.history import History
from akvjax.cache.timeline import Timeline
from akvjax.errors import InputError
from akvjax.rope import Rope

logger = logging.getLogger(__name__)

BACKENDS = ("reference", "cpu", "hopper", "ampere", "tpu")
"""Each is a module of this package with an `attend` function."""


class Attend(Protocol):
    """See `reference.attend`. A kernel raises while it is traced if it cannot take the shapes or the pool's dtype."""

    def __call__(
        self,
        query: Float[Array, "token head dim"],
        key: Float[Array, "token kv_head dim"],
        value: Float[Array, "token kv_head dim"],
        pool: reference.Pool,
        plan: Plan,
        *,
        rope: Rope,
        window: int | None = None,
        sinks: Float[Array, "head"] | None = None,
    ) -> tuple[Float[Array, "token head dim"], reference.Pool]: ...


def backend(name: str) -> Attend:
    return import_module(f"akvjax.attention.{name}").attend


def default_backend(device: Any) -> str:
    if device.platform in ("cpu", "tpu"):
        return device.platform
    capability = str(getattr(device, "compute_capability", None))
    return "hopper" if capability == "9.0" else "ampere" if capability.startswith("8.") else "reference"


def choose(name: str, check: Callable[[str], None], device: Any) -> str:
    """Resolve `name`, which may be "auto", to a back end that passes `check`."""
    if name not in ("auto", *BACKENDS):
        raise InputError(f"There is no attention back end {name!r}. Choose auto, {', '.join(BACKENDS)}.")
    wanted = default_backend(device) if name == "auto" else name
    try:
        if wanted not in ("reference", default_backend(device)):
            raise ValueError(f"it is not for this {device.device_kind}")
        if wanted != "reference":
            with jax.default_device(device), jax.debug_nans(False):  # checks put NaN where nothing should be read
                check(wanted)
    except Exception as error:
        if name != "auto":
            raise InputError(f"The {name} back end cannot be used: {error}. Choose auto or reference.") from error
        logger.warning("The %s back end cannot be used, so the slower reference is: %s", wanted, error)
        return "reference"
    return wanted


def check_attention(
    attend: Attend,
    heads: int,
    kv_heads: int,
    dim: int,
    dtype: DTypeLike,
    rope: Rope,
    window: int | None,
    sinks: bool = False,
    context: int = 256,
) -> None:
    """Raise unless `attend` equals the reference on a small prefill and restore, and a decode over `context` keys."""
    history = History().append([0] * 70).drop(range(5, 23)).repos().append([0] * 20).drop([40]).append([0])
    timeline, builder, slots = Timeline(history), PlanBuilder(), np.arange(len(history)) + PAGE + 3
    for start, stop in timeline.segments(len(history)):
        builder.add(slots[start:stop].tolist(), slices_seen_by(timeline, stop - 1, slots))
    slots, random = 8 * PAGE + np.arange(context), np.random.default_rng(0)
    builder.add(slots[-1:].tolist(), slices_seen_by(Timeline(History().append([0] * context)), context - 1, slots))
    # Noise of a prime period is quicker to make than fresh numbers. The small segments' pages start as NaN.
    pool = np.resize(random.standard_normal(65_537).astype(dtype), (2, kv_heads, 8 * PAGE + context, dim))
    pool[:, :, : 8 * PAGE] = np.nan
    inputs: list[Any] = [random.standard_normal((128, n, dim), np.float32) for n in (heads, kv_heads, kv_heads)]
    inputs[0][len(history)] *= 3  # so that a few keys stand out: a mean of thousands is near zero, right or wrong
    inputs += pool, builder.build(tokens=128, tiles=6, slices=builder.slice_count)
    logits: Any = np.linspace(-1, 4, heads, dtype=np.float32) if sinks else None
    # Compiled ahead, so that they give values even if the caller is being traced.
    found, expected = (
        jax.jit(partial(function, rope=rope, window=window, sinks=logits)).lower(*inputs).compile()(*inputs)[0]
        for function in (attend, reference.attend)
    )
    require_close(found, expected, max(1e-4, 10 * operand_error(dtype)), "attention")  # a fault is off by about 1


def sixteen_bits() -> str:
    """The most exact 16-bit dtype that this device multiplies in."""
    return "bfloat16" if jax.default_backend() == "tpu" else "float16"


def pool_width(dim: int) -> int:
    """The length of a row. A TPU copies 128 entries at a time, and would have to pad a narrower pool at each step."""
    return max(dim, 128) if jax.default_backend() == "tpu" else dim


def operand_error(dtype: DTypeLike) -> float:
    """Matrix units round queries and weights to the pool's dtype, or to 16 bits if the pool has 8."""
    return float(jnp.finfo(dtype if jnp.finfo(dtype).bits > 8 else sixteen_bits()).eps)


def require_close(found: ArrayLike, expected: ArrayLike, tolerance: float, what: str) -> None:
    error = np.abs(np.asarray(found) - np.asarray(expected)).max()
    if not error <= tolerance:
        raise ArithmeticError(f"its {what} is off by {error:.2g} from the reference, where {tolerance:.2g} is allowed")
