"""The plans of `switch_linear` and of its backward, which sort the index unless they are given its route."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.backends import backend_for
from .._core.dtypes import wide
from .._core.op import Arguments, Result
from .._core.steps import step
from ..quantized.dequantize import dequantize_op
from ..quantized.formats import WHOLE
from ..quantized.gradients import block_sum
from ..routing.route import plan_index, plan_sort
from .backends import LinearBackward, Needs, RouteParts, backend
from .backends.problems import Layer
from .backends.weight import Weight, WeightTensors
from .layer import DIFFERENTIABLE, Call

_FLOATS_PER_PASS = 1 << 21  # Of a quantized weight's gradient, which is made only for that of its scales.

_step: Any = step  # For torch's overloaded functions, whose arguments mypy cannot check through `step`.


class _Operands(NamedTuple):
    """Steps for a launcher's arguments, in the order of `LinearBackward`."""

    choices: Tensor
    x: Tensor
    weight: WeightTensors
    bias: Tensor | None
    gates: Tensor | None
    route: RouteParts


# Complex numbers. Real and imaginary parts stand side by side, and a weight is the matrix [[re, -im], [im, re]].


def _side_by_side(tensor: Tensor) -> Tensor:
    return _step(torch.cat, [_step(torch.real, tensor), _step(torch.imag, tensor)], -1)


def _block_matrix(weight: Tensor) -> Tensor:
    real = _step(torch.real, weight)
    imag = _step(torch.imag, weight)
    halves = [_step(torch.cat, [real, _step(torch.neg, imag)], 2), _step(torch.cat, [imag, real], 2)]
    return _step(Tensor.contiguous, _step(torch.cat, halves, 1))


def _as_complex(side_by_side: Tensor) -> Tensor:
    halves = _step(torch.tensor_split, side_by_side, 2, -1)
    return _step(torch.complex, halves[0], halves[1])


def _block_matrix_gradient(grad: Tensor) -> Tensor:
    """Each of the two parts of the weight stands in two of the four blocks."""
    halves = _step(torch.tensor_split, grad, 2, 1)
    top = _step(torch.tensor_split, halves[0], 2, 2)
    bottom = _step(torch.tensor_split, halves[1], 2, 2)
    return _step(torch.complex, _step(torch.add, top[0], bottom[1]), _step(torch.sub, bottom[0], top[1]))


def _part(function: Any, gates: Tensor) -> Tensor:
    """The launchers take real gates. They are linear in them, so complex gates are two launches."""
    return _step(Tensor.contiguous, _step(function, gates))


# The operands


def _real_rows(rows: Tensor, call: Call) -> Tensor:
    return _step(Tensor.contiguous, _side_by_side(rows)) if call.is_complex else rows.contiguous()


def _matrix(rows: Tensor, ndim: int) -> Tensor:
    return rows if ndim == 2 else _step(Tensor.flatten, rows, 0, 1)


def _weight_tensors(args: Arguments, call: Call, weight: Weight) -> WeightTensors:
    if call.is_complex:
        return WeightTensors(_block_matrix(args.weight))
    data = args.weight if args.weight.dtype == weight.dtype else _step(Tensor.view, args.weight, weight.dtype)
    parts = [part for part in (data, args.scale, args.zero_point) if part is not None]
    if not weight.k_major:
        parts = [_step(Tensor.transpose, part, 1, 2) for part in parts]
    if args.zero_point is not None and args.zero_point.stride() != args.scale.stride():
        parts[1:] = [_step(Tensor.contiguous, part) for part in parts[1:]]
    return WeightTensors(*parts)


def _operands(args: Arguments, call: Call) -> tuple[Layer, _Operands]:
    device = args.x.device
    weight = call.stored_weight()
    experts = weight.shape[0]
    top_k = int(call.k)
    entries = call.rows * top_k
    is_route_given = args.order is not None and args.index.ndim > 0
    layer = Layer(
        device,
        call.dtype,
        entries,
        experts,
        weight,
        x_top_k=top_k if call.shared_x else 1,
        out_top_k=top_k if call.gates else 1,
        has_gates=call.gates,
        is_route_given=is_route_given,
        allows_tf32=backend_for(device) == "triton" and call.tf32,
    )
    choices = plan_index(args.index)
    if args.index.ndim == 0:
        choices = _step(Tensor.repeat, choices, call.rows)
    if is_route_given:
        route = (args.order.contiguous(), args.inverse.contiguous(), args.offsets.contiguous())
    else:
        route = plan_sort(device, choices, entries, experts)
    x = _real_rows(args.x, call)
    bias = _real_rows(args.bias, call) if call.bias else None
    gates = None
    if call.gates:
        gates = _part(torch.real, args.gates) if args.gates.is_complex() else args.gates.contiguous()
    return layer, _Operands(choices, x, _weight_tensors(args, call, weight), bias, gates, route)


def _zeros(like: Tensor, result: Result) -> Tensor:
    return _step(Tensor.new_zeros, like, tuple(result.shape), dtype=result.dtype)


def _reshaped(fresh: Tensor, result: Result) -> Tensor:
    """In place, as autograd would forbid users to edit a view."""
    return _step(Tensor.resize_, fresh, *result.shape)


