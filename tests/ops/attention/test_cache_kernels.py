"""The kernels of a KV cache. They write the bits that plain torch writes, and attend as float64 does."""

import pytest
import torch
from torch.testing import assert_close

import ops
from ops.attention.backends import backend as backend_module
from tests.ops.quantized import reference

from .caches import Cache

F16 = torch.float16
BF16 = torch.bfloat16
F32 = torch.float32
STEPS = (31, 16, 1, 15, 85)  # The third completes a block of older tokens. The last, one of each sort and a mixed one.
# The scheme, the features of keys and values, heads for each KV head, and queries.
CASES = {
    "int8": (("int8", None, True), (32, 32), 3, 1),
    "int4": (("int4", None, True), (16, 64), 4, 1),
    "int4 with offsets": (("int4", 32, False), (48, 48), 1, 1),
    "uint2, 16 queries": (("uint2", 64, True), (32, 64), 1, 16),
    "float8": (("float8_e4m3fn", None, True), (32, 32), 1, 2),
    "float4": (("float4_e2m1fn", None, True), (32, 64), 2, 1),
    "float8 in groups": (("float8_e5m2", 16, True), (16, 32), 5, 1),
    "odd features": (("int4", 6, False), (7, 13), 2, 1),
}
with_kernels = pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)


def tokens(count, features, device, dtype=F32, batch=2):
    """One channel of the keys is large, and another far from zero."""
    keys, values = (torch.randn(batch, count, 2, each).transpose(1, 2) for each in features)
    keys[..., 0] *= 200
    keys[..., 1] += 100
    return keys.to(device, dtype), values.to(device, dtype)


def queries(like, group=2, count=1):
    query = torch.randn(len(like), count, 2 * group, like.size(3)).transpose(1, 2)
    query[..., :2] /= 100
    return query.to(like)


def written(keys, values, scheme, steps, live=None, **options):
    """By the back end at hand, and checked against plain torch."""

    def fill():
        cache = Cache(keys, values, scheme[0], sum(steps) + 9, *scheme[1:], **options)
        for step in zip(keys.split(steps, 2), values.split(steps, 2), strict=True):
            cache.write(*step, live)
        return cache

    cache = fill()
    with ops.use_backend("portable"):
        assert_close(cache.buffers, fill().buffers, rtol=0, atol=0, equal_nan=True)
    return cache


