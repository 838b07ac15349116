"""What the files `v2/quantized.pt` and `v2/quantized-*.pt2` were made from, by the second release."""

import torch

import ops

SCHEME = {"format": "uint4", "block_shape": (1, 4)}


def floats():
    return torch.randn(4, 12, generator=torch.Generator().manual_seed(0))


def relatives():
    """A tensor with its slices, and with copies that had its scales in that release."""
    q = ops.quantize(floats(), "int4", block_shape=(2, -1), symmetric=False)
    return {
        "source": q,
        "whole blocks": q[2:],
        "part of a block": q[:, :5],
        "row of a block": q[1],
        "copied slice": q[1:3],
        "repeat": ops.quantized_repeat(q, 1, 2),
        "repeat along a new dimension": ops.quantized_repeat(q, 2, 1, 1),
        "interleave": ops.quantized_repeat_interleave(q, 2, 0),
        "select": ops.quantized_index_select(q, 1, torch.tensor([3, 0])),
        "cat": ops.quantized_cat([q, q], 1),
        "unfold": ops.quantized_unfold(q, 1, 4, 2),
    }


def buffers():
    schemes = [
        SCHEME,
        SCHEME | {"symmetric": False},
        SCHEME | {"format": "float8_e4m3fn", "scale_dtype": torch.float16},
    ]
    return torch.nn.ModuleList(ops.QBuffer(ops.quantize(floats(), **scheme)) for scheme in schemes)


class Read(torch.nn.Module):
    def forward(self, q):
        return ops.dequantize(q), ops.quantized_repeat(q[:, :3], 2, 1), ops.quantized_unfold(q, 0, 2, 1)


class Write(torch.nn.Module):
    def forward(self, q, x):
        ops.quantize_into(q, x, 0, 1)
        return ops.dequantize(q)


class Attend(torch.nn.Module):
    def forward(self, x, lengths):
        cache = ops.quantize(x.view(1, 1, 12, 4), block_shape=(1, 1, 1, -1), scale_dtype=torch.float16)
        query = x.view(1, 2, 6, 4)
        keys = ops.dequantize(cache, torch.float32)
        grads = torch.ops.fanout.quantized_attention_backward(query, query, keys, keys, None, lengths, 1, False, None)
        return ops.quantized_attention(query, cache, cache, causal=True, lengths=lengths), *grads[:3]


def programs():
    """Each with the arguments that it was exported on."""
    return {
        "read": (Read(), (ops.quantize(floats(), **SCHEME, symmetric=False),)),
        "write-symmetric": (Write(), (ops.quantize(floats(), **SCHEME), floats()[2:])),
        "write-asymmetric": (Write(), (ops.quantize(floats(), **SCHEME, symmetric=False), floats()[2:])),
        "attend": (Attend(), (floats(), torch.tensor([9]))),
    }


def plain(results):
    results = results if isinstance(results, tuple) else (results,)
    return [ops.dequantize(each) if isinstance(each, ops.QTensor) else each for each in results]
