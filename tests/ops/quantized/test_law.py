"""`dequantize(op(q))` is `op(dequantize(q))`, for every format, layout, op and back end."""

import random

import pytest
import torch

import ops

from . import reference
from .reference import E8M0, FORMATS, PACKED_BITS, assert_same_bits, random_qtensor

SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 32, 33)
BLOCKS = (-1, -1, 1, 1, 2, 3, 4, 8, 16, 40)
ZERO_POINTS = (None, None, torch.int8, torch.int64, torch.float32, torch.bfloat16, torch.float64)
SCALES = (torch.float32, torch.float16, torch.bfloat16, torch.float64, E8M0)


def laid_out(draw, tensor):
    """The same values as they are, or as a slice of a larger tensor whose dimensions may be in any order."""
    if draw.random() < 0.5:
        return tensor
    order = draw.sample(range(tensor.ndim), tensor.ndim) if draw.random() < 0.4 else list(range(tensor.ndim))
    margins = [draw.choice((0, 0, 1, 16)) for _ in order]
    larger = tensor.new_empty([tensor.size(dim) + margin for dim, margin in zip(order, margins, strict=True)])
    part = larger[tuple(slice(margin, None) for margin in margins)]
    return part.permute([order.index(dim) for dim in range(tensor.ndim)]).copy_(tensor)


def draw_shape(draw):
    shape = [draw.choice(SIZES[:9]) for _ in range(draw.randint(0, 3))] + [draw.choice((*SIZES, 64, 131))]
    if draw.random() < 0.06:
        shape[draw.randrange(len(shape))] = 0
    return shape


def draw_qtensor(draw, format, shape, scale_dtype, device):
    block_shape = [draw.choice(BLOCKS) for _ in shape]
    q = random_qtensor(format, shape, block_shape, scale_dtype, draw.choice(ZERO_POINTS), device)
    data = q.data
    if format in PACKED_BITS and (used := shape[-1] * PACKED_BITS[format] % 8):
        data[..., -1] |= 0xFF << used & 0xFF  # What lies in the padding must not matter.
    parts = (None if part is None else laid_out(draw, part) for part in (data, q.scale, q.zero_point))
    return ops.QTensor.from_packed(*parts, format=format, block_shape=block_shape, shape=shape)


def draw_repeats(draw, q):
    return [
        draw.choice((1, 1, 1, 1, 2, 2, 3, 5, 0 if draw.random() < 0.2 else 2))
        for _ in range(len(q.shape) + draw.choice((0, 0, 1)))
    ]


def draw_dim(draw, q):
    return draw.choice((-1, draw.randrange(-len(q.shape), len(q.shape))))


def draw_counts(draw, q, dim):
    if draw.random() < 0.6:
        return draw.choice((0, 1, 2, 2, 3, 4, 8, 9, 31))
    return torch.randint(4, (q.shape[dim],), dtype=draw.choice((torch.int32, torch.int64))).to(q.device)


def on_cpu(value):
    return value.cpu() if isinstance(value, torch.Tensor) else value


# Each of these gives an op's result, and the same op on plain values.


def repeat(draw, q):
    repeats = draw_repeats(draw, q)
    return ops.quantized_repeat(q, *repeats), reference.dequantize(q).repeat(repeats)


def repeat_interleave(draw, q):
    dim = draw_dim(draw, q)
    counts = draw_counts(draw, q, dim)
    expected = reference.dequantize(q).repeat_interleave(on_cpu(counts), dim)
    size = draw.choice((None, expected.size(dim)))
    return ops.quantized_repeat_interleave(q, counts, dim, output_size=size), expected


def index_select(draw, q):
    dim = draw_dim(draw, q)
    size = q.shape[dim]
    index = torch.randint(max(size, 1), (size and draw.randrange(20),), dtype=draw.choice((torch.int32, torch.int64)))
    result = ops.quantized_index_select(q, dim, laid_out(draw, index.to(q.device)))
    return result, reference.dequantize(q).index_select(dim, index)


def cat(draw, q):
    dim = draw_dim(draw, q)
    parts = [q]
    for _ in range(draw.randrange(5)):
        shape = list(q.shape)
        shape[dim] = draw.choice((0, 1, 1, 1, *SIZES))
        parts.append(q if draw.random() < 0.2 else draw_qtensor(draw, q.format, shape, q.scale.dtype, q.device))
    return ops.quantized_cat(parts, dim), torch.cat([reference.dequantize(part) for part in parts], dim)


def unfold(draw, q):
    dim = draw_dim(draw, q)
    size = draw.randint(0, min(q.shape[dim], draw.choice((4, 200))))
    step = draw.choice((1, 2, 3, 4, 8))
    return ops.quantized_unfold(q, dim, size, step), reference.dequantize(q).unfold(dim, size, step)


COPIES = [repeat, repeat_interleave, index_select, cat, unfold]


def examples(*name, count):
    for number in range(count):
        yield random.Random(f"{name} {number}")


@pytest.mark.parametrize("op", COPIES)
@pytest.mark.parametrize("format", FORMATS)
def test_copies_keep_the_values(format, op, backend, device):
    for draw in examples(
        format, op.__name__, count=(8 if backend == "triton" else 25) * (1 + 2 * (format in PACKED_BITS))
    ):
        q = draw_qtensor(draw, format, draw_shape(draw), draw.choice(SCALES), device)
        result, expected = op(draw, q)
        assert (result.format, result.shape, result.device) == (format, expected.shape, q.device)
        assert_same_bits(reference.dequantize(result), expected)
        if op is not unfold or format in PACKED_BITS:
            assert result.data.is_contiguous()
            assert result.scale.is_contiguous()


def check_dequantization(draw, q, dtype):
    values = reference.dequantize(q, dtype)
    repeats = draw_repeats(draw, q)
    dim = draw_dim(draw, q)
    counts = draw_counts(draw, q, dim)
    for result, expected in (
        (ops.dequantize(q, dtype), values),
        (ops.dequantize_repeat(q, repeats, dtype=dtype), values.repeat(repeats)),
        (ops.dequantize_repeat_interleave(q, counts, dim, dtype=dtype), values.repeat_interleave(on_cpu(counts), dim)),
    ):
        assert_same_bits(result, expected)
        assert result.is_contiguous()


@pytest.mark.parametrize("format", FORMATS)
def test_fused_dequantization(format, backend, device):
    for draw in examples(format, count=10 if backend == "triton" else 60):
        q = draw_qtensor(draw, format, draw_shape(draw), draw.choice(SCALES[:3]), device)
        check_dequantization(draw, q, torch.float32)


@pytest.mark.parametrize(
    ("format", "scale_dtype", "dtype"),
    [
        ("int8", torch.bfloat16, None),
        ("int4", torch.float32, torch.float16),
        ("int32", torch.float64, None),
        ("uint8", torch.float64, torch.float32),
        ("uint2", torch.float32, torch.float64),
        ("float8_e5m2", torch.float64, torch.bfloat16),
        ("float4_e2m1fn", E8M0, None),
        ("uint4", E8M0, torch.bfloat16),
    ],
    ids=str,
)
def test_dequantization_in_other_dtypes(format, scale_dtype, dtype, backend, device):
    for draw in examples(format, dtype, count=5 if backend == "triton" else 30):
        check_dequantization(draw, draw_qtensor(draw, format, draw_shape(draw), scale_dtype, device), dtype)
