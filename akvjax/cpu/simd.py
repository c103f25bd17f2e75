"""Vectors of float32 for Numba. LLVM maps any number of lanes onto the machine's registers, so no width is fixed.

A `Vector` takes `+`, `-`, `*` and `/` with another or a number. A *block* is a tuple of vectors, held in registers.
Loads and stores take an array whose last axis is contiguous, and the index of the first lane; nothing checks bounds.

An int32 array holds *pairs* of int16s. A vector carries their bits as they are, and so too the int32 sums of their
products, until those are `converted`.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_jitable, register_model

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

_FLOAT, _INT, _SHORT = ir.FloatType(), ir.IntType(32), ir.IntType(16)
_CACHE_LINE = 64
_ROUNDER = 1.5 * 2**23  # adding it leaves a float32's nearest integer in the low bits
_EXP2 = np.polynomial.Chebyshev.interpolate(lambda x: np.expm1(x * math.log(2)) / x, 5, [-0.5, 0.5])
_EXP2_TERMS: list[Any] = [1.0, *_EXP2.convert(kind=np.polynomial.Polynomial).coef.tolist()]


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector({lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


class _Code:
    """Emits LLVM instructions on vectors of one length."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any, values: list[Any], lanes: int) -> None:
        self.context, self.builder, self.lanes = context, builder, lanes
        self.arguments = list(zip(signature.args, values, strict=True))

    def of(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType(element, self.lanes)

    def constant(self, value: float) -> ir.Constant:
        return self.of(_INT if isinstance(value, int) else _FLOAT)([value] * self.lanes)

    def pick(self, first: Any, second: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.VectorType(_INT, len(lanes))(lanes))

    def splat(self, number: Any) -> Any:
        vector = self.builder.insert_element(self.of(_FLOAT)(ir.Undefined), number, _INT(0))
        return self.pick(vector, vector, [0] * self.lanes)

    def vector(self, argument: int) -> Any:
        """An argument that is a vector or a number, as a vector."""
        kind, value = self.arguments[argument]
        if isinstance(kind, Vector):
            return value
        return self.splat(self.context.cast(self.builder, value, kind, types.float32))

    def block(self, argument: int) -> list[Any]:
        return cgutils.unpack_tuple(self.builder, self.arguments[argument][1])

    def pointer(self, argument: int, down: int = 0) -> Any:
        """The address in an array argument of the index that follows it, moved `down` rows."""
        (kind, array), (index_kind, index) = self.arguments[argument : argument + 2]
        index = self.context.cast(self.builder, index, index_kind, types.UniTuple(types.intp, kind.ndim))
        index = cgutils.unpack_tuple(self.builder, index)
        index[0] = self.builder.add(index[0], index[0].type(down))
        array = self.context.make_array(kind)(self.context, self.builder, array)
        return cgutils.get_item_pointer(self.context, self.builder, kind, array, index)

    def load(self, argument: int, down: int = 0) -> Any:
        vector, dtype = self.load_bits(argument, down), self.arguments[argument][0].dtype
        if dtype.bitwidth == 8:
            return self.small_float(vector, bits=8, exponent=5 if dtype.signed else 4)
        if dtype == types.int16:
            return self.builder.fpext(self.builder.bitcast(vector, self.of(ir.HalfType())), self.of(_FLOAT))
        return self.float_bits(vector, 16) if dtype == types.uint16 else self.builder.bitcast(vector, self.of(_FLOAT))

    def load_bits(self, argument: int, down: int = 0) -> Any:
        stored = self.of(self.context.get_data_type(self.arguments[argument][0].dtype))
        pointer = self.builder.bitcast(self.pointer(argument, down), stored.as_pointer())
        return self.builder.load(pointer, align=1, typ=stored)

    def float_bits(self, vector: Any, shift: int) -> Any:
        """The float32s that have these bits, `shift` places up."""
        wide = self.builder.shl(self.builder.zext(vector, self.of(_INT)), self.constant(shift))
        return self.builder.bitcast(wide, self.of(_FLOAT))

    def small_float(self, vector: Any, bits: int, exponent: int, lowest_bit: int = 0) -> Any:
        """Floats of so many bits, from bytes. They go through float16's fields, where denormal numbers are not slow."""
        builder, short = self.builder, self.of(_SHORT)
        top = builder.shl(builder.zext(vector, short), short([16 - bits - lowest_bit] * self.lanes))
        fields = -0x8000 | (2 ** (bits - 1) - 1) << 11 + exponent - bits
        half = builder.and_(builder.ashr(top, short([5 - exponent] * self.lanes)), short([fields] * self.lanes))
        wide = builder.fpext(builder.bitcast(half, self.of(ir.HalfType())), self.of(_FLOAT))
        return builder.fmul(wide, self.constant(2.0 ** (16 - 2 ** (exponent - 1))))

    def call(self, name: str, result: ir.Type, *values: Any, **options: Any) -> Any:
        signature = ir.FunctionType(result, [value.type for value in values])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, signature, name), values, **options
        )

    def fma(self, first: Any, second: Any, addend: Any) -> Any:
        return self.call(f"llvm.fmuladd.v{self.lanes}f32", first.type, first, second, addend)

    def add_pairs(self, first: Any, second: Any, addend: Any) -> Any:
        """`fma` for pairs. LLVM has this instruction only at the width of a register."""
        builder, words = self.builder, ir.VectorType(_INT, REGISTER)
        name = "llvm.x86.avx512.pmaddw.d.512" if REGISTER == 16 else "llvm.x86.avx2.pmadd.wd"
        sums = []
        for start in range(0, self.lanes, REGISTER):
            *operands, earlier = (self.pick(x, x, [*range(start, start + REGISTER)]) for x in (first, second, addend))
            shorts = (builder.bitcast(x, ir.VectorType(_SHORT, 2 * REGISTER)) for x in operands)
            sums.append(builder.add(builder.bitcast(earlier, words), self.call(name, words, *shorts)))
        return builder.bitcast(self.joined(sums), first.type)

    def rounded(self, argument: int) -> Any:
        """int32s whose low halves are the nearest int16s to a vector's lanes."""
        shifted = self.builder.fadd(self.vector(argument), self.constant(_ROUNDER), flags=["contract"])
        return self.builder.bitcast(shifted, self.of(_INT))

    def joined(self, parts: list[Any]) -> Any:
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [self.pick(*pair, list(range(2 * pair[0].type.count))) for pair in pairs]
        return parts[0]

    def pack(self, block: list[Any]) -> Any:
        return cgutils.pack_array(self.builder, block)


