"""The product of grouped rows with their experts' weights, which may be MXFP4 or block-scaled FP8."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from akvjax.cpu import ffi
from akvjax.cpu.ffi import argument, result
from akvjax.cpu.multiply import AHEAD, multiply
from akvjax.cpu.product import multiplier
from akvjax.cpu.simd import LANES, inner, load, load_nibbles, load_powers, prefetch, scratch, store

_WIDENED_AT_ONCE = 32  # inputs: so few that they stay in the nearest cache


def product(
    x: Float[Array, "_ input"],
    tiles: Int[Array, "tile 3"],
    panels: Shaped[Array, "expert panel _ lane"],
    scales: Shaped[Array, "expert panel block lane"] | None,
) -> Float[Array, "_ output"]:
    """Each tile's rows times its expert's weights, in float32. Other rows are not written."""
    shape = jax.ShapeDtypeStruct((len(x), panels.shape[1] * LANES), jnp.float32)
    kernel = _kernel(panels.dtype, np.dtype("float32") if scales is None else scales.dtype, scales is not None)
    return kernel(shape, x.astype(jnp.float32), tiles.astype(jnp.int32), panels, panels if scales is None else scales)


@inner
def _widen_mxfp4(wide: np.ndarray, codes: np.ndarray, scales: np.ndarray, start: int) -> None:
    scale = load_powers(scales, (start // len(wide), 0), LANES)
    for pair in range(len(wide) // 2):
        prefetch(codes, (start // 2 + pair + 2 * AHEAD, 0), LANES)
        low, high = load_nibbles(codes, (start // 2 + pair, 0), LANES)
        store(wide, (2 * pair, 0), low * scale)
        store(wide, (2 * pair + 1, 0), high * scale)


@inner
def _widen_fp8(wide: np.ndarray, codes: np.ndarray, scales: np.ndarray, start: int) -> None:
    scale = load(scales, (start * len(scales) // len(codes), 0), LANES)
    for row in range(len(wide)):
        prefetch(codes, (start + row + 2 * AHEAD, 0), LANES)
        store(wide, (row, 0), load(codes, (start + row, 0), LANES) * scale)


@cache
def _kernel(dtype: np.dtype, scale_dtype: np.dtype, packed: bool) -> ffi.Kernel:
    sources, mxfp4, multiply_panels = ffi.fingerprint(), scale_dtype == np.uint8, multiplier(dtype)

    def worker(frame: int, phase: int, share: int, shares: int) -> None:
        assert sources  # puts the fingerprint in the closure
        x, tiles = argument(frame, 0, np.float32, 2), argument(frame, 1, np.int32, 2)
        panels, scales = argument(frame, 2, dtype, 4), argument(frame, 3, scale_dtype, 4)
        out, wide = result(frame, 0, np.float32, 2), scratch(_WIDENED_AT_ONCE, LANES)
        # Tiles differ in height, so the panels of each are dealt among all the threads.
        left, right = panels.shape[1] * share // shares, panels.shape[1] * (share + 1) // shares
        for tile in range(len(tiles)):
            expert, first, count = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2]
            rows = x[first : first + count]
            if not packed:
                multiply_panels(out[first:, left * LANES :], rows, panels[expert, left:right])
            elif count:
                for panel in range(left, right):
                    for start in range(0, x.shape[1], _WIDENED_AT_ONCE):
                        if mxfp4:
                            _widen_mxfp4(wide, panels[expert, panel], scales[expert, panel], start)
                        else:
                            _widen_fp8(wide, panels[expert, panel], scales[expert, panel], start)
                        multiply(out[first:, panel * LANES :], rows[:, start:], wide, start > 0, None, None)

    return ffi.Kernel(worker)
