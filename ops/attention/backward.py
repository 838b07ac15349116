"""The backward of attention, as one op. It dequantizes the live tokens, and takes their gradients to the scales."""

import operator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from autotune.gpus import on_host

from .._core import checks, symbols
from .._core.autograd import Gradients, saved_arguments
from .._core.dtypes import wide
from .._core.op import Arguments, Result, define
from .._core.steps import step
from ..quantized.checks import has_gradient
from ..quantized.dequantize import dequantize_op
from ..quantized.formats import block_count
from ..quantized.gradients import plan_block_sum
from .backends import Cache, portable
from .call import OP, Call, Operand, declare, keys_of, values_of

DIFFERENTIABLE = ("query", "key_scale", "key_zero_point", "value_scale", "value_zero_point", "mask", "sinks")

_SCHEMA = (
    "quantized_attention_backward.v3(Tensor grad, Tensor query, Tensor key_data, Tensor key_scale, "
    "Tensor? key_zero_point, Tensor value_data, Tensor value_scale, Tensor? value_zero_point, Tensor? mask, "
    "Tensor? lengths, int causal, float? scale, SymInt key_padding, str key_format, int[] key_blocks, "
    "SymInt value_padding, str value_format, int[] value_blocks, float? softcap, Tensor? sinks, bool[] output_mask) "
    "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)"
)
"""The results are the gradients of those `DIFFERENTIABLE` arguments that `output_mask` asks for."""


class _Call(NamedTuple):
    forward: Call
    results: tuple[Result | None, ...]


def _declare(args: Arguments) -> _Call:
    op = f"{OP}_backward"
    forward = declare(args)
    if checks.differ(args.grad.shape, forward.results.shape):
        raise RuntimeError(f"{op}: grad has shape {list(args.grad.shape)}, expected {list(forward.results.shape)}")
    if len(args.output_mask) != len(DIFFERENTIABLE):
        raise RuntimeError(f"{op}: output_mask has {len(args.output_mask)} entries, expected {len(DIFFERENTIABLE)}")
    results = []
    for name, is_needed in zip(DIFFERENTIABLE, args.output_mask, strict=True):
        tensor = getattr(args, name)
        if is_needed and tensor is None:
            raise RuntimeError(f"{op}: there is no {name} to give a gradient of")
        if is_needed and name.endswith("scale"):
            has_gradient(OP, tensor.dtype)
        results.append(Result(tensor.shape, tensor.dtype) if is_needed else None)
    return _Call(forward, tuple(results))


def _longest(lengths: Tensor, tokens: int) -> int:
    return min(max([0, *lengths.tolist()]), tokens)


class _LiveTokens:
    """Plans the work on the first `tokens` of the keys or of the values."""

    def __init__(self, cache: Cache, operand: Operand, padding: int, tokens: int) -> None:
        codes, scale, zero_point = cache
        blocks = block_count(tokens, operand.block_shape[2])
        self._operand = operand
        self._shape = (*operand.shape[:2], tokens, operand.shape[3])
        self._dtype = wide(scale.dtype)
        self._dead_blocks = scale.size(2) - blocks
        self._codes = step(Tensor.narrow, codes, 2, 0, tokens)
        self._scale = step(Tensor.narrow, scale, 2, 0, blocks)
        self._zero_point = None if zero_point is None else step(Tensor.narrow, zero_point, 2, 0, blocks)
        self._layout = (padding, operand.format, operand.block_shape, self._dtype)

    def floats(self) -> Tensor:
        return step(dequantize_op, self._codes, self._scale, self._zero_point, *self._layout)

    def scale_grad(self, grad: Tensor) -> Tensor:
        ones = step(torch.ones_like, self._scale, dtype=self._dtype)
        centred = step(dequantize_op, self._codes, ones, self._zero_point, *self._layout)
        sums = plan_block_sum(_plan_product(grad, centred), self._shape, self._operand.block_shape)
        return self._padded(sums, self._operand.scale_dtype)

    def zero_point_grad(self, grad: Tensor) -> Tensor:
        sums = plan_block_sum(grad, self._shape, self._operand.block_shape)
        factors = step(Tensor.neg, step(Tensor.to, self._scale, self._dtype))
        return self._padded(_plan_product(sums, factors), self._operand.zero_point_dtype)

    def _padded(self, grad: Tensor, dtype: torch.dtype | None) -> Tensor:
        padded = step(torch.constant_pad_nd, step(Tensor.to, grad, dtype=dtype), (0, 0, 0, self._dead_blocks))
        return step(Tensor.contiguous, padded)


def _plan_product(grad: Tensor, factors: Tensor) -> Tensor:
    """It overwrites `factors`. A gradient of 0, as a dead token has, hides a NaN there."""
    return step(Tensor.masked_fill_, step(Tensor.mul_, factors, grad), step(Tensor.eq, grad, 0), 0)


def _plan(args: Arguments, call: _Call) -> tuple[Tensor | None, ...]:
    query = args.query
    needed = dict(zip(DIFFERENTIABLE, args.output_mask, strict=True))
    capacity = args.key_data.size(2)
    is_trimmed = args.lengths is not None and on_host(query)
    tokens = symbols.read(_longest, args.lengths, capacity) if is_trimmed else capacity
    keys = _LiveTokens(keys_of(args), call.forward.keys, args.key_padding, tokens)
    values = _LiveTokens(values_of(args), call.forward.values, args.value_padding, tokens)
    mask = args.mask
    if mask is not None:
        mask = step(Tensor.narrow, step(Tensor.expand, mask, (*query.shape[:3], capacity)), 3, 0, tokens)
    grads = step(
        portable.backward,
        args.grad,
        query,
        keys.floats(),
        values.floats(),
        mask,
        args.lengths,
        portable.default_scale(int(query.size(3))) if args.scale is None else args.scale,
        args.softcap,
        args.sinks,
        dtype=wide(query.dtype),
        causal=bool(args.causal),
        of_mask=needed["mask"],
    )
    mask_grad = None
    if needed["mask"]:
        mask_grad = step(torch.constant_pad_nd, grads[3], (0, capacity - tokens)) if is_trimmed else grads[3]
        mask_grad = step(Tensor.contiguous, step(Tensor.sum_to_size, mask_grad, args.mask.shape))
    return (
        grads[0] if needed["query"] else None,
        keys.scale_grad(grads[1]) if needed["key_scale"] else None,
        keys.zero_point_grad(grads[1]) if needed["key_zero_point"] else None,
        values.scale_grad(grads[2]) if needed["value_scale"] else None,
        values.zero_point_grad(grads[2]) if needed["value_zero_point"] else None,
        mask_grad,
        grads[4] if needed["sinks"] else None,
    )


def _no_second_derivative(ctx: Any, needs: Arguments, *grads: Tensor) -> NoReturn:
    raise NotImplementedError(f"{OP}: it has no second derivative")


_backward = define(
    _SCHEMA,
    declare=_declare,
    plan=_plan,
    save=lambda ctx, args, results: None,
    backward=_no_second_derivative,
    sharding="ATTENTION_BACKWARD",
)


def derivative(ctx: Any, needs: Arguments, grad: Tensor) -> Gradients:
    grads = _backward(grad, *saved_arguments(ctx), operator.attrgetter(*DIFFERENTIABLE)(needs))
    return dict(zip(DIFFERENTIABLE, grads, strict=True))
