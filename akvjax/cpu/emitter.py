"""The `Vector` type for Numba, and the LLVM instructions from which `simd` makes its operations."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

FLOAT, INT, SHORT = ir.FloatType(), ir.IntType(32), ir.IntType(16)
ROUNDER = 1.5 * 2**23  # adding it leaves a float32's nearest integer in the low bits


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector({lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(FLOAT, vector.lanes))


class Code:
    """Emits LLVM instructions on vectors of one length."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any, values: list[Any], lanes: int) -> None:
        self.context, self.builder, self.lanes = context, builder, lanes
        self.arguments = list(zip(signature.args, values, strict=True))

    def of(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType(element, self.lanes)

    def constant(self, value: float) -> ir.Constant:
        return self.of(INT if isinstance(value, int) else FLOAT)([value] * self.lanes)

    def pick(self, first: Any, second: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.VectorType(INT, len(lanes))(lanes))

    def splat(self, number: Any) -> Any:
        vector = self.builder.insert_element(self.of(FLOAT)(ir.Undefined), number, INT(0))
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
            return self.builder.fpext(self.builder.bitcast(vector, self.of(ir.HalfType())), self.of(FLOAT))
        return self.float_bits(vector, 16) if dtype == types.uint16 else self.builder.bitcast(vector, self.of(FLOAT))

    def load_bits(self, argument: int, down: int = 0) -> Any:
        stored = self.of(self.context.get_data_type(self.arguments[argument][0].dtype))
        pointer = self.builder.bitcast(self.pointer(argument, down), stored.as_pointer())
        return self.builder.load(pointer, align=1, typ=stored)

    def float_bits(self, vector: Any, shift: int) -> Any:
        """The float32s that have these bits, `shift` places up."""
        wide = self.builder.shl(self.builder.zext(vector, self.of(INT)), self.constant(shift))
        return self.builder.bitcast(wide, self.of(FLOAT))

    def small_float(self, vector: Any, bits: int, exponent: int, lowest_bit: int = 0) -> Any:
        """Floats of so many bits, from bytes. They go through float16's fields, where denormal numbers are not slow."""
        builder, short = self.builder, self.of(SHORT)
        top = builder.shl(builder.zext(vector, short), short([16 - bits - lowest_bit] * self.lanes))
        fields = -0x8000 | (2 ** (bits - 1) - 1) << 11 + exponent - bits
        half = builder.and_(builder.ashr(top, short([5 - exponent] * self.lanes)), short([fields] * self.lanes))
        wide = builder.fpext(builder.bitcast(half, self.of(ir.HalfType())), self.of(FLOAT))
        return builder.fmul(wide, self.constant(2.0 ** (16 - 2 ** (exponent - 1))))

    def call(self, name: str, result: ir.Type, *values: Any, **options: Any) -> Any:
        signature = ir.FunctionType(result, [value.type for value in values])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, signature, name), values, **options
        )

    def fma(self, first: Any, second: Any, addend: Any) -> Any:
        return self.call(f"llvm.fmuladd.v{self.lanes}f32", first.type, first, second, addend)

    def add_pairs(self, first: Any, second: Any, addend: Any, register: int) -> Any:
        """`fma` for pairs. LLVM has this instruction only at the width of a `register`, in lanes."""
        builder, words = self.builder, ir.VectorType(INT, register)
        name = "llvm.x86.avx512.pmaddw.d.512" if register == 16 else "llvm.x86.avx2.pmadd.wd"
        sums = []
        for start in range(0, self.lanes, register):
            *operands, earlier = (self.pick(x, x, [*range(start, start + register)]) for x in (first, second, addend))
            shorts = (builder.bitcast(x, ir.VectorType(SHORT, 2 * register)) for x in operands)
            sums.append(builder.add(builder.bitcast(earlier, words), self.call(name, words, *shorts)))
        return builder.bitcast(self.joined(sums), first.type)

    def rounded(self, argument: int) -> Any:
        """int32s whose low halves are the nearest int16s to a vector's lanes."""
        shifted = self.builder.fadd(self.vector(argument), self.constant(ROUNDER), flags=["contract"])
        return self.builder.bitcast(shifted, self.of(INT))

    def joined(self, parts: list[Any]) -> Any:
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [self.pick(*pair, list(range(2 * pair[0].type.count))) for pair in pairs]
        return parts[0]

    def pack(self, block: list[Any]) -> Any:
        return cgutils.pack_array(self.builder, block)


def typed(signature: Any, lanes: int, emit: Callable[[Code], Any]) -> tuple[Any, Callable[..., Any]]:
    """What Numba wants of an intrinsic: its signature and its code generator."""
    return signature, lambda *state: emit(Code(*state, lanes))  # type: ignore[call-arg]
