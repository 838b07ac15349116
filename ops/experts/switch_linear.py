"""`switch_linear`: one op and one backward op, for floats and codes, with or without a route."""

import operator
from typing import Any

import torch
from torch import Tensor

from .._core import checks as core_checks
from .._core.autograd import Gradients, save_arguments, saved_arguments
from .._core.dtypes import FLOATS, autocast_dtype
from .._core.jit_trace import traced_whole
from .._core.op import Arguments, define
from .._torch_private.symbolic import holds
from .._torch_private.tensors import are_in_memory
from ..quantized.qtensor import QTensor
from ..routing.route import LABELS, Route
from . import checks
from .layer import DIFFERENTIABLE, declare, declare_backward, has_dtype_of_x
from .linear_plans import plan_backward, plan_forward
from .recompute import producer_of, recompute


@traced_whole
def switch_linear(
    index: Tensor,
    x: Tensor,
    weight: Tensor | QTensor,
    bias: Tensor | None = None,
    *,
    gates: Tensor | None = None,
    route: Route | None = None,
) -> Tensor:
    """Gives row `n` the linear layer of its branch: `weight[index[n]] @ x[n] + bias[index[n]]`.

    It never syncs with a GPU, copies no weight for a row, and follows autocast as `torch.nn.functional.linear` does.

    Args:
        index: `[N]`, `[N, k]`, or `[]` for one branch for all rows; integers or bools. A value outside
            `[0, branches)` gives zeros and no gradient.
        x: `[N, in]`, or with an `[N, k]` index also `[N, k, in]`.
        weight: `[branches, out, in]`, with any strides, such as those of a transposed view. A `QTensor` may have any
            format and blocks, and is decoded tile by tile.
        bias: `[branches, out]`.
        gates: The shape of `index`, in any float dtype. Each result is multiplied by its gate, and those of a row are
            summed.
        route: `ops.route(index, branches)`, which spares the forward and the backward their sorts.

    Returns:
        `[N, k, out]` for an `[N, k]` index without gates, and otherwise `[N, out]`, in the dtype of `x`.

    Raises:
        TypeError: An argument has the wrong Python type.
        RuntimeError: Shapes, dtypes or devices do not fit.

    Example:
        >>> weight = torch.tensor([[[1.0, 1.0]], [[10.0, 0.0]]])
        >>> x, index = torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([[0, 1], [1, -1]])
        >>> ops.switch_linear(index, x, weight, gates=torch.full((2, 2), 0.5))
        tensor([[ 6.5000],
                [15.0000]])
    """
    op = "switch_linear"
    if not isinstance(x, Tensor):
        raise core_checks.wrong_type(op, "x", x, "a Tensor")
    order, inverse, offsets = checks.NO_ROUTE if route is None else checks.parts_of_route(op, route)
    dtype = autocast_dtype(x)
    is_autocast = dtype is not None and _follows_autocast(x)
    if is_autocast:
        x, weight, bias = _autocast(dtype, x, weight, bias)
    if isinstance(weight, QTensor):
        scheme = (weight.scale, weight.zero_point, weight.padding, weight.format, weight.block_shape)
        return linear(index, x, weight.data, bias, gates, order, inverse, offsets, *scheme)
    if isinstance(weight, Tensor) and weight.dtype != x.dtype and not (is_autocast and _follows_autocast(weight)):
        core_checks.tensor(op, "x", x)
        core_checks.tensor(op, "weight", weight)
        has_dtype_of_x("weight", weight, x)
    return linear(index, x, weight, bias, gates, order, inverse, offsets)


