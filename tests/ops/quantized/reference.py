"""Quantized tensors the slow way, sharing no code with the library, and random ones to test with."""

import itertools
import math

import torch

import ops

RANGES = {
    "int8": (-128, 127, torch.int8),
    "uint8": (0, 255, torch.uint8),
    "int32": (-(2**31), 2**31 - 1, torch.int32),
    "int4": (-8, 7, torch.int8),
    "uint4": (0, 15, torch.uint8),
    "uint2": (0, 3, torch.uint8),
}
FLOAT8 = {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}
FLOAT4 = "float4_e2m1fn"
FLOAT4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FORMATS = [*RANGES, *FLOAT8, FLOAT4]
PACKED_BITS = {"int4": 4, "uint4": 4, "uint2": 2, FLOAT4: 4}
E8M0 = torch.float8_e8m0fnu
_PATTERNS = RANGES | {FLOAT4: RANGES["uint4"]}


def nearest_float4(values):
    """The bit patterns. Of two that are equally near, `argmin` takes the first, so the even ones are listed first."""
    patterns = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    distances = (values.double().abs()[..., None] - FLOAT4_VALUES[patterns]).abs()
    return patterns[distances.argmin(-1)] + 8 * values.signbit()


def random_codes(format, shape):
    """Any bit pattern, so also the infinities and NaNs of float8."""
    if format in FLOAT8:
        return torch.randint(256, shape, dtype=torch.uint8).view(FLOAT8[format])
    low, high, dtype = _PATTERNS[format]
    return torch.randint(low, high + 1, shape, dtype=dtype)


def block_counts(shape, block_shape):
    return [1 if block == -1 else math.ceil(size / block) for size, block in zip(shape, block_shape, strict=True)]


def random_qtensor(format, shape, block_shape, scale_dtype=torch.float32, zero_point_dtype=None, device="cpu"):
    counts = block_counts(shape, block_shape)
    scale = (torch.rand(counts, dtype=torch.float64) + 0.01).to(scale_dtype)
    zero_point = zero_point_dtype and (torch.rand(counts, dtype=torch.float64) * 9).to(zero_point_dtype)
    codes = random_codes(format, shape)
    return ops.QTensor.from_codes(codes, scale, zero_point, format=format, block_shape=block_shape).to(device)


def codes_of(q):
    """Reads packed codes one column at a time."""
    if q.format not in PACKED_BITS:
        return q.data.cpu()
    bits = PACKED_BITS[q.format]
    data = q.data.cpu().long()
    codes = torch.zeros(q.shape, dtype=torch.int64)
    for column in range(q.shape[-1]):
        byte, shift = divmod(column * bits, 8)
        codes[..., column] = data[..., byte] // 2**shift % 2**bits
    return torch.where(codes > _PATTERNS[q.format][1], codes - 2**bits, codes).to(_PATTERNS[q.format][2])


def numbers_of(q):
    codes = codes_of(q)
    return FLOAT4_VALUES[codes.long()] if q.format == FLOAT4 else codes


def by_element(values, shape, block_shape):
    """The entry of each element's block."""
    assert list(values.shape) == block_counts(shape, block_shape)
    for dim, (size, block) in enumerate(zip(shape, block_shape, strict=True)):
        blocks = [0 if block == -1 else position // block for position in range(size)]
        values = values.index_select(dim, torch.tensor(blocks, dtype=torch.int64))
    return values


def dequantize(q, dtype=None):
    computing = torch.float64 if q.scale.dtype == torch.float64 else torch.float32
    values = numbers_of(q).to(computing)
    dtype = dtype or (torch.float32 if q.scale.dtype == E8M0 else q.scale.dtype)
    if q.zero_point is not None:
        values = values - by_element(q.zero_point.cpu().to(computing), q.shape, q.block_shape)
    return (values * by_element(q.scale.cpu().to(computing), q.shape, q.block_shape)).to(dtype)


def each_block(shape, block_shape):
    """The index of each block among the scales, and its slices."""
    for index in itertools.product(*map(range, block_counts(shape, block_shape))):
        pairs = zip(index, block_shape, strict=True)
        yield index, tuple(slice(None) if block == -1 else slice(i * block, (i + 1) * block) for i, block in pairs)


def assert_same_bits(actual, expected):
    """Equal values with equal signs of zero. Any NaN stands for all."""
    actual = actual.detach().cpu()
    expected = expected.detach().cpu()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if actual.dtype == E8M0:  # It has neither a sign nor a zero.
        return
    assert torch.equal(actual.signbit() & (actual == 0), expected.signbit() & (expected == 0))


def attention(query, keys, values, mask=None, causal=False, scale=None, lengths=None, softcap=None, sinks=None):
    """In float64 on floats, one sequence at a time."""
    query, keys, values = (tensor.cpu().double() for tensor in (query, keys, values))
    (batch, heads, queries, features) = query.shape
    tokens = keys.size(2)
    results = []
    added = torch.zeros(()) if mask is None else mask.cpu().double()
    added = (added.log() if mask is not None and mask.dtype == torch.bool else added).expand(*query.shape[:3], tokens)
    for sequence, live in enumerate([tokens] * batch if lengths is None else lengths.tolist()):
        k, v = (x[sequence, :, :live].repeat_interleave(heads // x.size(1), 0) for x in (keys, values))
        scores = query[sequence] @ k.mT * (features**-0.5 if scale is None else scale)
        scores = (scores if softcap is None else softcap * (scores / softcap).tanh()) + added[sequence, :, :, :live]
        if causal:
            scores = scores.masked_fill(~torch.ones(queries, live, dtype=torch.bool).tril(live - queries), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.cpu().double()[:, None, None].expand(heads, queries, 1)], 2)
        is_blind = (scores == -torch.inf).all(2, keepdim=True)
        results.append(scores.masked_fill(is_blind, 0).softmax(2).masked_fill(is_blind, 0)[:, :, :live] @ v)
    return torch.stack(results)
