"""The op of attention's backward, on dequantized keys and values."""

from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from autotune.gpus import on_host

from .._core.op import Arguments, Result, define
from .._core.steps import step
from .backends import portable

_OP = "quantized_attention_backward"


class _Call(NamedTuple):
    results: tuple[Result, ...]


def _declare(args: Arguments) -> _Call:
    """torch's own ops find any other mismatch."""
    for name in ("grad", "query", "keys", "values"):
        tensor = getattr(args, name)
        if tensor.ndim != 4:
            raise RuntimeError(f"{_OP}: {name} has shape {list(tensor.shape)}, expected 4 dimensions")
    if args.of_mask and args.mask is None:
        raise RuntimeError(f"{_OP}: there is no mask to give a gradient of")
    grads = [Result(tensor.shape, tensor.dtype) for tensor in (args.query, args.keys, args.values)]
    if args.of_mask:
        return _Call((*grads, Result(args.mask.shape, args.mask.dtype)))
    return _Call((*grads, Result((*args.query.shape[:2], 0), args.query.dtype)))


def _plan(args: Arguments, call: _Call) -> tuple[Tensor, ...]:
    return step(
        portable.backward,
        args.grad,
        args.query,
        args.keys,
        args.values,
        args.mask,
        args.lengths,
        portable.default_scale(int(args.query.size(3))) if args.scale is None else args.scale,
        causal=bool(args.causal),
        of_mask=args.of_mask,
        on_host=on_host(args.query),
    )


def _no_second_derivative(ctx: Any, needs: Arguments, *grads: Tensor) -> NoReturn:
    raise NotImplementedError("quantized_attention: it has no second derivative")


attention_backward = define(
    "quantized_attention_backward(Tensor grad, Tensor query, Tensor keys, Tensor values, Tensor? mask, "
    "Tensor? lengths, int causal, bool of_mask, float? scale) -> (Tensor, Tensor, Tensor, Tensor)",
    declare=_declare,
    plan=_plan,
    save=lambda ctx, args, results: None,
    backward=_no_second_derivative,
    sharding="ATTENTION_BACKWARD",
)
"""The gradients of the query, the keys, the values and the mask, which has one element for each score."""