def assert_attends(cache, query, mask=None, span=1 << 40, mask_start=0, **options):
    first = max(cache.length - span, 0)
    columns = None if mask is None else mask[..., first - mask_start : cache.length - mask_start]
    expected = reference.attention(query, *cache.read(first), columns, **options)
    result = cache.attend(query, mask, span, mask_start, **options)
    tolerance = 2e-5 if query.itemsize > 2 else 4 * torch.finfo(query.dtype).eps
    assert result.dtype == query.dtype
    assert_close(result.cpu().double(), expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return result


def check_case(device, name, dtype=F32, on_device=False):
    scheme, features, group, count = CASES[name]
    keys, values = tokens(sum(STEPS), features, device, dtype)
    live = (torch.arange(50) >= torch.tensor([[5], [40]])).to(device)
    cache = written(keys, values, scheme, STEPS, live, on_device=on_device)
    mask = torch.rand(2, 1, 1, cache.capacity, device=device) < 0.7
    assert_attends(cache, queries(keys, group, count), mask, causal=True)


def check_window(device, span, dtype=F32, on_device=False):
    """Its ring of blocks wraps, and what has left it is NaN."""
    keys, values = tokens(215, (32, 32), device, dtype, batch=1)
    values[:, :, :-span] = torch.nan
    cache = written(keys, values, ("int8", None, True), (60, 155), blocks=4, on_device=on_device)
    mask_start = 0 if on_device else 215 - span
    mask = torch.randn(cache.capacity - mask_start, device=device)
    sinks = torch.randn(6, device=device)
    result = assert_attends(cache, queries(keys, 3), mask, span, mask_start, softcap=2.0, sinks=sinks)
    assert result.isfinite().all()


@with_kernels
@pytest.mark.parametrize("name", CASES)
def test_every_scheme(name, device, backend):
    scheme, features, _, _ = CASES[name]
    layout = Cache(*tokens(1, features, device), scheme[0], 1, *scheme[1:]).layout
    assert backend_module(device).supports_cache(layout) == ((name, backend) != ("odd features", "cpu"))
    check_case(device, name)


@with_kernels
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_every_dtype_with_the_length_in_a_tensor(dtype, device):
    check_case(device, "int8", dtype, on_device=True)


@with_kernels
@pytest.mark.parametrize("span", [3, 23, 30, 140])
def test_a_window_starts_among_the_floats_or_inside_a_block(span, device):
    check_window(device, span, on_device=span == 30)


@with_kernels
@pytest.mark.parametrize("length", [0, 1, 47])
def test_a_cache_without_blocks(length, device):
    keys, values = tokens(length, (32, 32), device, batch=1)
    cache = Cache(keys, values, "int8", max(length, 1), on_device=True).write(keys, values)
    assert cache.buffers.key_codes.numel() == 0
    assert_attends(cache, queries(keys, 3))


@with_kernels
@pytest.mark.parametrize("name", ["int4", "int4 with offsets", "float8"])
def test_constants_infinities_and_nans_get_the_codes_of_plain_torch(name, device):
    scheme, features, _, _ = CASES[name]
    keys, values = tokens(48, features, device, batch=1)
    for channel, special in enumerate((torch.nan, torch.inf, -torch.inf, 3e38)):
        keys[0, 0, 3, channel] = special
        keys[0, 1, 0, channel] = special  # Of a dead token.
        values[0, 0, channel, 1] = special
    keys[..., 5] = 3
    values[:, :, 6] = 0
    values[:, :, 7] = -2
    values[:, :, 8, :2] = torch.tensor([9, -9])
    written(keys, values, scheme, (48,), torch.tensor([[False]], device=device))


@with_kernels
def test_wider_tokens_are_rounded_to_the_caches_dtype_first(device):
    keys, values = tokens(50, (32, 32), device, batch=1)
    expected = written(keys.bfloat16(), values.bfloat16(), ("int8", None, True), (50,))
    cache = Cache(keys.bfloat16(), values.bfloat16(), "int8", expected.capacity).write(keys.mT.contiguous().mT, values)
    assert_close(cache.buffers, expected.buffers, rtol=0, atol=0)


@with_kernels
@pytest.mark.parametrize("format", ["int4", "float8_e4m3fn", "float8_e5m2"])
def test_every_byte_is_decoded_as_plain_torch_decodes_it(format, device):
    keys, values = tokens(48, (16, 256), device, batch=1)
    cache = Cache(keys, values, format, 48, 256).write(keys, values)
    for head in range(2):
        cache.buffers.value_codes[0, head, 0, 0] = torch.arange(cache.buffers.value_codes.size(4)) + 128 * head & 255
    is_first = torch.arange(48, device=device) == 0
    assert_attends(cache, queries(keys, 1), is_first)


@with_kernels
@pytest.mark.parametrize("name", ["int4", "int4 with offsets"])
def test_huge_values_and_huge_masked_keys_do_not_overflow(name, device):
    scheme, features, group, _ = CASES[name]
    keys, values = tokens(120, features, device)
    keys[0, :, :32] *= 1e32
    factor = torch.tensor([1, 2.0**115], device=device).view(2, 1, 1, 1)
    query = queries(keys, group)
    mask = torch.arange(120, device=device) >= 32
    expected = assert_attends(written(keys, values, scheme, (120,)), query, mask)
    assert_close(written(keys, values * factor, scheme, (120,)).attend(query, mask) / factor, expected)


def test_any_number_of_threads_gives_the_same_bits(request):
    keys, values = tokens(1300, (16, 64), "cpu")
    query = queries(keys, 4)
    alone = Cache(keys, values, "int4", 1300).write(keys, values).attend(query, span=1200)
    request.getfixturevalue("seven_threads")
    assert torch.equal(assert_attends(written(keys, values, ("int4", None, True), (70, 1230)), query, span=1200), alone)
