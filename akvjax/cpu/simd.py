"""Vectors of float32 for Numba. LLVM maps any number of lanes onto the machine's registers, so no width is fixed.

A `Vector` takes `+`, `-`, `*` and `/` with another or a number. A *block* is a tuple of vectors, held in registers.
Loads and stores take an array whose last axis is contiguous, and the index of the first lane; nothing checks bounds.

An int32 array holds *pairs* of int16s. A vector carries their bits as they are, and so too the int32 sums of their
products, until those are `converted`.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload, register_jitable

from akvjax.cpu.emitter import FLOAT, INT, ROUNDER, SHORT, Code, Vector, typed

_FEATURES = numba.config.CPU_FEATURES
_FEATURES = (binding.get_host_cpu_features().flatten() if _FEATURES is None else _FEATURES).split(",")

REGISTER = 16 if "+avx512f" in _FEATURES else 8
"""Lanes in a register, or in two of Arm's."""
LANES = 64 if "+avx512f" in _FEATURES else 16
"""Lanes in a row of a product's block: six rows, and one more for an operand, just fit the registers."""
HAS_FLOAT16 = "+f16c" in _FEATURES or not binding.get_process_triple().startswith("x86")
HAS_PAIRS = ("+avx512bw" if "+avx512f" in _FEATURES else "+avx2") in _FEATURES
"""Whether one instruction multiplies pairs of int16s and adds them, which doubles the speed of a product."""
STORAGE: dict[str, np.dtype] = {
    "float32": np.dtype(np.float32),
    "bfloat16": np.dtype(np.uint16),
    "float16": np.dtype(np.int16),
    "float8_e4m3fn": np.dtype(np.uint8),
    "float8_e5m2": np.dtype(np.int8),
    "uint8": np.dtype(np.uint8),  # MXFP4's codes and scales
}
"""Numba has no floats below 32 bits, so an integer dtype stands for each."""

_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True, "_nrt": False}
inner, inlined = register_jitable(**_OPTIONS), register_jitable(**_OPTIONS, forceinline=True)
"""For functions that only kernels call. They allocate nothing, so they count no references to the arrays they pass."""

_CACHE_LINE = 64
_EXP2 = np.polynomial.Chebyshev.interpolate(lambda x: np.expm1(x * math.log(2)) / x, 5, [-0.5, 0.5])
_EXP2_TERMS: list[Any] = [1.0, *_EXP2.convert(kind=np.polynomial.Polynomial).coef.tolist()]

_sized = intrinsic(prefer_literal=True)  # for intrinsics whose `rows` and `lanes` are constants


@_sized
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """A vector from memory, widened to float32."""
    return typed(Vector(lanes.literal_value)(array, index, lanes), lanes.literal_value, lambda code: code.load(0))


