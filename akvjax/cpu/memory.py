"""Host memory that XLA can use as it is."""

import numpy as np

ALIGNMENT = 64  # XLA copies a buffer that is aligned less
_BLOCK = 2**26


def aligned(size: int) -> np.ndarray:
    """Zeroed bytes, which take no memory until they are written."""
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]


class Arena:
    """Small arrays cut from large blocks. NumPy asks for huge pages for those, and they are read a fifth faster."""

    def __init__(self) -> None:
        self._left = aligned(0)

    def take(self, size: int) -> np.ndarray:
        if size > len(self._left):
            self._left = aligned(max(size, _BLOCK))
        taken, self._left = self._left[:size], self._left[size + -size % ALIGNMENT :]
        return taken
