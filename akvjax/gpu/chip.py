"""The size of the GPU that a kernel is built for."""

import jax

_H100 = 132


def multiprocessors() -> int:
    """Those of the default device, or an H100's if it has none, as when a kernel is interpreted."""
    return getattr(jax.config.jax_default_device or jax.devices()[0], "core_count", _H100)
