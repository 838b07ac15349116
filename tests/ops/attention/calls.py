"""The ops of a KV cache, as the contract's suite calls them."""

import torch

import ops
from ops.attention.cache_attention import cache_attention
from ops.attention.cache_write import cache_write
from tests.support.calls import Call

_TOKENS = 50


def _written(keys, values, live, position):
    """The suite expects its inputs to stay as they are, so this fills a cache of its own, which `vmap` maps too."""
    like = ops.quantize(keys).scale + ops.quantize(values).scale  # Unlike torch's ops, it checks their storage.

    def zeros(*shape, dtype):
        return like.new_zeros(keys.shape[0], 1, *shape, dtype=dtype)

    codes = (zeros(1, 16, 16, dtype=torch.uint8), zeros(1, 32, 8, dtype=torch.uint8))
    scales = (zeros(1, 2, 16, dtype=torch.float32), zeros(1, 1, 1, 32, dtype=torch.float32))
    buffers = (codes[0], scales[0], codes[1], scales[1], zeros(64, 32, dtype=keys.dtype))
    cache_write(*buffers, keys, values, live, position, 64, "int4", 16)
    return buffers


def _write_inputs(size):
    return *(torch.randn(size, 1, _TOKENS, 16) for _ in range(2)), torch.rand(size, _TOKENS) < 0.9, torch.tensor(0)


def _attended(query, key_codes, key_scales, value_codes, value_scales, recent, mask, length):
    buffers = (key_codes, key_scales.float(), value_codes, value_scales.float(), recent)
    return cache_attention(query, *buffers, mask, length, 64, 40, 0, True, None, None, None, "int4", 16)


def _attention_inputs(size):
    return (
        torch.randn(size, 2, 3, 16),
        torch.randint(256, (size, 1, 1, 16, 16), dtype=torch.uint8),
        torch.rand(size, 1, 1, 2, 16) / 16,
        torch.randint(256, (size, 1, 1, 32, 8), dtype=torch.uint8),
        torch.rand(size, 1, 1, 1, 1, 32) / 16,
        torch.randn(size, 1, 64, 32),
        torch.rand(3, 64) < 0.9,
        torch.tensor(_TOKENS),
    )


CALLS = [
    Call("cache_write", _written, _write_inputs, differentiable=False),
    Call("cache_attention", _attended, _attention_inputs, differentiable=False),
]
