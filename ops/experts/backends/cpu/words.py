"""The words that a tile multiplies. One holds a float, or two bfloat16s if the processor multiplies those in pairs.

The type of `like`, a pointer to the rows, decides. The instructions for pairs take subnormals for zeros, as in oneDNN.
They are declared on integers, as in LLVM 15, and later versions translate that.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ...._cpu import simd
from ...._cpu.jit import processor_has
from ...._cpu.pointer import Pointer
from ...._cpu.vector import LANES, Vector, splat

HAS_PAIRS = processor_has("avx512bf16")
_SHORT, _WORD = ir.IntType(16), ir.IntType(32)


def _is_paired(like: Pointer) -> bool:
    return HAS_PAIRS and like.element == "bfloat16"


def _shuffled(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Any) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.VectorType(_WORD, len(lanes))(list(lanes)))


def _by_register(builder: ir.IRBuilder, name: str, element: ir.Type, *vectors: ir.Value) -> ir.Value:
    """Applies an instruction to each `LANES` lanes of the vectors."""
    results = []
    for first in range(0, vectors[0].type.count, LANES):
        args = [_shuffled(builder, vector, vector, range(first, first + LANES)) for vector in vectors]
        signature = ir.FunctionType(ir.VectorType(element, LANES), [arg.type for arg in args])
        function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.avx512bf16.{name}.512")
        results.append(builder.call(function, args))
    while len(results) > 1:
        lanes = range(2 * results[0].type.count)
        results = [_shuffled(builder, *pair, lanes) for pair in zip(results[::2], results[1::2], strict=True)]
    return results[0]


def _zipped(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    count = first.type.count
    shorts = _shuffled(builder, first, second, [lane // 2 + lane % 2 * count for lane in range(2 * count)])
    return builder.bitcast(shorts, ir.VectorType(ir.FloatType(), count))


@intrinsic
def per_word(typing: Any, like: Pointer) -> Any:
    return types.int64(like), lambda *_: ir.IntType(64)(1 + _is_paired(like))


@intrinsic
def numbers_in(typing: Any, words: Pointer, like: Pointer) -> Any:
    """A pointer to words, as one to the numbers in them."""
    result = like if _is_paired(like) else words
    return result(words, like), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(result)
    )


@intrinsic
def narrowed(typing: Any, vector: Vector, target: Pointer) -> Any:
    """What to store at `target`. Numbers that go in pairs are rounded by one instruction."""
    if not _is_paired(target):
        return vector(vector, target), lambda context, builder, _, args: args[0]
    signature = Vector(target.stored, vector.lanes)(vector, target)
    return signature, lambda context, builder, _, args: _by_register(builder, "cvtneps2bf16", _SHORT, args[0])


@intrinsic
def words_of(typing: Any, first: Vector, second: Vector, like: Pointer) -> Any:
    """In each lane, the word of that lane of both vectors, or only of the first."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        if not _is_paired(like):
            return args[0]
        return _zipped(builder, *(_by_register(builder, "cvtneps2bf16", _SHORT, vector) for vector in args[:2]))

    return first(first, second, like), generate


@intrinsic(prefer_literal=True)
def interleave(typing: Any, numbers: Pointer, count: types.IntegerLiteral) -> Any:
    """Makes `count` pairs, in place, of so many numbers and as many that follow them."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        if _is_paired(numbers):
            start = builder.bitcast(args[0], ir.VectorType(_SHORT, count.literal_value).as_pointer())
            pairs = _zipped(builder, *(builder.load(builder.gep(start, [_WORD(half)]), align=1) for half in (0, 1)))
            builder.store(pairs, builder.bitcast(start, pairs.type.as_pointer()), align=1)

    return types.none(numbers, count), generate


@intrinsic
def add_products(typing: Any, total: Vector, words: Vector, word: Any, like: Pointer) -> Any:
    """`total`, plus in each lane the products of the numbers in that one of `words` with those in `word`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        factors = args[1], splat(builder, args[2], total.lanes)
        if not _is_paired(like):
            return simd.fused(builder, *factors, args[0])
        pairs = [builder.bitcast(factor, ir.VectorType(_WORD, total.lanes)) for factor in factors]
        return _by_register(builder, "dpbf16ps", ir.FloatType(), args[0], *pairs)

    return total(total, words, word, like), generate
