"""Numba functions as XLA custom calls, so that they run inside a jitted step, on all cores and on XLA's own buffers.

The offsets below count 8-byte words in the structs of XLA's `xla/ffi/api/c_api.h`.
"""

import hashlib
import inspect
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numba
import numpy as np
from jaxtyping import Array, DTypeLike
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from akvjax.cpu import simd, team
from akvjax.cpu.team import words

_EXTENSION, _ARGUMENTS, _RESULTS = 1, 9, 14  # in XLA_FFI_CallFrame
_DATA, _DIMS = 3, 5  # in XLA_FFI_Buffer
_KIND, _NEXT, _METADATA = 1, 2, 3  # in XLA_FFI_Metadata_Extension, whose kind is 1
_VERSION, _TRAITS = 3, 4  # in XLA_FFI_Metadata
_API_VERSION = 0 | 3 << 32  # major 0 and minor 3, as two int32s

_WORD = ir.IntType(64)
_compile = partial(numba.cfunc, cache=True, error_model="numpy")


class Kernel:
    """A worker for `team.run`, compiled or read from the disk cache. XLA holds a bare pointer: keep it for good."""

    def __init__(self, worker: Callable[[int, int, int, int], None], phases: int = 1) -> None:
        self._compiled = _compile(types.void(*[types.intp] * 4))(worker)
        self._header = team.start()[0].ctypes.data, self._compiled.address, phases

    def __call__(self, shapes: Any, *arguments: Array, aliases: dict[int, int] | None = None, shared: int = -1) -> Any:
        """Run it under `jit`, for results of these shapes. `aliases` maps arguments to results written in place.

        `shared` has a bit for each phase that is worth splitting among threads.
        """
        header = np.array([*self._header, shared, team.THREADS], np.int64).view(np.int32)
        aliases = {argument + 1: result for argument, result in (aliases or {}).items()}
        return jax.ffi.ffi_call(_register()[0], shapes, input_output_aliases=aliases)(header, *arguments)


def fingerprint(*modules: ModuleType) -> str:
    """A digest of this package and `modules`, for a worker to keep in its closure.

    Numba's disk cache watches a function's own file and closure, but not what it calls.
    """
    paths = [*sorted(Path(__file__).parent.glob("*.py")), *(Path(inspect.getfile(module)) for module in modules)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def storage(dtype: DTypeLike) -> np.dtype:
    """The dtype as which the kernels see an array of `dtype`."""
    name = np.dtype(dtype).name
    if name not in simd.STORAGE or (name not in ("float32", "bfloat16") and not simd.HAS_FLOAT16):
        raise ValueError(f"the CPU kernels cannot read {name} on this processor")
    return simd.STORAGE[name]


def _buffer(table: int, skipped: int) -> Any:
    @intrinsic(prefer_literal=True)
    def buffer(_: Any, frame: Any, index: Any, dtype: Any, rank: Any) -> Any:
        """The frame's buffer number `index`, as an array. `index` and `rank` are constants."""
        kind = types.Array(dtype.dtype, rank.literal_value, "C")

        def emit(context: Any, builder: ir.IRBuilder, _: Any, values: list[Any]) -> Any:
            def read(address: Any, offset: int) -> Any:
                return builder.load(builder.gep(builder.inttoptr(address, _WORD.as_pointer()), [_WORD(offset)]))

            buffer = read(read(values[0], table), index.literal_value + skipped)
            shape = [read(read(buffer, _DIMS), axis) for axis in range(kind.ndim)]
            strides = [_WORD(kind.dtype.bitwidth // 8)]
            for size in shape[:0:-1]:
                strides.insert(0, builder.mul(strides[0], size))
            array = context.make_array(kind)(context, builder)
            data = builder.inttoptr(read(buffer, _DATA), array.data.type)
            context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None)
            return array._getvalue()

        return kind(frame, index, dtype, rank), emit

    return buffer


argument, result, _header = _buffer(_ARGUMENTS, 1), _buffer(_RESULTS, 0), _buffer(_ARGUMENTS, 0)


@cache
def _register() -> tuple[str, Any]:
    """The one custom call. Workers are reached by address, which spares Numba from compiling each again within it."""
    sources = fingerprint()

    def handle(frame: int) -> int:
        assert sources  # puts the fingerprint in the closure
        extension = words(frame)[_EXTENSION]
        while extension and words(extension)[_KIND] & 0xFFFFFFFF != 1:
            extension = words(extension)[_NEXT]
        if extension:  # XLA is only asking about the handler
            metadata = words(words(extension)[_METADATA])
            metadata[_VERSION], metadata[_TRAITS] = _API_VERSION, 0
        else:
            header = _header(frame, 0, np.int64, 1)
            team.run(header[0], header[1], frame, header[2], header[3], header[4])
        return 0

    handler = _compile(types.intp(types.intp))(handle)
    jax.ffi.register_ffi_target("akvjax", jax.ffi.pycapsule(handler.ctypes), platform="cpu")
    return "akvjax", handler
