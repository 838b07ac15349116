"""The reductions and their adjoints. The derivatives are written with these ops, and so have derivatives too."""

import functools
from typing import Any

import torch
from torch import Tensor

from autotune import size_bucket

from .._core import checks
from .._core.dtypes import FLOATS, INEXACT, INTEGERS, wide
from .._core.plans import Plan
from .._core.sharding import is_sharded
from . import definition, layout, passes
from .definition import SegmentOp, Work, define, keep, keep_inputs, kept
from .layout import Layout, Routed, along_axis, companion

Gradients = tuple[Tensor | None, ...]

NUMBERS, ORDERED = (*INEXACT, *INTEGERS), (*FLOATS, *INTEGERS)
_DTYPES = {"sum": NUMBERS, "mean": INEXACT, "prod": NUMBERS, "max": ORDERED, "min": ORDERED}
_REDUCTIONS = {"sum": passes.SUM, "mean": passes.MEAN, "prod": passes.PROD, "max": passes.MAX, "min": passes.MIN}
WITH_TIES = {"max": passes.MAX_AND_TIES, "min": passes.MIN_AND_TIES}
_WITH_ROW = {"max": passes.MAX_AND_ROW, "min": passes.MIN_AND_ROW}

# segment_reduce, and for autograd's sake the same with the number of ties of a maximum or minimum


def check(data: Tensor, offsets: Tensor, axis: int, reduce: str, initial: Any, op: str = "segment_reduce") -> Layout:
    checks.one_of(op, "reduce", reduce, _DTYPES)
    checks.dtype(op, "data", data, _DTYPES[reduce], reduce)
    if initial is not None:
        definition.check_initial(op, initial, data.dtype)
    return layout.check(op, "data", data, offsets, axis)


def _check_ties(data: Tensor, offsets: Tensor, axis: int, reduce: str, initial: Any) -> Layout:
    checks.one_of("segment_reduce", "reduce", reduce, WITH_TIES)
    checks.dtype("segment_reduce", "data", data, FLOATS, reduce)
    return check(data, offsets, axis, reduce, initial)


def _work(data: Tensor, offsets: Tensor, axis: int, reduce: str, initial: Any, reductions: Any = _REDUCTIONS) -> Work:
    return Work(passes.MEAN_FROM_INITIAL if reduce == "mean" and initial is not None else reductions[reduce], None)


def _kind(data: Tensor, offsets: Tensor, axis: int, reduce: str, initial: Any) -> Any:
    return reduce, layout.kind(data, offsets, axis)


def _plan(*args: Any, ties: bool = False) -> Plan:
    sizes = (_check_ties if ties else check)(*args)
    reduction: Any = WITH_TIES[args[3]] if ties else _work(*args).reduction
    launch, neutral = (
        definition.bind(sizes, reduction, None, args[4] is not None),
        definition.start(reduction, None, sizes.dtype),
    )

    def run(data: Tensor, offsets: Tensor, axis: int, reduce: str, initial: Any) -> Any:
        start = neutral if initial is None else definition.start(reduction, initial, sizes.dtype)
        results = launch(offsets.contiguous(), data.shape[axis], (data.contiguous(),), (), start)
        return results if ties else results[0]

    return run


def _save(ctx: Any, inputs: tuple[Any, ...], result: Any) -> None:
    data, offsets, axis, reduce, initial = inputs
    output, ties = result if type(result) is tuple else (result, None)
    if ties is not None:
        ctx.mark_non_differentiable(ties)
    ctx.set_materialize_grads(False)
    ctx.options = (axis, reduce, initial, data.shape[axis])
    if reduce not in ("sum", "mean"):
        keep(ctx, None if reduce == "prod" else output, data, ties, offsets)
    elif type(data) is not Tensor and is_sharded(data) and not isinstance(offsets, Routed):
        # Its placements tell the backward which rows a rank needs.
        from .._torch_private.dtensor import hollow

        keep(ctx, None, hollow(data), None, offsets)  # type: ignore[arg-type]
    else:
        keep(ctx, offsets)