def plan_forward(args: Arguments, call: Call) -> Tensor:
    if call.is_empty:
        return _zeros(args.x, call.result)
    layer, (_, x, weight, bias, gates, route) = _operands(args, call)
    launch = backend(layer.device).bind_linear(layer)
    result = step(launch, x, weight, bias, gates, route)
    if call.is_complex:
        result = _as_complex(result)
    if call.gates and args.gates.is_complex():
        imaginary = _as_complex(step(launch, x, weight, bias, _part(torch.imag, args.gates), route))
        result = _step(torch.add, result, _step(torch.mul, imaginary, 1j))
    return result if len(call.result.shape) == 2 else _reshaped(result, call.result)


# The backward


def _experts_per_pass(weight: Weight) -> int:
    """As many as fit the budget, but at least one. All passes take the same number."""
    experts, lines, length = weight.shape
    most = min(max(_FLOATS_PER_PASS // max(lines * length, 1), 1), experts)
    return next(count for count in range(most, 0, -1) if experts % count == 0)


def _scale_gradients(
    args: Arguments, k_major: bool, count: int, launch: LinearBackward, grad: Tensor, operands: _Operands
) -> list[Tensor]:
    """Those of the scales and zero points, from the gradient of the values of `count` experts at a time."""
    needs_scale, needs_zero_point = args.output_mask[4:]
    dtype = wide(args.scale.dtype)
    experts = args.weight.shape[0]
    expert_block = experts if args.block_shape[0] == WHOLE else args.block_shape[0]
    block_shape = (1, *args.block_shape[1:])
    order, inverse, offsets = operands.route
    of_scale = args.scale.new_zeros(args.scale.shape, dtype=dtype)
    of_zero_point = torch.zeros_like(of_scale)
    ones = of_scale.new_ones(count, *args.scale.shape[1:])
    blocks = torch.arange(experts, device=ones.device) // expert_block
    for first in range(0, experts, count):
        end = first + count
        lines: Any = launch(grad, *operands[:5], (order, inverse, offsets[first : end + 1]))[1]
        of_values = (lines if k_major else lines.mT).to(dtype)
        terms = [of_values] if needs_zero_point else []
        if needs_scale:
            zero_point = None if args.zero_point is None else args.zero_point.index_select(0, blocks[first:end])
            scheme = (ones, zero_point, args.padding, args.format, block_shape)
            terms.append(dequantize_op(args.weight[first:end], *scheme, dtype).mul_(of_values))
        sums = block_sum(torch.stack(terms) if len(terms) > 1 else terms[0][None], (1, *block_shape))
        for expert in range(first, end):  # In a fixed order, where experts share scales.
            block = expert // expert_block
            if needs_scale:
                of_scale[block] += sums[-1, expert - first]
            if needs_zero_point:
                of_zero_point[block] -= sums[0, expert - first] * args.scale[block].to(dtype)
    return [of_scale, of_zero_point]


def _complex_gradients(args: Arguments, launch: LinearBackward, grad: Tensor, operands: _Operands, call: Call) -> Any:
    real: Any = step(launch, grad, *operands)
    x, weight, bias, gates = (real[position] for position in range(4))
    if call.gates and args.gates.is_complex():
        rotated = _matrix(_real_rows(_step(torch.mul, args.grad, -1j), call), args.grad.ndim)
        imaginary: Any = step(launch, rotated, *operands._replace(gates=_part(torch.imag, args.gates)))
        x, weight, bias = (_step(torch.add, real[position], imaginary[position]) for position in range(3))
        gates = _step(torch.complex, gates, imaginary[3])
    return [_as_complex(x), _block_matrix_gradient(weight), _as_complex(bias), gates]


def plan_backward(args: Arguments, call: Call) -> tuple[Tensor | None, ...]:
    results = [call.gradient(name) for name in DIFFERENTIABLE]
    if call.is_empty:
        return tuple(None if result is None else _zeros(args.x, result) for result in results)
    layer, operands = _operands(args, call)
    needs = [result is not None for result in results]
    bind = backend(layer.device).bind_linear_backward
    launch = bind(layer, Needs(*needs[:4]))
    grad = _matrix(_real_rows(args.grad, call), args.grad.ndim)
    operands = operands._replace(x=_matrix(operands.x, args.x.ndim))
    if call.is_complex:
        grads = _complex_gradients(args, launch, grad, operands, call)
    else:
        launched = step(launch, grad, *operands)
        grads = [launched[position] for position in range(4)]
    if layer.weight.k_major == args.transposed:
        grads[1] = _step(Tensor.contiguous, _step(Tensor.transpose, grads[1], 1, 2))
    if any(needs[4:]):
        count = _experts_per_pass(layer.weight)
        of_values = bind(layer._replace(experts=count), Needs(weight=True))
        of_scales = step(_scale_gradients, args, layer.weight.k_major, count, of_values, grad, operands)
        grads += [of_scales[0], of_scales[1]]

    def finished(position: int, name: str) -> Tensor | None:
        result = results[position]
        if result is None:
            return None
        gradient = grads[position]
        if name in ("gates", "scale", "zero_point") or result.dtype != args.x.dtype:
            gradient = _step(Tensor.to, gradient, result.dtype)
        return _reshaped(gradient, result) if name == "gates" or (name == "x" and not call.shared_x) else gradient

    return tuple(finished(position, name) for position, name in enumerate(DIFFERENTIABLE))
