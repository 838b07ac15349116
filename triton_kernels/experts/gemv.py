"""The GEMV that gives the result of `switch_linear` on codes when most experts have at most one entry, as in decoding.

Tensor cores would multiply 16 rows for one, and laying the codes out for them takes as many instructions as decoding.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import VECTOR_BYTES, Launcher, any_stride, ceil_div, power_of_two, warp_size
from ..numerics import narrow, steps, widen
from ..quantized.dequantize import decode, widen_scale
from .jobs import clamp_entries, find_expert
from .rows import aligned, convert
from .weights import Layout, scale_offset

_WORDS = tl.constexpr(VECTOR_BYTES // 4)
_SIZES = ["entries", "experts", "N", "vectors", "expert_stride", "line_stride", "unit"]
# The bits of 2.0**23. They are an argument, since one instruction cannot take both them and a mask as constants.
_UNIT = 150 << 23


@triton.jit
def _load_words(words_ptr: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    """The four words at each address of a matrix, as four matrices. Each stays in the thread that loaded it."""
    words = tl.load(words_ptr[:, :, None] + tl.arange(0, _WORDS), mask[:, :, None], 0)
    even, odd = tl.split(tl.reshape(words, [words.shape[0], words.shape[1], 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _float(words: tl.tuple, INDEX: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """One of the floats in some words."""
    if tl.float32 == DTYPE:
        value = words[INDEX].to(DTYPE, bitcast=True)
    elif tl.bfloat16 == DTYPE:
        value = (words[INDEX // 2] << 16 - INDEX % 2 * 16 & -0x10000).to(tl.float32, bitcast=True)
    else:
        value = (words[INDEX // 2] >> INDEX % 2 * 16).to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
    return value


@triton.jit
def _centred(
    words: tl.tuple, INDEX: tl.constexpr, centre: tl.tensor, unit: tl.tensor, FORMAT: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """One of the codes in some words, less any zero point. It is what `decode` gives, in fewer instructions."""
    word = words[INDEX * BITS // 32]
    SHIFT: tl.constexpr = INDEX * BITS % 32
    IS_FLOAT: tl.constexpr = FORMAT == "float8_e5m2" or FORMAT == "float8_e4m3fn" or FORMAT == "float4_e2m1fn"
    IS_FOLDED: tl.constexpr = False if centre is None or IS_FLOAT else centre.dtype.primitive_bitwidth == 8
    if FORMAT == "float8_e5m2":
        value = decode(word >> SHIFT, FORMAT, BITS)
    elif FORMAT == "float8_e4m3fn":  # As float32, the same exponent and mantissa are 2**120 times too small.
        value = (word << 24 - SHIFT >> 4 & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120
        value = tl.where(tl.abs(value) > 448, float("nan"), value)
    elif FORMAT == "float4_e2m1fn":  # Likewise.
        value = (word << 28 - SHIFT >> 6 & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**126
    else:  # An integer stays where it lies in its half of a word, under an exponent that makes its last bit 1.
        LOW: tl.constexpr = SHIFT % 16
        SIGN: tl.constexpr = 2 ** (BITS - 1) if FORMAT == "int8" or FORMAT == "int4" else 0
        zero = unit + (SIGN * 2**LOW - LOW * 2**23)
        value = (word >> SHIFT - LOW & (2**BITS - 1) * 2**LOW ^ zero).to(tl.float32, bitcast=True)
        origin = zero.to(tl.float32, bitcast=True)
        value -= origin + centre.to(tl.float32) if IS_FOLDED else origin
    if centre is not None and not IS_FOLDED:
        value -= convert(centre, tl.float32)
    return value


@triton.jit(do_not_specialize=_SIZES)
def multiply_entry(
    source_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales: tl.tuple,
    bias_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    order_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    entries: tl.tensor,
    experts: tl.tensor,
    N: tl.tensor,
    vectors: tl.tensor,
    expert_stride: tl.tensor,
    line_stride: tl.tensor,
    scale_strides: tl.tuple,
    unit: tl.tensor,
    CODING: tl.constexpr,
    SOURCE_TOP_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_VECTORS: tl.constexpr,
) -> None:
    """A program owns `BLOCK_N` columns of one entry, over all of K. An entry with no expert gets zeros.

    A thread reads 16 bytes, a *vector*, of a few lines at each step, and decodes them in float32. Each lies in one
    block. Neighbouring programs take the same columns of neighbouring positions, so an expert's entries meet in L2.
    """
    FORMAT: tl.constexpr = CODING.format  # Triton 3.6 cannot pass a field that is a string.
    DTYPE: tl.constexpr = source_ptr.dtype.element_ty
    CODES: tl.constexpr = 32 * _WORDS // CODING.bits  # In a vector.
    FLOATS: tl.constexpr = 32 * _WORDS // DTYPE.primitive_bitwidth
    position = tl.program_id(0) % entries
    column = tl.program_id(0) // entries * BLOCK_N + tl.arange(0, BLOCK_N)
    entry = clamp_entries(tl.load(order_ptr + position), entries)
    expert = find_expert(position, offsets_ptr, experts)
    is_routed = expert < experts

    line = tl.minimum(column, N - 1)[:, None]
    lines = weight_ptr.to(tl.pointer_type(tl.int32)) + expert * aligned(expert_stride, _WORDS)
    lines += line * aligned(line_stride, _WORDS).to(tl.int64)
    row = source_ptr.to(tl.pointer_type(tl.int32)) + entry // SOURCE_TOP_K * vectors * (CODES // FLOATS * _WORDS)
    first_scale = scale_offset(expert, scale_strides[0], CODING.expert_block)
    first_scale += scale_offset(line, scale_strides[1], CODING.line_block)
    totals = tl.zeros([BLOCK_N, BLOCK_VECTORS], tl.float32)
    for first in steps(0, tl.where(is_routed, vectors, 0), BLOCK_VECTORS):
        vector = first + tl.arange(0, BLOCK_VECTORS)[None, :]
        mask = vector < vectors
        codes = _load_words(lines + vector * _WORDS, mask)
        offsets = first_scale + scale_offset(vector, scale_strides[2], CODING.length_block // CODES)
        factor = widen_scale(tl.load(scales[0] + offsets, mask, 0)).to(tl.float32)
        centre = tl.load(scales[1] + offsets, mask, 0) if len(scales) > 1 else None
        sums = tl.zeros_like(totals)
        for part in tl.static_range(CODES // FLOATS):
            floats = _load_words(row + (vector * (CODES // FLOATS) + part) * _WORDS, mask)
            for index in tl.static_range(FLOATS):
                value = _centred(codes, part * FLOATS + index, centre, unit, FORMAT, CODING.bits) * factor
                sums += value * _float(floats, index, DTYPE)
        totals += sums

    total = tl.sum(totals, 1)
    if bias_ptr is not None:
        total += widen(tl.load(bias_ptr + expert * N + column, column < tl.where(is_routed, N, 0), 0.0))
    if gates_ptr is not None:
        total *= convert(tl.load(gates_ptr + entry, is_routed, 0.0), tl.float32)
    tl.store(out_ptr + entry * N + column, narrow(total, out_ptr.dtype.element_ty), column < N)


def suits(weight: Layout, dtype: torch.dtype) -> bool:
    """K-major codes of up to 8 bits, whose lines and blocks are whole vectors."""
    if weight.format is None or weight.bits > 8 or dtype == torch.float64:
        return False
    in_vector = 8 * VECTOR_BYTES // weight.bits
    is_whole = weight.shape[2] % in_vector == weight.blocks[2] % in_vector == 0
    return weight.k_major and weight.vector == VECTOR_BYTES and is_whole


def prepare(lines_per_thread: int, num_warps: int, weight: Layout, source_top_k: int) -> Any:
    """A `linear.Multiply` that takes no partner."""
    experts, N, _ = weight.shape
    vectors = weight.stored_length // VECTOR_BYTES
    block_vectors = min(power_of_two(vectors), 32)
    block_n = lines_per_thread * num_warps * warp_size() // block_vectors
    launch = Launcher(
        multiply_entry,
        # Scales that Triton knows to be contiguous get another layout, and it then moves the row through shared memory.
        {"scale_strides": lambda strides: tuple(map(any_stride, strides))},
        CODING=weight.coding(1, 1),
        SOURCE_TOP_K=source_top_k,
        BLOCK_N=block_n,
        BLOCK_VECTORS=block_vectors,
        num_warps=num_warps,
    )
    n_tiles = ceil_div(N, block_n)
    layout = (experts, N, vectors, *(stride // 4 for stride in weight.strides), weight.scale_strides, _UNIT)

    def multiply(
        source: Tensor,
        data: Tensor,
        scales: tuple[Tensor, ...],
        bias: Tensor | None,
        gates: Tensor | None,
        partner: None,
        order: Tensor,
        offsets: Tensor,
    ) -> tuple[Tensor, None]:
        entries = order.numel()
        out = source.new_empty(entries, N)
        launch(entries * n_tiles, source, data, scales, bias, gates, order, offsets, out, entries, *layout)
        return out, None

    return multiply
