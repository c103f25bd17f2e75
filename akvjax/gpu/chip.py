"""The size of the GPU that a kernel is built for."""

import jax

_H100 = 132


def multiprocessors() -> int:
    """Those of the first device, or an H100's when a kernel is only compiled or interpreted."""
    return getattr(jax.devices()[0], "core_count", _H100)