def _derivative(ctx: Any, grad: Tensor | None, *_: Any) -> Gradients:
    if grad is None:
        return ()
    (*saved, offsets), (axis, reduce, initial, rows) = kept(ctx), ctx.options
    if not saved:
        return (segment_expand(grad, offsets, axis, rows, reduce == "mean"),)
    return (segment_reduce_backward(grad, *saved, offsets, axis, reduce, initial),)


_define = functools.partial(define, kind=_kind, save=_save, backward=_derivative, sharding="REDUCE")
segment_reduce = _define(
    "segment_reduce(Tensor data, Tensor offsets, int axis, str reduce, Scalar? initial) -> Tensor",
    check,
    _work,
    lambda *args: {"reduce": args[3], "initial": args[4] is not None},
    plan=_plan,
)
segment_reduce_and_ties = _define(
    "segment_reduce_and_ties(Tensor data, Tensor offsets, int axis, str reduce, Scalar? initial) -> (Tensor, Tensor)",
    _check_ties,
    functools.partial(_work, reductions=WITH_TIES),
    lambda *args: {"op": "segment_reduce", "reduce": args[3], "ties": True},
    plan=functools.partial(_plan, ties=True),
)

# segment_reduce_backward


def _check_backward(
    grad: Tensor, output: Any, data: Tensor, ties: Any, offsets: Tensor, axis: int, reduce: str, initial: Any
) -> Layout:
    op = "segment_reduce_backward"
    checks.dtype(op, "data", data, INEXACT)
    sizes = check(data, offsets, axis, reduce, initial, op)
    companion(op, "grad", grad, sizes.segment_shape, data.dtype, data)
    if output is not None:
        companion(op, "output", output, sizes.segment_shape, data.dtype, data)
    elif reduce in WITH_TIES:
        raise RuntimeError(f"{op}: {reduce} needs output, got None")
    if ties is not None:
        companion(op, "ties", ties, sizes.segment_shape, wide(data.dtype), data)
    return sizes


def _work_backward(grad: Tensor, output: Any, data: Tensor, ties: Any, *args: Any) -> Work:
    if args[2] in WITH_TIES:
        return Work(passes.TIES if ties is None else None, passes.EXTREMUM_GRAD)
    return Work(passes.FACTORS, passes.PROD_GRAD) if args[2] == "prod" else _work_expand(grad, args[2] == "mean")


def _plan_backward(*args: Any) -> Plan:
    sizes, reduce = _check_backward(*args), args[6]
    launch, leading, trailing = definition.bind(sizes, *_work_backward(*args)[:2]), sizes.leading, sizes.trailing
    is_linear, is_complex_prod = reduce in ("sum", "mean"), reduce == "prod" and sizes.dtype.is_complex

    def run(
        grad: Tensor, output: Any, data: Tensor, ties: Any, offsets: Tensor, axis: int, _: str, initial: Any
    ) -> Tensor:
        shape, rows = (*leading, offsets.shape[-1] - 1, *trailing), data.shape[axis]
        fits = (output is None or output.shape == shape) and (ties is None or ties.shape == shape)
        if initial is not None or grad.shape != shape or not fits:
            _check_backward(grad, output, data, ties, offsets, axis, reduce, initial)
        if is_linear:
            return launch(offsets.contiguous(), rows, (), (grad.contiguous(),), 0.0)[0]
        if is_complex_prod:
            others = _product_of_others(data, torch.zeros_like(data), offsets, axis, initial)[0]
            return (segment_expand(grad, offsets, axis, rows, False) * others.conj()).contiguous()
        given = (grad,) if reduce == "prod" else (output, grad) if ties is None else (output, grad, ties)
        start = 0.0 if reduce != "prod" else 1.0 if initial is None else float(initial)
        return launch(offsets.contiguous(), rows, (data.contiguous(),), tuple(map(Tensor.contiguous, given)), start)[0]

    return run


def _save_backward(ctx: Any, inputs: tuple[Any, ...], result: Tensor) -> None:
    *tensors, axis, reduce, initial = inputs
    keep(ctx, *(tensors[-1:] if reduce in ("sum", "mean") else tensors))
    ctx.options = (axis, reduce, initial)


