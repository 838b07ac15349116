"""A KV cache over the two ops, and what it should hold, in float64."""

import torch

from ops.attention.backends import portable_cache
from ops.attention.backends.cache import BLOCK, RECENT, coded
from ops.attention.cache_attention import cache_attention
from ops.attention.cache_buffers import cache_layout, new_buffers
from ops.attention.cache_write import cache_write
from ops.quantized.formats import FORMATS
from tests.ops.quantized.reference import FLOAT4_VALUES, nearest_float4


class Cache:
    """It has room for `capacity` tokens like `keys` and `values`. With `on_device` its length is a tensor."""

    def __init__(self, keys, values, format, capacity, group_size=None, symmetric=True, blocks=None, on_device=False):
        self.format = format
        self.capacity = capacity
        self.on_device = on_device
        self.layout = cache_layout(format, group_size, symmetric, keys.size(3), values.size(3), keys.dtype)
        blocks = blocks or coded(capacity) // BLOCK
        self.buffers = new_buffers(self.layout, *keys.shape[:2], blocks, min(capacity, RECENT), keys.device)
        self.length = 0

    def _position(self):
        return torch.tensor(self.length, device=self.buffers.recent.device) if self.on_device else None

    def write_arguments(self, keys, values, live=None):
        end = self.capacity if self.on_device else self.length + keys.size(2)
        return *self.buffers, keys, values, live, self._position(), end, self.format, self.layout.group

    def write(self, keys, values, live=None):
        cache_write(*self.write_arguments(keys, values, live))
        self.length += keys.size(2)
        return self

    def attention_arguments(
        self, query, mask=None, span=1 << 40, mask_start=0, causal=False, scale=None, softcap=None, sinks=None
    ):
        end = self.capacity if self.on_device else self.length
        options = (span, mask_start, causal, scale, softcap, sinks, self.format, self.layout.group)
        return query, *self.buffers, mask, self._position(), end, *options

    def attend(self, *args, **options):
        return cache_attention(*self.attention_arguments(*args, **options)).transpose(1, 2)

    def read(self, first=0):
        length = self._position() if self.on_device else self.length
        return list(portable_cache.read(self.layout, self.buffers, first, self.length, length, torch.float64))


def _rounded_run(x, format, has_offset, live=None):
    """Each run along the last dimension, and the distance between its codes."""
    format = FORMATS[format]
    ranged = x if live is None else x[..., live]
    low, high = ranged.aminmax(dim=-1, keepdim=True) if ranged.size(-1) else (x[..., :1] * 0,) * 2
    if format.mantissa:
        offset = (low + high) / 2 if has_offset else 0
        scale = torch.maximum(high - offset, offset - low) / format.highest
        codes = ((x - offset) / scale).nan_to_num().clamp(format.lowest, format.highest)
        codes = (FLOAT4_VALUES[nearest_float4(codes)] if format.bits == 4 else codes.to(format.dtype)).double()
        return codes * scale + offset, scale * codes.abs().clamp(min=1) / 2**format.mantissa
    half = 2 ** (min(format.bits, 24) - 1)
    scale = (high - low) / (2 * half - 1) if has_offset else torch.where(high > -low, high, low) / -half
    offset = low if has_offset else -half * scale
    return ((x - offset) / scale).nan_to_num().round().clamp(0, 2 * half - 1) * scale + offset, scale.abs().expand_as(x)


def rounded(keys, values, format, group_size=None, symmetric=True, live=None):
    """What a cache of these tokens holds, and how far apart its codes are: each as keys and values."""
    held = [keys.double().clone(), values.double().clone()]
    steps = [torch.zeros_like(each) for each in held]
    boundary = max(keys.size(2) - 16, 0) // 32 * 32
    for sequence in range(len(keys)):
        for first in range(0, boundary, 32):
            block = (sequence, slice(None), slice(first, first + 32))
            is_live = None if live is None else live[sequence, first : first + 32]
            floats, step = _rounded_run(held[0][block].mT, format, True, is_live)
            held[0][block] = floats.mT
            steps[0][block] = step.mT
    group = group_size or (32 if FORMATS[format].bits < 8 else values.size(3))
    for first in range(0, values.size(3), group):
        run = (slice(None), slice(None), slice(boundary), slice(first, first + group))
        held[1][run], steps[1][run] = _rounded_run(held[1][run], format, not symmetric)
    return held, steps


def assert_holds(actual, held, steps):
    """A number halfway between two codes may round either way, so a few may be one code off."""
    for found, expected, step in zip(actual, held, steps, strict=True):
        error = (found - expected).abs()
        slack = 1e-6 * expected.abs().amax((0, 1, 2)) if expected.numel() else 0
        assert (error <= step + slack).all()
        assert (error > slack).sum() <= 2 + error.numel() // 500