def _typed(signature: Any, lanes: int, emit: Callable[[_Code], Any]) -> tuple[Any, Callable[..., Any]]:
    """What Numba wants of an intrinsic: its signature and its code generator."""
    return signature, lambda *state: emit(_Code(*state, lanes))  # type: ignore[call-arg]


_sized = intrinsic(prefer_literal=True)  # for intrinsics whose `rows` and `lanes` are constants


@_sized
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """A vector from memory, widened to float32."""
    return _typed(Vector(lanes.literal_value)(array, index, lanes), lanes.literal_value, lambda code: code.load(0))


@_sized
def load_nibbles(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """The 4-bit floats in the low halves of some bytes, and those in the high halves."""

    def emit(code: _Code) -> Any:
        both = code.load_bits(0)
        return code.pack([code.small_float(both, bits=4, exponent=2, lowest_bit=bit) for bit in (0, 4)])

    return _typed(types.UniTuple(Vector(lanes.literal_value), 2)(array, index, lanes), lanes.literal_value, emit)


@_sized
def load_powers(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Powers of two, from bytes that are a float32's exponent field."""
    count = lanes.literal_value
    return _typed(Vector(count)(array, index, lanes), count, lambda code: code.float_bits(code.load_bits(0), 23))


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector to an array of float32 or of pairs."""

    def emit(code: _Code) -> None:
        builder, value = code.builder, code.vector(2)
        builder.store(value, builder.bitcast(code.pointer(0), value.type.as_pointer()), align=2)

    return _typed(types.void(array, index, vector), vector.lanes, emit)


@_sized
def prefetch(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Start fetching what `load` would read. An index out of bounds is harmless."""

    def emit(code: _Code) -> None:
        start = code.builder.bitcast(code.pointer(0), cgutils.voidptr_t)
        for offset in range(0, code.lanes * array.dtype.bitwidth // 8, _CACHE_LINE):
            line = code.builder.gep(start, [_INT(offset)])
            code.call("llvm.prefetch.p0", ir.VoidType(), line, _INT(0), _INT(3), _INT(1))

    return _typed(types.void(array, index, lanes), lanes.literal_value, emit)


def _lanewise(emit: Callable[[ir.IRBuilder, Any, Any], Any]) -> Any:
    @intrinsic
    def apply(_: Any, first: Any, second: Any) -> Any:
        vector = first if isinstance(first, Vector) else second
        return _typed(vector(first, second), vector.lanes, lambda c: emit(c.builder, c.vector(0), c.vector(1)))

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

    def emit(code: _Code) -> Any:
        above = code.builder.fcmp_ordered(">=", code.vector(0), code.vector(1))
        below = code.builder.fcmp_ordered("<", code.vector(0), code.vector(2))
        return code.builder.select(code.builder.and_(above, below), code.vector(3), code.vector(4))

    return _typed(tested(tested, start, stop, inside, outside), tested.lanes, emit)


@intrinsic
def exp2(_: Any, vector: Any) -> Any:
    """2**x for x <= 0, good to a float32's last bit or two. Below 2**-100 it is zero: denormal numbers are slow."""

    def emit(code: _Code) -> Any:
        builder, x, rounder = code.builder, code.vector(0), code.constant(_ROUNDER)
        rounded = builder.fadd(x, rounder)
        fraction = builder.fsub(x, builder.fsub(rounded, rounder))
        power = reduce(lambda high, term: code.fma(high, fraction, term), map(code.constant, _EXP2_TERMS[::-1]))
        exponent = builder.shl(builder.bitcast(rounded, code.of(_INT)), code.constant(23))
        scale = builder.bitcast(builder.add(exponent, code.constant(127 << 23)), x.type)
        tiny = builder.fcmp_ordered("<", x, code.constant(-100.0))
        return builder.select(tiny, code.constant(0.0), builder.fmul(power, scale))

    return _typed(vector(vector), vector.lanes, emit)


@intrinsic
def square_root(_: Any, vector: Any) -> Any:
    name = f"llvm.sqrt.v{vector.lanes}f32"
    return _typed(vector(vector), vector.lanes, lambda code: code.call(name, code.of(_FLOAT), code.vector(0)))


@intrinsic
def paired(_: Any, first: Any, second: Any) -> Any:
    """Pairs of the two vectors' lanes, rounded."""

    def emit(code: _Code) -> Any:
        builder = code.builder
        low, high = (
            builder.and_(code.rounded(0), code.constant(0xFFFF)),
            builder.shl(code.rounded(1), code.constant(16)),
        )
        return builder.bitcast(builder.or_(low, high), code.of(_FLOAT))

    return _typed(first(first, second), first.lanes, emit)


@intrinsic
def neighbours_paired(_: Any, vector: Any) -> Any:
    """Pairs of a vector's neighbouring lanes, rounded."""

    def emit(code: _Code) -> Any:
        shorts = code.builder.trunc(code.rounded(0), code.of(_SHORT))
        return code.builder.bitcast(shorts, ir.VectorType(_FLOAT, code.lanes // 2))

    return _typed(Vector(vector.lanes // 2)(vector), vector.lanes, emit)


@intrinsic
def wrapped_product(_: Any, vector: Any, number: Any) -> Any:
    """Lanes that were loaded from int32s, times an integer. The product wraps around at 32 bits, and is converted."""

    def emit(code: _Code) -> Any:
        builder, factor = code.builder, code.builder.bitcast(code.arguments[1][1], _FLOAT)
        product = builder.mul(*(builder.bitcast(x, code.of(_INT)) for x in (code.vector(0), code.splat(factor))))
        return builder.sitofp(product, code.of(_FLOAT))

    return _typed(vector(vector, types.int32), vector.lanes, emit)


@intrinsic
def converted(_: Any, vector: Any) -> Any:
    """Sums of the products of pairs, as float32."""

    def emit(code: _Code) -> Any:
        return code.builder.sitofp(code.builder.bitcast(code.vector(0), code.of(_INT)), code.of(_FLOAT))

    return _typed(vector(vector), vector.lanes, emit)


@_sized
def rolled(_: Any, vector: Any, by: Any) -> Any:
    lanes = np.roll(np.arange(vector.lanes), by.literal_value).tolist()
    return _typed(vector(vector, by), vector.lanes, lambda code: code.pick(code.vector(0), code.vector(0), lanes))


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    name = f"llvm.vector.reduce.fmax.v{vector.lanes}f32"
    return _typed(types.float32(vector), vector.lanes, lambda code: code.call(name, _FLOAT, code.vector(0)))


@intrinsic
def summed(_: Any, vector: Any) -> Any:
    def emit(code: _Code) -> Any:
        name = f"llvm.vector.reduce.fadd.v{vector.lanes}f32"
        return code.call(name, _FLOAT, _FLOAT(0), code.vector(0), fastmath=["reassoc"])

    return _typed(types.float32(vector), vector.lanes, emit)


@_sized
def zeros(_: Any, rows: Any, lanes: Any) -> Any:
    """A block of zeros."""
    block = types.UniTuple(Vector(lanes.literal_value), rows.literal_value)
    return _typed(block(rows, lanes), lanes.literal_value, lambda code: code.pack([code.constant(0.0)] * len(block)))


@intrinsic
def add_outer(_: Any, block: Any, matrix: Any, index: Any, vector: Any) -> Any:
    """The block plus the outer product of `vector` and the column of a matrix that runs down from `index`.

    The matrix and the vector are both of float32, or both of pairs.
    """

    def emit(code: _Code) -> Any:
        builder, add = code.builder, code.add_pairs if matrix.dtype == types.int32 else code.fma
        column = (code.splat(builder.bitcast(builder.load(code.pointer(1, row)), _FLOAT)) for row in range(len(block)))
        return code.pack([add(x, code.vector(3), sums) for x, sums in zip(column, code.block(0), strict=True)])

    return _typed(block(block, matrix, index, vector), vector.lanes, emit)


@intrinsic
def add_products(_: Any, block: Any, matrix: Any, index: Any, vector: Any) -> Any:
    """The block plus `vector` times, lane by lane, each row of the matrix's block at `index`."""

    def emit(code: _Code) -> Any:
        return code.pack([code.fma(code.load(1, row), code.vector(3), sums) for row, sums in enumerate(code.block(0))])

    return _typed(block(block, matrix, index, vector), vector.lanes, emit)


@intrinsic
def quad_sums(_: Any, block: Any) -> Any:
    """The vector of the sums of a block's four rows."""

    def emit(code: _Code) -> Any:
        def added(first: Any, second: Any, lanes: np.ndarray, apart: int) -> Any:
            return code.builder.fadd(*(code.pick(first, second, (lanes + skip).tolist()) for skip in (0, apart)))

        # Until the rows are mixed, no lane leaves its four, since that is slower on most processors.
        zipped = (np.arange(0, code.lanes, 4)[:, None] + [0, code.lanes, 1, code.lanes + 1]).ravel()
        a, b, c, d = code.block(0)
        sums = added(added(a, c, zipped, 2), added(b, d, zipped, 2), zipped, 2)
        while (half := sums.type.count // 2) >= 4:
            sums = added(sums, sums, np.arange(half), half)
        return sums

    return _typed(Vector(4)(block), block.dtype.lanes, emit)


@intrinsic
def keep_rolled(_: Any) -> Any:
    """Stop LLVM from unrolling the loop that this is in, which slows a short one, and spills one full of sums."""

    def emit(code: _Code) -> None:
        code.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    return _typed(types.void(), 0, emit)


@register_jitable
def scratch(rows: int, columns: int) -> np.ndarray:
    """An unset float32 matrix that starts on a cache line, so that no vector straddles two."""
    memory = np.empty(rows * columns + _CACHE_LINE // 4, np.float32)
    start = -np.intp(memory.ctypes.data) % _CACHE_LINE // 4
    return memory[start : start + rows * columns].reshape(rows, columns)