def _second_derivative(ctx: Any, outer: Tensor) -> Gradients:
    (*saved, offsets), (axis, reduce, initial) = kept(ctx), ctx.options
    if not saved:
        return (summed(outer, offsets, axis, reduce == "mean"),)
    grad, output, data, ties = saved
    if reduce != "prod":
        shares = segment_reduce_backward(torch.ones_like(grad), output, data, ties, offsets, axis, reduce, None)
        return (summed(torch.where(shares == 0, 0, outer * shares.detach()), offsets, axis),)
    others, slope = _product_of_others(data, outer, offsets, axis, initial)
    of_data = slope.conj() * segment_expand(grad, offsets, axis, data.size(axis), False)
    return summed(outer * others, offsets, axis), None, of_data


def _product_of_others(data: Tensor, direction: Tensor, offsets: Any, axis: int, initial: Any) -> tuple[Tensor, Tensor]:
    """For each row the product of its segment's other rows, and that product's derivative along `direction`.

    It multiplies the rows before by those after, in doubling steps. Nothing is divided, so zeros are no special case.
    """
    if isinstance(offsets, Routed):
        order = offsets.order.clamp(0, data.size(axis) - 1)
        data, direction, inverse = data.index_select(axis, order), direction.index_select(axis, order), order.argsort()
        others, slope = _product_of_others(data, direction, offsets.offsets, axis, initial)
        return others.index_select(axis, inverse), slope.index_select(axis, inverse)
    rows, dtype = data.size(axis), data.dtype
    numbers = torch.arange(1, offsets.size(-1), device=data.device).expand(*data.shape[:axis], -1)
    segment = along_axis(segment_expand(numbers, offsets, axis, rows, False), data, axis)  # 0 for a row in none.
    place = along_axis(torch.arange(rows, device=data.device), data, axis)

    def neighbour(pair: tuple[Tensor, Tensor], shift: int) -> tuple[Tensor, Tensor]:
        same = (segment.roll(shift, axis) == segment) & (place >= shift) & (place < rows + shift) & (segment > 0)
        return torch.where(same, pair[0].roll(shift, axis), 1), torch.where(same, pair[1].roll(shift, axis), 0)

    def multiply(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return a[0] * b[0], a[0] * b[1] + a[1] * b[0]

    before, after = (neighbour((data.to(wide(dtype)), direction.to(wide(dtype))), shift) for shift in (1, -1))
    distance = 1
    while distance < rows:
        before, after = multiply(before, neighbour(before, distance)), multiply(after, neighbour(after, -distance))
        distance *= 2
    others, slope = (
        torch.where(segment > 0, part if initial is None else part * initial, 0) for part in multiply(before, after)
    )
    return others.to(dtype), slope.to(dtype)


segment_reduce_backward: SegmentOp = define(
    "segment_reduce_backward(Tensor grad, Tensor? output, Tensor data, Tensor? ties, Tensor offsets, int axis, "
    "str reduce, Scalar? initial) -> Tensor",
    _check_backward,
    _work_backward,
    lambda *args: {"reduce": args[6], "ties": args[3] is not None},
    kind=lambda grad, output, data, _, offsets, axis, reduce, initial: (reduce, layout.kind(data, offsets, axis)),
    plan=_plan_backward,
    save=_save_backward,
    backward=_second_derivative,
    sharding="BACKWARD",
)

# segment_expand, the adjoint of the sum or, with `mean`, of the mean


def _check_expand(values: Tensor, offsets: Tensor, axis: int, size: Any, mean: bool) -> Layout:
    checks.dtype("segment_expand", "values", values, INEXACT if mean else (*NUMBERS, torch.bool))
    return layout.check("segment_expand", "values", values, offsets, axis, size)


def _work_expand(values: Tensor, *args: Any) -> Work:
    return Work(None, passes.MEAN_GRAD if args[-1] else passes.COPY, (), (values,))


def _plan_expand(values: Tensor, offsets: Tensor, axis: int, size: int | None, mean: bool) -> Plan:
    if size is None:
        return _expand_to_last_end
    launch = definition.bind(_check_expand(values, offsets, axis, size, mean), *_work_expand(values, mean)[:2])
    return lambda values, offsets, _, size, mean: launch(offsets.contiguous(), size, (), (values.contiguous(),), 0.0)[0]


def _expand_to_last_end(values: Tensor, offsets: Tensor, axis: int, size: None, mean: bool) -> Tensor:
    return segment_expand(values, offsets, axis, max(int(offsets[..., -1].max()), 0) if offsets.numel() else 0, mean)


def _kind_expand(values: Tensor, offsets: Tensor, axis: int, size: int | None, mean: bool) -> Any:
    return mean, size and size_bucket(size), values.shape[axis] - offsets.shape[-1], layout.kind(values, offsets, axis)


def _fake_expand(values: Tensor, offsets: Tensor, axis: int, size: int | None, mean: bool) -> Tensor:
    rows = layout.size_from_values("segment_expand", "size", values) if size is None else size
    return values.new_empty(_check_expand(values, offsets, axis, rows, mean).row_shape)


def summed(data: Tensor, offsets: Tensor | Routed, axis: int, mean: bool = False) -> Tensor:
    """The adjoint of `segment_expand`. The initial 0 gives an empty segment the gradient 0, and not NaN."""
    return segment_reduce(data, offsets, axis, *(("mean", 0) if mean else ("sum", None)))


segment_expand: SegmentOp = define(
    "segment_expand(Tensor values, Tensor offsets, int axis, SymInt? size, bool mean) -> Tensor",
    lambda values, offsets, axis, size, mean: _check_expand(values, offsets, axis, size or 0, mean),
    _work_expand,
    lambda *args: {"op": "segment_reduce_backward", "reduce": "mean"} if args[4] else {},
    kind=_kind_expand,
    plan=_plan_expand,
    fake=_fake_expand,
    save=lambda ctx, inputs, output: keep_inputs(ctx, (inputs[1], inputs[2], inputs[4]), output),
    backward=lambda ctx, grad: (summed(grad, *kept(ctx), *ctx.options),),
    sharding="EXPAND",
)

# segment_extremum, a maximum or minimum with its row as torch_scatter has them, and its adjoint segment_place


def _check_extremum(data: Tensor, offsets: Tensor, axis: int, reduce: str) -> Layout:
    checks.one_of("segment_extremum", "reduce", reduce, _WITH_ROW)
    return check(data, offsets, axis, reduce, None, "segment_extremum")


def _save_extremum(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    data, offsets, axis, _ = inputs
    ctx.set_materialize_grads(False)
    keep_inputs(ctx, (output[1], offsets, axis, data.size(axis)), output)


segment_extremum = define(
    "segment_extremum(Tensor data, Tensor offsets, int axis, str reduce) -> (Tensor, Tensor)",
    _check_extremum,
    lambda data, offsets, axis, reduce: Work(_WITH_ROW[reduce], None, (data,)),
    lambda *args: {"reduce": args[3]},
    save=_save_extremum,
    backward=lambda ctx, grad, _: () if grad is None else (segment_place(grad, *kept(ctx), *ctx.options),),
    sharding="INDEPENDENT",
)


def _check_place(values: Tensor, chosen: Tensor, offsets: Tensor, axis: int, size: int) -> Layout:
    checks.dtype("segment_place", "values", values, FLOATS)
    sizes = layout.check("segment_place", "values", values, offsets, axis, size)
    companion("segment_place", "chosen", chosen, sizes.segment_shape, torch.int64, values)
    return sizes


def _place_derivative(ctx: Any, grad: Tensor) -> Gradients:
    padding = (0, 0) * (grad.ndim - ctx.options[0] - 1) + (0, 1)  # An empty segment chooses the row past the last.
    return (torch.nn.functional.pad(grad, padding).gather(*ctx.options, *ctx.saved_tensors),)


segment_place: SegmentOp = define(
    "segment_place(Tensor values, Tensor chosen, Tensor offsets, int axis, SymInt size) -> Tensor",
    _check_place,
    lambda values, chosen, *_: Work(None, passes.TO_ROW, (), (values, chosen)),
    lambda *args: {"op": "segment_extremum", "reduce": "max", "backward": True},
    save=lambda ctx, inputs, output: keep_inputs(ctx, (inputs[1], inputs[3]), output),
    backward=_place_derivative,
    sharding="INDEPENDENT",
)