@_sized
def load_nibbles(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """The 4-bit floats in the low halves of some bytes, and those in the high halves."""

    def emit(code: Code) -> Any:
        both = code.load_bits(0)
        return code.pack([code.small_float(both, bits=4, exponent=2, lowest_bit=bit) for bit in (0, 4)])

    return typed(types.UniTuple(Vector(lanes.literal_value), 2)(array, index, lanes), lanes.literal_value, emit)


@_sized
def load_powers(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Powers of two, from bytes that are a float32's exponent field."""
    count = lanes.literal_value
    return typed(Vector(count)(array, index, lanes), count, lambda code: code.float_bits(code.load_bits(0), 23))


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector to an array of float32 or of pairs."""

    def emit(code: Code) -> None:
        builder, value = code.builder, code.vector(2)
        builder.store(value, builder.bitcast(code.pointer(0), value.type.as_pointer()), align=2)

    return typed(types.void(array, index, vector), vector.lanes, emit)


@_sized
def prefetch(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Start fetching what `load` would read. An index out of bounds is harmless."""

    def emit(code: Code) -> None:
        start = code.builder.bitcast(code.pointer(0), cgutils.voidptr_t)
        for offset in range(0, code.lanes * array.dtype.bitwidth // 8, _CACHE_LINE):
            line = code.builder.gep(start, [INT(offset)])
            code.call("llvm.prefetch.p0", ir.VoidType(), line, INT(0), INT(3), INT(1))

    return typed(types.void(array, index, lanes), lanes.literal_value, emit)


def _lanewise(emit: Callable[[ir.IRBuilder, Any, Any], Any]) -> Any:
    @intrinsic
    def apply(_: Any, first: Any, second: Any) -> Any:
        vector = first if isinstance(first, Vector) else second
        return typed(vector(first, second), vector.lanes, lambda c: emit(c.builder, c.vector(0), c.vector(1)))

    return apply


def _define(symbol: Any, instruction: str) -> None:
    apply = _lanewise(lambda builder, first, second: getattr(builder, instruction)(first, second, flags=["contract"]))

    @overload(symbol, jit_options={"forceinline": True})
    def on_vectors(first, second):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        if isinstance(first, Vector) or isinstance(second, Vector):
            return lambda first, second: apply(first, second)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
maximum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@intrinsic
def where_within(_: Any, tested: Any, start: Any, stop: Any, inside: Any, outside: Any) -> Any:
    """`inside` in lanes where start <= tested < stop, and `outside` elsewhere, even where `inside` is NaN."""

    def emit(code: Code) -> Any:
        above = code.builder.fcmp_ordered(">=", code.vector(0), code.vector(1))
        below = code.builder.fcmp_ordered("<", code.vector(0), code.vector(2))
        return code.builder.select(code.builder.and_(above, below), code.vector(3), code.vector(4))

    return typed(tested(tested, start, stop, inside, outside), tested.lanes, emit)


@intrinsic
def exp2(_: Any, vector: Any) -> Any:
    """2**x for x <= 0, good to a float32's last bit or two. Below 2**-100 it is zero: denormal numbers are slow."""

    def emit(code: Code) -> Any:
        builder, x, rounder = code.builder, code.vector(0), code.constant(ROUNDER)
        rounded = builder.fadd(x, rounder)
        fraction = builder.fsub(x, builder.fsub(rounded, rounder))
        power = reduce(lambda high, term: code.fma(high, fraction, term), map(code.constant, _EXP2_TERMS[::-1]))
        exponent = builder.shl(builder.bitcast(rounded, code.of(INT)), code.constant(23))
        scale = builder.bitcast(builder.add(exponent, code.constant(127 << 23)), x.type)
        tiny = builder.fcmp_ordered("<", x, code.constant(-100.0))
        return builder.select(tiny, code.constant(0.0), builder.fmul(power, scale))

    return typed(vector(vector), vector.lanes, emit)


@intrinsic
def square_root(_: Any, vector: Any) -> Any:
    name = f"llvm.sqrt.v{vector.lanes}f32"
    return typed(vector(vector), vector.lanes, lambda code: code.call(name, code.of(FLOAT), code.vector(0)))


@intrinsic
def paired(_: Any, first: Any, second: Any) -> Any:
    """Pairs of the two vectors' lanes, rounded."""

    def emit(code: Code) -> Any:
        builder = code.builder
        low = builder.and_(code.rounded(0), code.constant(0xFFFF))
        high = builder.shl(code.rounded(1), code.constant(16))
        return builder.bitcast(builder.or_(low, high), code.of(FLOAT))

    return typed(first(first, second), first.lanes, emit)


@intrinsic
def neighbours_paired(_: Any, vector: Any) -> Any:
    """Pairs of a vector's neighbouring lanes, rounded."""

    def emit(code: Code) -> Any:
        shorts = code.builder.trunc(code.rounded(0), code.of(SHORT))
        return code.builder.bitcast(shorts, ir.VectorType(FLOAT, code.lanes // 2))

    return typed(Vector(vector.lanes // 2)(vector), vector.lanes, emit)


@intrinsic
def wrapped_product(_: Any, vector: Any, number: Any) -> Any:
    """Lanes that were loaded from int32s, times an integer. The product wraps around at 32 bits, and is converted."""

    def emit(code: Code) -> Any:
        builder, factor = code.builder, code.builder.bitcast(code.arguments[1][1], FLOAT)
        product = builder.mul(*(builder.bitcast(x, code.of(INT)) for x in (code.vector(0), code.splat(factor))))
        return builder.sitofp(product, code.of(FLOAT))

    return typed(vector(vector, types.int32), vector.lanes, emit)


@intrinsic
def converted(_: Any, vector: Any) -> Any:
    """Sums of the products of pairs, as float32."""

    def emit(code: Code) -> Any:
        return code.builder.sitofp(code.builder.bitcast(code.vector(0), code.of(INT)), code.of(FLOAT))

    return typed(vector(vector), vector.lanes, emit)


@_sized
def rolled(_: Any, vector: Any, by: Any) -> Any:
    lanes = np.roll(np.arange(vector.lanes), by.literal_value).tolist()
    return typed(vector(vector, by), vector.lanes, lambda code: code.pick(code.vector(0), code.vector(0), lanes))


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    name = f"llvm.vector.reduce.fmax.v{vector.lanes}f32"
    return typed(types.float32(vector), vector.lanes, lambda code: code.call(name, FLOAT, code.vector(0)))


@intrinsic
def summed(_: Any, vector: Any) -> Any:
    def emit(code: Code) -> Any:
        name = f"llvm.vector.reduce.fadd.v{vector.lanes}f32"
        return code.call(name, FLOAT, FLOAT(0), code.vector(0), fastmath=["reassoc"])

    return typed(types.float32(vector), vector.lanes, emit)


@_sized
def zeros(_: Any, rows: Any, lanes: Any) -> Any:
    """A block of zeros."""
    block = types.UniTuple(Vector(lanes.literal_value), rows.literal_value)
    return typed(block(rows, lanes), lanes.literal_value, lambda code: code.pack([code.constant(0.0)] * len(block)))


@intrinsic
def add_outer(_: Any, block: Any, matrix: Any, index: Any, vector: Any) -> Any:
    """The block plus the outer product of `vector` and the column of a matrix that runs down from `index`.

    The matrix and the vector are both of float32, or both of pairs.
    """

    def emit(code: Code) -> Any:
        builder, add = (
            code.builder,
            partial(code.add_pairs, register=REGISTER) if matrix.dtype == types.int32 else code.fma,
        )
        column = (code.splat(builder.bitcast(builder.load(code.pointer(1, row)), FLOAT)) for row in range(len(block)))
        return code.pack([add(x, code.vector(3), sums) for x, sums in zip(column, code.block(0), strict=True)])

    return typed(block(block, matrix, index, vector), vector.lanes, emit)


@intrinsic
def add_products(_: Any, block: Any, matrix: Any, index: Any, vector: Any) -> Any:
    """The block plus `vector` times, lane by lane, each row of the matrix's block at `index`."""

    def emit(code: Code) -> Any:
        return code.pack([code.fma(code.load(1, row), code.vector(3), sums) for row, sums in enumerate(code.block(0))])

    return typed(block(block, matrix, index, vector), vector.lanes, emit)


@intrinsic
def quad_sums(_: Any, block: Any) -> Any:
    """The vector of the sums of a block's four rows."""

    def emit(code: Code) -> Any:
        def added(first: Any, second: Any, lanes: np.ndarray, apart: int) -> Any:
            return code.builder.fadd(*(code.pick(first, second, (lanes + skip).tolist()) for skip in (0, apart)))

        # Until the rows are mixed, no lane leaves its four, since that is slower on most processors.
        zipped = (np.arange(0, code.lanes, 4)[:, None] + [0, code.lanes, 1, code.lanes + 1]).ravel()
        a, b, c, d = code.block(0)
        sums = added(added(a, c, zipped, 2), added(b, d, zipped, 2), zipped, 2)
        while (half := sums.type.count // 2) >= 4:
            sums = added(sums, sums, np.arange(half), half)
        return sums

    return typed(Vector(4)(block), block.dtype.lanes, emit)


@intrinsic
def keep_rolled(_: Any) -> Any:
    """Stop LLVM from unrolling the loop that this is in, which slows a short one, and spills one full of sums."""

    def emit(code: Code) -> None:
        code.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    return typed(types.void(), 0, emit)


@register_jitable
def scratch(rows: int, columns: int) -> np.ndarray:
    """An unset float32 matrix that starts on a cache line, so that no vector straddles two."""
    memory = np.empty(rows * columns + _CACHE_LINE // 4, np.float32)
    start = -np.intp(memory.ctypes.data) % _CACHE_LINE // 4
    return memory[start : start + rows * columns].reshape(rows, columns)
