"""The quantized functions, as the contract suite calls them."""

import torch

import ops
from tests.support.calls import Call

from .reference import block_counts, random_codes


def call(name, function, format, block_shape, *, length=8, more=lambda size: (), **traits):
    """`function(q, *more(size))` for a `q` of shape `[size, 3, length]`. A `length` of `None` grows with the size."""

    def inputs(size):
        shape = (size, 3, size if length is None else length)
        counts = block_counts(shape, block_shape)
        return random_codes(format, shape), torch.rand(counts) / 64 + 0.01, torch.rand(counts), *more(size)

    def on_parts(codes, scale, zero_point, *rest):
        result = function(
            ops.QTensor.from_codes(codes, scale, zero_point, format=format, block_shape=block_shape), *rest
        )
        return (result.codes(), result.scale, result.zero_point) if isinstance(result, ops.QTensor) else result

    return Call(name, on_parts, inputs, **traits)


def permutation(size):
    return (torch.randperm(size),)


def counts(size):
    """They add up to twice the size."""
    return (torch.bincount(torch.randint(max(size, 1), (2 * size,)), minlength=size),)


def round_trip(x):
    return ops.dequantize(ops.quantized_repeat(ops.quantize(x, "int4", block_shape=(1, 4), symmetric=False), 2, 1))


def unfolded_values(q):
    return ops.dequantize(ops.quantized_unfold(q, 2, 3, 2))


def written(q, x, start):
    """The contract's suite expects its inputs to stay as they are, so this writes to a copy."""
    floats = ops.dequantize(q) + ops.dequantize(ops.quantize(x))  # Mapped, whichever input `vmap` maps.
    cache = ops.quantize(floats, "int4", block_shape=(1, 1, 4), symmetric=False)
    ops.quantize_into(cache, x, 1, start)
    return ops.dequantize(cache)


def attended(q, query, mask, lengths, sinks):
    cache = ops.quantized_repeat(q, 1, 1, 1, 1)
    return ops.quantized_attention(query, cache, cache, mask, causal=True, lengths=lengths, softcap=2.0, sinks=sinks)


def attention_inputs(size):
    return torch.randn(1, size, 2, 16), torch.randn(2, 3), torch.tensor([2]), torch.randn(size)


CALLS = [
    Call("quantize", round_trip, lambda size: (torch.randn(size, 7),), differentiable=False),
    call("quantized_repeat", lambda q: ops.quantized_repeat(q, 2, 2, 1, 3), "int4", (1, -1, 4), length=6),
    call("quantized_repeat-any-length", lambda q: ops.quantized_repeat(q, 1, 1, 2), "uint2", (1, 1, -1), length=None),
    call(
        "quantized_repeat_interleave",
        lambda q, repeats: ops.quantized_repeat_interleave(q, repeats, 0, output_size=2 * repeats.shape[0]),
        "int8",
        (1, 1, -1),
        more=counts,
    ),
    call(
        "quantized_index_select",
        lambda q, index: ops.quantized_index_select(q, 0, index),
        "int4",
        (2, 1, 4),
        more=permutation,
    ),
    call(
        "quantized_cat",
        lambda q: ops.quantized_cat([q, ops.quantized_repeat_interleave(q, 2, 2)], 2),
        "int4",
        (1, -1, 2),
        length=5,
    ),
    call(
        "narrow",
        lambda q: ops.dequantize(q.narrow(0, 0, q.shape[0])[:, 1:, 1:]),
        "int4",
        (1, 2, 4),
        refuses_jit_trace=True,
    ),
    call(
        "quantize_into",
        written,
        "int8",
        (1, 1, -1),
        more=lambda size: (torch.randn(size, 1, 8), torch.tensor(1)),
        differentiable=False,
        refuses_jit_trace=True,
    ),
    call(
        "quantized_attention",
        attended,
        "int8",
        (1, 1, -1),
        length=16,
        more=attention_inputs,
        twice_differentiable=False,
        cast=lambda inputs, dtype: [*inputs[:3], inputs[3].to(dtype), *inputs[4:]],
    ),
    call("quantized_unfold", unfolded_values, "int4", (1, -1, 4)),
    call("dequantize_repeat", lambda q: ops.dequantize_repeat(q, 2, 1, 2), "int8", (2, -1, 4), length=None),
    call("dequantize_repeat_interleave", lambda q: ops.dequantize_repeat_interleave(q, 4, 1), "int4", (1, 1, -1)),
    call(
        "dequantize_repeat_interleave-tensor",
        lambda q, repeats: ops.dequantize_repeat_interleave(q, repeats, 0, output_size=2 * repeats.shape[0]),
        "int8",
        (1, 1, -1),
        more=counts,
    ),
]
