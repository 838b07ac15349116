"""Calls that between them take every path of the quantized kernels."""

import torch

import ops
from tests.ops.quantized import reference

PER_TOKEN = (1, 1, -1)
WHOLE = (-1, -1, -1)
INDEX = torch.tensor([4, 0, 4, 2, 1, 3, 3])


def repeat(*counts):
    return lambda q: ops.quantized_repeat(q, counts), lambda x: x.repeat(counts)


def interleave(count, dim):
    return lambda q: ops.quantized_repeat_interleave(q, count, dim), lambda x: x.repeat_interleave(count, dim)


def select(dim):
    return lambda q: ops.quantized_index_select(q, dim, INDEX.to(q.device)), lambda x: x.index_select(dim, INDEX)


def unfold(*window):
    return lambda q: ops.quantized_unfold(q, *window), lambda x: x.unfold(*window)


def narrow(*bounds):
    return lambda q: q.narrow(*bounds), lambda x: x.narrow(*bounds)


def cat(count):
    return lambda q: ops.quantized_cat([q] * count, -1), lambda x: torch.cat([x] * count, -1)


def fused(repeats, dim):
    def ours(q):
        counts = repeats.to(q.device) if isinstance(repeats, torch.Tensor) else repeats
        return ops.dequantize_repeat_interleave(q, counts, dim)

    return ours, lambda x: x.repeat_interleave(repeats, dim)


# The operand, the op here and on plain values, and at most how many times the least traffic it may cause.
# The least counts the operand once, also where `cat` is given it several times.
CASES = {
    "wide rows": (("int8", (3, 50, 128), WHOLE), *repeat(1, 4, 1), 1),
    "many copies": (("int8", (1, 5, 128), WHOLE), *repeat(37, 1, 1), 1.11),
    "short runs": (("int8", (3, 50, 64), WHOLE), *interleave(4, 1), 1),
    "narrow rows": (("int8", (3, 500, 3), WHOLE), *repeat(1, 1, 8), 1.01),
    "narrow words": (("int8", (3, 500, 6), WHOLE), *repeat(1, 1, 3), 1.01),
    "odd copies": (("int8", (3, 7, 147), WHOLE), *interleave(3, 0), 1),
    "words of 4 bytes": (("int32", (3, 150, 5), WHOLE), *interleave(3, 0), 1),
    "whole packed bytes": (("int4", (3, 50, 127), WHOLE), *interleave(4, 0), 1),
    "gather": (("float8_e4m3fn", (5, 64, 128), WHOLE), *select(0), 1.17),
    "odd packed rows": (("int4", (3, 40, 51), WHOLE), *repeat(1, 1, 3), 1.02),
    "short packed rows": (("uint2", (3, 900, 3), WHOLE), *repeat(1, 1, 7), 1.02),
    "packed interleave": (("uint2", (3, 20, 51), WHOLE), *interleave(3, 2), 1.01),
    "packed gather": (("uint2", (3, 400, 5), WHOLE), *select(2), 1.04),
    "packed windows": (("int4", (3, 20, 51), WHOLE), *unfold(1, 5, 3), 1.05),
    "packed slice": (("uint2", (3, 20, 51), WHOLE), *narrow(2, 3, 48), 1.05),
    "packed cat": (("int4", (3, 20, 51), WHOLE), *cat(3), 1.52),
    "a byte from four parts": (("uint2", (3, 20, 1), WHOLE), *cat(6), 2.67),
    "int8 heads": (("int8", (3, 30, 64), PER_TOKEN, torch.bfloat16), *fused(4, 0), 1),
    "int4 groups": (("int4", (3, 30, 64), (1, 1, 32), torch.float16, torch.int8), *fused(4, 0), 1),
    "uint2 channels": (
        ("uint2", (3, 32, 64), (1, 16, 1), torch.float32, torch.float32),
        *fused(9, 0),
        1.06,
    ),
    "odd rows by counts": (("int4", (7, 9, 33), (2, 1, 5)), *fused(INDEX, 0), 1.15),
}


def values(result):
    return reference.dequantize(result) if isinstance(result, ops.QTensor) else result
