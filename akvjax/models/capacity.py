"""Whether a model fits its devices, worked out before any weight is fetched."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import jax
import psutil

from akvjax.errors import InputError
from akvjax.models import parallel
from akvjax.models.config import Config
from akvjax.models.layout import layout
from akvjax.models.loader import bytes_of

JAX_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
"""Either sets the share of a GPU that JAX takes when it starts, 0.75 by default. With both, it finds no GPU."""
MOST_OF_A_CARD = 0.92
"""A share that still leaves room for CUDA's and NCCL's own buffers."""

_CGROUP = Path("/sys/fs/cgroup")  # in a container, its own


class Memory(NamedTuple):
    """The bytes of one device: the least, if there are several."""

    total: int
    free: int
    shared: bool
    """Whether this is a part of main memory, so that more devices would not help."""

    def without(self, size: int) -> "Memory":
        """As it would be if so many bytes were freed."""
        return self._replace(free=self.free + size)


def take_most_of_each_card() -> None:
    """Unless the user has chosen a share, or JAX has started."""
    if os.environ.keys().isdisjoint(JAX_FRACTION):
        os.environ[JAX_FRACTION[0]] = str(MOST_OF_A_CARD)


def memory(devices: int) -> Memory:
    if jax.default_backend() == "cpu":
        total, free = _main_memory()
        return Memory(total // devices, free // devices, shared=True)
    stats = [device.memory_stats() for device in jax.local_devices()[:devices]]
    free = min(own["bytes_limit"] - own["bytes_in_use"] for own in stats)
    return Memory(min(own["bytes_limit"] for own in stats), free, shared=False)


def _main_memory() -> tuple[int, int]:
    """The total and the free bytes, within a container's limit, of which the host's figures say nothing."""
    host = psutil.virtual_memory()
    try:
        limit, used = (int((_CGROUP / f"memory.{name}").read_text()) for name in ("max", "current"))
        stat = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
        used -= int(stat["active_file"]) + int(stat["inactive_file"])  # the page cache gives way
    except (OSError, ValueError, KeyError):  # there is no cgroup v2, or its limit is "max"
        return host.total, host.available
    return min(host.total, limit), min(host.available, max(limit - used, 0))


@lru_cache(maxsize=16)  # a layout of many experts is slow to make, and sizing asks for it more than once
def weight_bytes(config: Config) -> int:
    """On each device."""
    return bytes_of(layout(config))


def require_room(config: Config, memory: Memory, need: Callable[[Config], int] = weight_bytes) -> None:
    """Raise unless each device has what the model needs, and say over how many devices it would."""
    if (needed := need(config)) <= memory.free:
        return
    size, remedies = config.tp_size, []
    if not memory.shared:
        splits = (replace(config, tp_size=more) for more in parallel.possible_sizes(config) if more > size)
        if enough := next((split for split in splits if need(split) <= memory.free), None):
            remedies.append(
                f"serve it with --tp-size {enough.tp_size}, which needs {need(enough) / 1e9:.1f} GB on each"
            )
        unreserved = memory.total * (MOST_OF_A_CARD / 0.75 - 1)
        if os.environ.keys().isdisjoint(JAX_FRACTION) and needed <= memory.free + unreserved:
            remedies.append(f"set {JAX_FRACTION[0]}={MOST_OF_A_CARD} before JAX starts")
    if need(replace(config, dtype="bfloat16")) <= memory.free:
        remedies.append("choose the dtype bfloat16")
    where = f" on each of {size} devices" * (size > 1)
    raise InputError(
        f"The model needs {needed / 1e9:.1f} GB{where}, but {memory.free / 1e9:.1f} GB is free. "
        f"To run it, {', or '.join(remedies) or 'use a machine with more memory'}."
    )
