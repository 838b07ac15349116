"""Vectors for numba kernels, of `LANES` numbers unless a kernel asks for more.

numba leaves vectorising to LLVM, which gives up on short loops, NaN-aware comparisons and 16-bit floats. With these a
kernel says what it wants, and LLVM only splits each vector into the processor's registers. Python's operators work
lane by lane; a scalar operand takes the vector's element type, and a comparison gives a vector of booleans.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 16

_WORD = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: types.Type, lanes: int = LANES) -> None:
        super().__init__(f"Vector({dtype}, {lanes})")
        self.dtype = dtype
        self.lanes = lanes


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def splat(builder: ir.IRBuilder, scalar: ir.Value, lanes: int = LANES) -> ir.Value:
    single = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, _WORD(0))
    return builder.shuffle_vector(single, single, ir.VectorType(_WORD, lanes)(None))


def convert(context: Any, builder: ir.IRBuilder, value: ir.Value, source: Any, target: Vector) -> ir.Value:
    if not isinstance(source, Vector):
        return splat(builder, context.cast(builder, value, source, target.dtype), target.lanes)
    old, new, result = source.dtype, target.dtype, context.get_value_type(target)
    if value.type == result:
        return value
    signed = getattr(old, "signed", False)
    if isinstance(old, types.Float):
        if isinstance(new, types.Float):
            return (builder.fpext if new.bitwidth > old.bitwidth else builder.fptrunc)(value, result)
        return builder.fptosi(value, result)
    if isinstance(new, types.Float):
        return (builder.sitofp if signed else builder.uitofp)(value, result)
    if result.element.width < value.type.element.width:
        return builder.trunc(value, result)
    return (builder.sext if signed else builder.zext)(value, result)


# Operators


def _define_operator(function: Any, emit: Callable[..., ir.Value], *, compares: bool = False) -> None:
    def operand_type(left: Any, right: Any) -> Vector | None:
        vectors = {side for side in (left, right) if isinstance(side, Vector)}
        return vectors.pop() if len(vectors) == 1 else None

    @type_callable(function)
    def result_type(typing: Any) -> Any:
        return lambda left, right: (
            (vector := operand_type(left, right)) and (Vector(types.boolean, vector.lanes) if compares else vector)
        )

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        vector: Any = operand_type(*signature.args)
        operands = (convert(context, builder, *pair, vector) for pair in zip(args, signature.args, strict=True))
        return emit(builder, vector.dtype, *operands)

    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector), (Vector, types.Boolean)):
        lower_builtin(function, *operands)(generate)


def _define_arithmetic(name: str, on_floats: str, on_signed: str, on_unsigned: str | None = None) -> None:
    def emit(builder: ir.IRBuilder, dtype: Any, left: ir.Value, right: ir.Value) -> ir.Value:
        on_integers = on_signed if getattr(dtype, "signed", True) else on_unsigned or on_signed
        return getattr(builder, on_floats if isinstance(dtype, types.Float) else on_integers)(left, right)

    _define_operator(getattr(operator, f"__{name}__"), emit)
    _define_operator(getattr(operator, f"__i{name}__"), emit)


def _define_comparison(function: Any, symbol: str) -> None:
    def emit(builder: ir.IRBuilder, dtype: Any, left: ir.Value, right: ir.Value) -> ir.Value:
        if isinstance(dtype, types.Float):
            return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, left, right)
        return (builder.icmp_signed if dtype.signed else builder.icmp_unsigned)(symbol, left, right)

    _define_operator(function, emit, compares=True)


_define_arithmetic("add", "fadd", "add")
_define_arithmetic("sub", "fsub", "sub")
_define_arithmetic("mul", "fmul", "mul")
_define_arithmetic("truediv", "fdiv", "")
_define_arithmetic("and", "", "and_")
_define_arithmetic("or", "", "or_")
_define_arithmetic("xor", "", "xor")
_define_arithmetic("lshift", "", "shl")
_define_arithmetic("rshift", "", "ashr", "lshr")
for _name, _symbol in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    _define_comparison(getattr(operator, _name), _symbol)
