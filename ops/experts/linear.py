"""The ops behind `switch_linear`: a forward and a backward for floats, for floats with a route, and for codes.

All take the index, and sort it unless they are given its route. A back end gets an `[N, k]` index, and `x` and `grad`
as contiguous matrices of `N` or `N * k` rows.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from autotune import size_bucket

from .._core.backends import backend
from .._core.define import Op, save_inputs
from .._core.plans import Plan, untracked
from .._torch_private.symbolic import holds
from ..routing import route
from . import checks, scales
from .backends.tuning import Layer
from .backends.weight import Weight
from .operands import DIFFERENTIABLE, TRANSPOSED, Operands
from .rows import contiguous

_ALIGNMENT = 16  # Bytes: the widest access of a GPU's thread.


def _allows_tf32(x: Tensor) -> bool:
    return x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _kind(index: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, gates: Tensor | None, *more: Any) -> Any:
    (rows, *features), choices, entries = x.shape, index.shape, index.numel()
    sizes = (size_bucket(rows), size_bucket(entries), *features, *weight.shape, choices[1:])
    fits = (choices[:1] == (rows,), bias is None or bias.shape, gates is None or gates.shape == choices)
    of_route = [part is None or part.shape == (entries,) for part in more[:2]]
    of_rest = [tuple(each) if type(each) is list else getattr(each, "shape", each) for each in more[2:]]
    return sizes, fits, weight.stride(), weight.data_ptr() % _ALIGNMENT, _allows_tf32(x), *of_route, *of_rest


def _layer(operands: Operands) -> Layer:
    (index, x, data), weight = operands[:3], Weight.of(operands.whole_weight)
    starts = (data.data_ptr(), *[stride * data.itemsize for stride in data.stride() if stride != 1])
    sizes = (x.shape[0], index.shape[1] if index.ndim == 2 else 1, *weight.shape)
    layout = (operands.format or data.dtype, weight.is_deep, not any(start % _ALIGNMENT for start in starts))
    return Layer(x.device, x.dtype, *sizes, *layout, _allows_tf32(x))


def _is_zero(layer: Layer) -> bool:
    return 0 in (layer.rows, layer.k, layer.branches, layer.out_features)


def _bind_operands(layer: Layer) -> Plan:
    """Gives the route and the operands as a back end takes them."""
    sort = route.bind(layer.device, layer.rows * layer.k, layer.branches)

    def prepared(operands: Operands) -> tuple[Any, ...]:
        index, x, _, bias, gates, order = operands[:6]
        choices = route.plain_index(index if index.ndim > 0 else index.expand(x.shape[0])).view(-1, layer.k)
        is_routed = order is not None and index.ndim > 0
        routing = tuple(map(contiguous, operands.route)) if is_routed else sort(choices, layer.branches)
        weight = Weight.of(operands.whole_weight)
        return routing, choices, x.contiguous().flatten(0, -2), weight, contiguous(bias), contiguous(gates)

    return prepared


def _line(operands: Operands, wanted: int = 0) -> dict[str, Any] | None:
    layer, (index, x, weight, bias, gates) = _layer(operands), operands[:5]
    fields = {"op": "switch_linear", "dtype": x.dtype, "rows": layer.rows, "branches": layer.branches, "k": layer.k}
    fields |= {"in_features": layer.in_features, "out_features": layer.out_features, "shared_x": x.ndim == 2}
    fields |= {"bias": bias is not None, "gates": gates is not None, "gates_dtype": getattr(gates, "dtype", None)}
    fields |= {"index_dtype": route.plain_index(index).dtype, "backward": wanted != 0}
    flags = {"transposed": not layer.is_deep, "misaligned": not layer.is_aligned, "tf32": layer.allows_tf32}
    fields |= {name: True for name, flag in flags.items() if flag}
    if operands.scale is not None:
        fields |= {"format": operands.format, "block_shape": operands.block_shape, "scale_dtype": operands.scale.dtype}
        fields["zero_point_dtype"] = getattr(operands.zero_point, "dtype", None)
    elif weight.dtype != x.dtype:
        fields["weight_dtype"] = weight.dtype
    return None if _is_zero(layer) else fields


# The forward


def _fake(*args: Any) -> Tensor:
    return args[1].new_empty(checks.linear(Operands(*args)))


def _plan(*args: Any) -> Plan:
    (_, *features), layer = checks.linear(Operands(*args)), _layer(Operands(*args))
    if _is_zero(layer):
        return lambda *args: _fake(*args).zero_()
    prepared, launch = _bind_operands(layer), backend(__package__, layer.device).bind_linear(layer)
    return untracked(lambda *args: launch(*prepared(Operands(*args))).view(-1, *features))


# The backward. Its arguments are `grad`, the operands and `wanted`.


def _names(args: Sequence[Any]) -> Sequence[str]:
    """The operands that an op with these arguments has gradients for."""
    return [name for name in DIFFERENTIABLE if name in Operands._fields[: len(args)]]


def _shape(name: str, operand: Tensor, wanted: int) -> torch.Size:
    return operand.mT.shape if name == "weight" and wanted & TRANSPOSED else operand.shape


def _fake_backward(grad: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """A gradient that is not wanted has shape [0]."""
    *args, bits = rest
    checks.linear_backward(grad, Operands(*args))
    wanted = Operands(*args).wanted(bits)
    return tuple(
        wanted[name].new_empty(_shape(name, wanted[name], bits)) if name in wanted else grad.new_empty(0)
        for name in _names(args)
    )


def _kind_backward(grad: Tensor, *args: Any) -> Any:
    return grad.shape[1:], grad.shape[0] == args[1].shape[0], args[-1], _kind(*args[:-1])


def _plan_backward(grad: Tensor, *rest: Any) -> Plan:
    *args, bits = rest
    checks.linear_backward(grad, Operands(*args))
    layer, names, wanted = _layer(Operands(*args)), _names(args), set(Operands(*args).wanted(bits))
    if _is_zero(layer):
        return lambda *args: tuple(result.zero_() for result in _fake_backward(*args))
    prepared, launch = _bind_operands(layer), backend(__package__, layer.device).bind_linear_backward(layer)
    flags = [name in wanted for name in DIFFERENTIABLE]

    def run(grad: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        operands, grad = Operands(*rest[:-1]), grad.contiguous().flatten(0, -2)
        (order, inverse, offsets), *others = prepared(operands)

        def of_values(branch: int) -> Tensor:
            alone = (order, inverse, offsets[branch : branch + 2])
            (lines,) = launch(grad, (False, True, False, False), alone, *others)[1]
            return lines if layer.is_deep else lines.T

        results = [*launch(grad, flags[:4], (order, inverse, offsets), *others)]
        if flags[1] and layer.is_deep == bool(bits & TRANSPOSED):
            results[1] = results[1].mT.contiguous()
        if any(flags[4:]):
            results += scales.gradients(operands.whole_weight, of_values, *flags[4:])  # type: ignore[arg-type]
        finished = [grad.new_empty(0) for _ in names]
        for place, name in enumerate(names):
            if flags[place]:
                operand = getattr(operands, name)
                finished[place] = results[place].to(operand.dtype).view(_shape(name, operand, bits))
        return tuple(finished)

    return untracked(run)


# Derivatives


def _gradients(grad: Tensor, args: Sequence[Any], needed: Collection[str]) -> dict[str, Tensor]:
    """That of a transposed weight is laid out like it, which spares autograd a slow copy."""
    operands = Operands(*args)
    bits = sum(1 << bit for bit, name in enumerate(DIFFERENTIABLE) if name in needed)
    if not (wanted := operands.wanted(bits)):
        return {}
    _, down, across = operands.weight.stride()
    is_turned = "weight" in wanted and holds(down == 1) and holds(across != 1)
    results = _OPS[len(args)][1](grad, *args, bits | TRANSPOSED * is_turned)
    found = {name: result for name, result in zip(DIFFERENTIABLE, results, strict=False) if name in wanted}
    return found | {"weight": found["weight"].mT} if is_turned else found


def _needed(flags: Sequence[bool], args: Sequence[Any]) -> set[str]:
    return {name for name, flag, _ in zip(Operands._fields, flags, args, strict=False) if flag}


def _linear_gradients(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    args = (*ctx.saved_tensors, *ctx.options)
    found = _gradients(grad, args, _needed(ctx.needs_input_grad, args))
    return [found.get(name) for name in Operands._fields[: len(args)]]


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    save_inputs(ctx, inputs, output)
    ctx.set_materialize_grads(False)


def _replacements(operands: Operands, given: dict[str, Tensor]) -> list[tuple[Operands, tuple[str, ...]]]:
    """The layer's derivative along each of the `given` tensors, as a layer, and the operands that it has lost."""
    calls: list[tuple[Operands, tuple[str, ...]]] = []
    unbiased = operands._replace(bias=None)
    zeros = torch.zeros_like(operands.weight) if {"bias", "zero_point"} & set(given) else operands.weight
    for name, tensor in given.items():
        if name == "gates":
            calls.append((operands._replace(gates=tensor), (name,)))
        elif name == "bias":
            calls.append((operands._replace(weight=zeros, zero_point=None, bias=tensor), ("weight", name, "scale")))
        else:  # A value is `(code - zero_point) * scale`, and bits of 0 are the code 0 in every format.
            changes: dict[str, Any] = {name: tensor, **({"weight": zeros} if name == "zero_point" else {})}
            calls.append((unbiased._replace(**changes), (name,)))
    return calls


