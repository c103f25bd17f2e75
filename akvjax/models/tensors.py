"""The tensors of a checkpoint, or random ones in their place. Either gives views, which cost nothing until copied."""

import json
import math
import zlib
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from akvjax.errors import InputError
from akvjax.models.formats import FP8_BLOCK, MXFP4_BLOCK
from akvjax.models.layout import Piece

_FP8 = np.dtype(jnp.float8_e4m3fn)
_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_DTYPES = {code: jnp.dtype(name) for code, name in (_FLOATS | {"F8_E4M3": "float8_e4m3fn", "U8": "uint8"}).items()}


class Tensors(Protocol):
    def require(self, piece: Piece, dtype: np.dtype) -> None:
        """Raise `InputError` unless the piece can be read for an array of `dtype`."""

    def read(self, piece: Piece, dtype: np.dtype) -> np.ndarray:
        """The piece, not yet transposed, in a dtype that can be cast to `dtype`."""


class _Entry(NamedTuple):
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str


class Stored:
    """Safetensors files. An FP8 matrix that is wanted in a wider dtype is multiplied by its scales."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._entries: dict[str, _Entry] = {}
        for path in paths:
            try:
                # The library checks the header against the file's length, but cannot give NumPy an FP8 tensor.
                with safe_open(path, "numpy") as checked, path.open("rb") as file:
                    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                    for name in checked.offset_keys():
                        offset, shape = file.tell() + header[name]["data_offsets"][0], tuple(header[name]["shape"])
                        self._entries[name] = _Entry(path, offset, shape, header[name]["dtype"])
            except (OSError, SafetensorError) as error:
                state = f"is truncated or damaged ({error})" if path.exists() else "is missing"
                raise InputError(f"{path} {state}. Download it again.") from error

    def require(self, piece: Piece, dtype: np.dtype) -> None:
        name, entry = piece.name, self._entries.get(piece.name)
        if entry is None:
            raise InputError(f"The model's weights lack {name}. Check that config.json belongs with them.")
        if entry.shape != piece.shape:
            problem = f"has shape {entry.shape}, not {piece.shape}"
        elif _DTYPES.get(entry.dtype, "") == dtype or (entry.dtype in _FLOATS and dtype.itemsize > 1):
            return
        elif entry.dtype == "F8_E4M3" and dtype.itemsize > 1 and len(entry.shape) == 2:
            return self.require(_scales_of(piece), np.dtype("float32"))
        else:
            problem = f"is stored as {entry.dtype}, which cannot be read as {dtype}"
        raise InputError(f"{name} in {entry.path} {problem}. Check that config.json belongs with it.")

    def read(self, piece: Piece, dtype: np.dtype) -> np.ndarray:
        entry = self._entries[piece.name]
        # Mapped afresh each time, so that its pages are let go with the view.
        view = np.memmap(entry.path, _DTYPES[entry.dtype], "r", entry.offset, entry.shape)[piece.part]
        if view.dtype != _FP8 or dtype == _FP8:
            return view
        parts = zip(piece.shape, (*piece.part, slice(None), slice(None)), strict=False)
        blocks = np.ix_(*(np.arange(size)[part] // FP8_BLOCK for size, part in parts))
        return view.astype(np.float32) * self.read(_scales_of(piece), dtype)[blocks]


def _scales_of(piece: Piece) -> Piece:
    return Piece(f"{piece.name}_scale_inv", tuple(-(-size // FP8_BLOCK) for size in piece.shape))


class Random:
    """Seeded by name. Products keep about unit variance and no norm is the identity, so a test notices any fault."""

    def require(self, piece: Piece, dtype: np.dtype) -> None:
        pass

    def read(self, piece: Piece, dtype: np.dtype) -> np.ndarray:
        return _random(piece.name, piece.shape, dtype)[piece.part]


@lru_cache(maxsize=4)  # gpt-oss's tensors are read in many pieces
def _random(name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Rows are overlapping stretches of one short sequence, so that a large model is made as fast as it is copied."""
    strides = np.array([7919, 101, 16, 1][-len(shape) :])
    noise = np.random.default_rng(zlib.crc32(name.encode())).uniform(-1, 1, strides @ shape)
    if name.endswith("_blocks"):
        values = 128 * (noise + 1)
    elif name.endswith("_scales"):  # a random 4-bit float has a variance of 8.6
        values = noise + 127.5 - math.log2(8.6 * MXFP4_BLOCK * shape[-1]) / 2
    elif name.endswith("_scale_inv"):
        values = (1 + noise / 2) * (3 / FP8_BLOCK / shape[-1]) ** 0.5 / 448
    elif dtype == _FP8:
        values = 448 * noise
    elif len(shape) == 1 or name.endswith("bias"):
        values = noise / 4 + name.endswith("norm.weight")
    else:
        values = noise * (3 / shape[1]) ** 0.5
    return np.lib.stride_tricks.as_strided(values.astype(dtype), shape, (strides * dtype.itemsize).tolist())