def _follows_autocast(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64


def _autocast(dtype: Any, x: Tensor, weight: Any, bias: Any) -> tuple[Tensor, Any, Any]:
    """The op rounds a weight as it reads it, which spares a few tokens the cast of all experts. It reads no float8."""
    casts = {"x": x}
    if isinstance(weight, Tensor) and weight.dtype not in FLOATS and _follows_autocast(weight):
        casts["weight"] = weight
    if bias is not None and _follows_autocast(bias):
        casts["bias"] = bias
    if not are_in_memory(casts.values()):
        for name, tensor in casts.items():
            core_checks.tensor("switch_linear", name, tensor)
    return x.to(dtype), weight.to(dtype) if "weight" in casts else weight, bias.to(dtype) if "bias" in casts else bias


# Derivatives

_operands_of = operator.attrgetter(
    *("index", "x", "weight", "bias", "gates", "order", "inverse", "offsets"),
    *("scale", "zero_point", "padding", "format", "block_shape"),
)


def _gradients(grad: Tensor, args: Arguments, needs: Arguments) -> dict[str, Tensor]:
    """That of a transposed weight is laid out like it, which spares autograd a slow copy."""
    needs_weight = needs.weight and args.scale is None
    mask = [needs.x, needs_weight, needs.bias, needs.gates, needs.scale, needs.zero_point]
    if not any(mask):
        return {}
    _, out_stride, in_stride = args.weight.stride()
    is_transposed = needs_weight and holds(out_stride == 1) and holds(in_stride != 1)
    grads = dict(zip(DIFFERENTIABLE, linear_backward(grad, *_operands_of(args), mask, is_transposed), strict=True))
    if is_transposed:
        grads["weight"] = grads["weight"].mT
    return grads


def _save(ctx: Any, args: Arguments, result: Tensor) -> None:
    ctx.producer = producer_of(args.x)
    save_arguments(ctx, args if ctx.producer is None else args._replace(x=None))


def _backward(ctx: Any, needs: Arguments, grad: Tensor) -> Gradients:
    args = saved_arguments(ctx)
    return _gradients(grad, args if ctx.producer is None else args._replace(x=recompute(ctx.producer)), needs)


def _save_for_double_backward(ctx: Any, args: Arguments, results: Any) -> None:
    save_arguments(ctx, args)
    ctx.set_materialize_grads(False)


def _derivative_along(args: Arguments, name: str, direction: Tensor) -> tuple[Arguments, tuple[str, ...]]:
    """The layer's derivative along one operand, as another layer; and the operands that this does not depend on."""
    if name == "gates":
        return args._replace(gates=direction), (name,)
    if name == "bias":
        layer = args._replace(weight=torch.zeros_like(args.weight), zero_point=None, bias=direction)
        return layer, ("weight", "bias", "scale", "zero_point")
    layer = args._replace(bias=None, **{name: direction.mT if name == "weight" and args.transposed else direction})
    if name == "zero_point":  # A value is `(code - zero_point) * scale`, and bits of 0 are the code 0 in every format.
        layer = layer._replace(weight=torch.zeros_like(args.weight))
    return layer, (name, "bias")


def _double_backward(ctx: Any, needs: Arguments, *directions: Tensor | None) -> Gradients:
    """The layer is affine in each operand.

    So the product of one's gradient with a tensor is `grad` times a layer that has the tensor in place of that
    operand, and that is differentiated like any other call.
    """
    args = saved_arguments(ctx)
    totals: dict[str, Tensor] = {}
    for name, direction in zip(DIFFERENTIABLE, directions, strict=True):
        if direction is None:
            continue
        layer, absent = _derivative_along(args, name, direction)
        terms = _gradients(args.grad, layer, needs._replace(**dict.fromkeys(absent, False)))
        if needs.grad:
            terms["grad"] = linear(*_operands_of(layer))
        for operand, term in terms.items():
            if term is not None:
                totals[operand] = totals[operand] + term if operand in totals else term
    return totals


linear = define(
    "switch_linear(Tensor index, Tensor x, Tensor weight, Tensor? bias, Tensor? gates, Tensor? order=None, "
    "Tensor? inverse=None, Tensor? offsets=None, Tensor? scale=None, Tensor? zero_point=None, SymInt padding=0, "
    "str? format=None, int[]? block_shape=None) -> Tensor",
    declare=declare,
    plan=plan_forward,
    save=_save,
    backward=_backward,
    sharding="LINEAR",
    labels=LABELS,
)
"""With a `scale`, `weight` holds codes. Otherwise it holds floats, which are rounded to the dtype of `x`."""

linear_backward = define(
    "switch_linear_backward.v3(Tensor grad, Tensor index, Tensor x, Tensor weight, Tensor? bias, Tensor? gates, "
    "Tensor? order, Tensor? inverse, Tensor? offsets, Tensor? scale, Tensor? zero_point, SymInt padding, str? format, "
    "int[]? block_shape, bool[] output_mask, bool transposed) "
    "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    declare=declare_backward,
    plan=plan_backward,
    save=_save_for_double_backward,
    backward=_double_backward,
    sharding="LINEAR_BACKWARD",
    labels=LABELS,
)
"""With `transposed`, the weight's gradient is `[experts, in, out]`."""