def _backward_gradients(ctx: Any, *incoming: Tensor | None) -> list[Tensor | None]:
    """The layer is affine in each operand.

    So the product of one's gradient with a tensor is `grad` times a layer that has the tensor in that operand's place,
    and that is differentiated like any other call.
    """
    grad, *args, bits = ctx.saved_tensors + tuple(ctx.options)
    operands, needed = Operands(*args), _needed(ctx.needs_input_grad[1:], args)
    wanted = operands.wanted(bits)
    pairs = zip(DIFFERENTIABLE, incoming, strict=False)
    given = {name: tensor for name, tensor in pairs if tensor is not None and name in wanted}
    if "weight" in given and bits & TRANSPOSED:
        given["weight"] = given["weight"].mT
    totals: dict[str, Tensor] = {}
    for replaced, lost in _replacements(operands, given):
        terms = _gradients(grad, replaced[: len(args)], needed.difference(lost))
        if ctx.needs_input_grad[0]:
            terms["grad"] = _OPS[len(args)][0](*replaced[: len(args)])
        totals |= {name: totals[name] + term if name in totals else term for name, term in terms.items()}
    return [totals.get(name) for name in ("grad", *Operands._fields[: len(args)])]


def _define(name: str, arguments: str, results: int) -> tuple[Op, Op]:
    forward = Op(
        f"{name}({arguments}) -> Tensor",
        kind=_kind,
        plan=_plan,
        fake=_fake,
        save=save_inputs,
        backward=_linear_gradients,
        sharding="LINEAR",
        line=lambda *args: _line(Operands(*args)),
    )
    backward = Op(
        f"{name}_backward(Tensor grad, {arguments}, int wanted) -> ({', '.join(['Tensor'] * results)})",
        kind=_kind_backward,
        plan=_plan_backward,
        fake=_fake_backward,
        save=_save_backward,
        backward=_backward_gradients,
        sharding="LINEAR_BACKWARD",
        line=lambda grad, *args: _line(Operands(*args[:-1]), args[-1]),
    )
    return forward, backward


_PLAIN = "Tensor index, Tensor x, Tensor weight, Tensor? bias, Tensor? gates"
_ROUTED = f"{_PLAIN}, Tensor? order, Tensor? inverse, Tensor? offsets"
_QUANTIZED = f"{_ROUTED}, Tensor scale, Tensor? zero_point, SymInt padding, str format, int[] block_shape"
_OPS = {  # By the number of their operands.
    5: _define("switch_linear", _PLAIN, 4),
    8: _define("routed_switch_linear", _ROUTED, 4),
    13: _define("quantized_switch_linear", _QUANTIZED, 6),
}
plain, routed, quantized = (forward for forward, _ in _OPS.values())
