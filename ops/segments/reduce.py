"""The reductions and their adjoints. The derivatives are written with these ops, and so have derivatives too."""

import functools
from typing import Any

import torch
from torch import Tensor

from autotune import size_bucket

from .._core import checks
from .._core.define import Op
from .._core.dtypes import FLOATS, INEXACT, INTEGERS, wide
from .._core.plans import Plan
from .._core.sharding import is_sharded
from . import dispatch, layout, passes
from .layout import Layout, along_axis, companion, vmap_rule

Gradients = tuple[Tensor | None, ...]

NUMBERS, ORDERED = (*INEXACT, *INTEGERS), (*FLOATS, *INTEGERS)
_DTYPES = {"sum": NUMBERS, "mean": INEXACT, "prod": NUMBERS, "max": ORDERED, "min": ORDERED}
_FOLDS = {"sum": passes.SUM, "mean": passes.MEAN, "prod": passes.PROD, "max": passes.MAX, "min": passes.MIN}
_WITH_TIES = {"max": passes.MAX_AND_TIES, "min": passes.MIN_AND_TIES}

# segment_reduce, and for autograd's sake the same with the number of ties of a maximum or minimum


def check(data: Tensor, offsets: Tensor, axis: int, reduce: str, initial: Any, op: str = "segment_reduce") -> Layout:
    checks.one_of(op, "reduce", reduce, _DTYPES)
    checks.dtype(op, "data", data, _DTYPES[reduce], reduce)
    if initial is not None:
        dispatch.check_initial(op, initial, data.dtype)
    return layout.check(op, "data", data, offsets, axis)


def _check_ties(data: Tensor, offsets: Tensor, axis: int, reduce: str, initial: Any) -> Layout:
    checks.one_of("segment_reduce", "reduce", reduce, _WITH_TIES)
    checks.dtype("segment_reduce", "data", data, FLOATS, reduce)
    return check(data, offsets, axis, reduce, initial)


def kind(data: Tensor, offsets: Tensor, axis: int, option: Any = None, *_: Any) -> Any:
    return option, *layout.kind(data, offsets, axis)


def _plan(data: Tensor, offsets: Tensor, axis: int, reduce: str, initial: Any, ties: bool = False) -> Plan:
    sizes, dtype = (_check_ties if ties else check)(data, offsets, axis, reduce, initial), data.dtype
    fold = (_WITH_TIES if ties else _FOLDS)[reduce]
    fold = passes.MEAN_FROM_INITIAL if fold is passes.MEAN and initial is not None else fold
    launch, neutral = dispatch.bind(sizes, fold, None, initial is not None), dispatch.start("", fold, None, dtype)

    def run(data: Tensor, offsets: Tensor, axis: int, reduce: str, initial: Any) -> Any:
        start = neutral if initial is None else dispatch.start("segment_reduce", fold, initial, dtype)
        results = launch(offsets.contiguous(), data.shape[axis], (data.contiguous(),), (), start)
        return results if ties else results[0]

    return run


def _fake_ties(data: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    shape = _check_ties(data, *args).segment_shape
    return data.new_empty(shape), data.new_empty(shape, dtype=wide(data.dtype))


def _save(ctx: Any, inputs: tuple[Any, ...], result: Any) -> None:
    data, offsets, axis, reduce, initial = inputs
    output, ties = result if type(result) is tuple else (result, None)
    if ties is not None:
        ctx.mark_non_differentiable(ties)
    ctx.set_materialize_grads(False)
    ctx.options = (axis, reduce, initial, data.shape[axis])
    if reduce not in ("sum", "mean"):
        ctx.save_for_backward(offsets, None if reduce == "prod" else output, data, ties)
    elif type(data) is not Tensor and is_sharded(data):  # Its placements tell the backward which rows a rank needs.
        from .._torch_private.dtensor import hollow

        ctx.save_for_backward(offsets, None, hollow(data), None)  # type: ignore[arg-type]
    else:
        ctx.save_for_backward(offsets)


def _derivative(ctx: Any, grad: Tensor | None, *_: Any) -> Gradients:
    if grad is None:
        return ()
    (offsets, *saved), (axis, reduce, initial, rows) = ctx.saved_tensors, ctx.options
    if not saved:
        return (segment_expand(grad, offsets, axis, rows, reduce == "mean"),)
    return (segment_reduce_backward(grad, *saved, offsets, axis, reduce, initial),)


segment_reduce = Op(
    "segment_reduce(Tensor data, Tensor offsets, int axis, str reduce, Scalar? initial) -> Tensor",
    kind=kind,
    plan=_plan,
    fake=lambda data, *args: data.new_empty(check(data, *args).segment_shape),
    save=_save,
    backward=_derivative,
    vmap=vmap_rule("segment_reduce"),
    sharding="REDUCE",
    line=lambda *args: layout.line("segment_reduce", check(*args), reduce=args[3], initial=args[4] is not None),
)
segment_reduce_and_ties = Op(
    "segment_reduce_and_ties(Tensor data, Tensor offsets, int axis, str reduce, Scalar? initial) -> (Tensor, Tensor)",
    kind=kind,
    plan=functools.partial(_plan, ties=True),
    fake=_fake_ties,
    save=_save,
    backward=_derivative,
    vmap=vmap_rule("segment_reduce_and_ties"),
    sharding="REDUCE",
    line=lambda *args: layout.line("segment_reduce", check(*args), reduce=args[3], ties=True),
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
    elif reduce in _WITH_TIES:
        raise RuntimeError(f"{op}: {reduce} needs output, got None")
    if ties is not None:
        companion(op, "ties", ties, sizes.segment_shape, wide(data.dtype), data)
    return sizes


def _plan_backward(*args: Any) -> Plan:
    sizes, (_, _, _, ties, _, _, reduce, _) = _check_backward(*args), args
    _, dtype, leading, _, _, trailing, _ = sizes
    is_linear, is_complex_prod = reduce in ("sum", "mean"), reduce == "prod" and dtype.is_complex
    if is_linear:
        launch = dispatch.bind(sizes, None, passes.COPY if reduce == "sum" else passes.SHARE)
    elif reduce == "prod":
        launch = dispatch.bind(sizes, passes.FACTORS, passes.PROD_GRAD)
    else:
        launch = dispatch.bind(sizes, passes.TIES if ties is None else None, passes.EXTREMUM_GRAD)

    def run(
        grad: Tensor, output: Any, data: Tensor, ties: Any, offsets: Tensor, axis: int, _: str, initial: Any
    ) -> Tensor:
        shape, rows = (*leading, offsets.shape[-1] - 1, *trailing), data.shape[axis]
        if (
            initial is not None
            or grad.shape != shape
            or (output is not None and output.shape != shape)
            or (ties is not None and ties.shape != shape)
        ):
            _check_backward(grad, output, data, ties, offsets, axis, reduce, initial)
        if is_linear:
            return launch(offsets.contiguous(), rows, (), (grad.contiguous(),), 0.0)[0]
        if is_complex_prod:
            others, _ = _product_of_others(data, torch.zeros_like(data), offsets, axis, initial)
            return (segment_expand(grad, offsets, axis, rows, False) * others.conj()).contiguous()
        given = (grad,) if reduce == "prod" else (output, grad) if ties is None else (output, grad, ties)
        start = 0.0 if reduce != "prod" else 1.0 if initial is None else float(initial)
        return launch(offsets.contiguous(), rows, (data.contiguous(),), tuple(map(Tensor.contiguous, given)), start)[0]

    return run


def _save_backward(ctx: Any, inputs: tuple[Any, ...], result: Tensor) -> None:
    *tensors, axis, reduce, initial = inputs
    ctx.save_for_backward(*(tensors[-1:] if reduce in ("sum", "mean") else tensors))
    ctx.options = (axis, reduce, initial)


def _second_derivative(ctx: Any, outer: Tensor) -> Gradients:
    (*saved, offsets), (axis, reduce, initial) = ctx.saved_tensors, ctx.options
    if not saved:
        return (summed(outer, offsets, axis, reduce == "mean"),)
    grad, output, data, ties = saved
    if reduce != "prod":
        shares = segment_reduce_backward(torch.ones_like(grad), output, data, ties, offsets, axis, reduce, None)
        return (summed(torch.where(shares == 0, 0, outer * shares.detach()), offsets, axis),)
    others, slope = _product_of_others(data, outer, offsets, axis, initial)
    of_data = slope.conj() * segment_expand(grad, offsets, axis, data.size(axis), False)
    return summed(outer * others, offsets, axis), None, of_data


def _product_of_others(
    data: Tensor, direction: Tensor, offsets: Tensor, axis: int, initial: Any
) -> tuple[Tensor, Tensor]:
    """For each row the product of its segment's other rows, and that product's derivative along `direction`.

    It multiplies the rows before by those after, in doubling steps. Nothing is divided, so zeros are no special case.
    """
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


segment_reduce_backward = Op(
    "segment_reduce_backward(Tensor grad, Tensor? output, Tensor data, Tensor? ties, Tensor offsets, int axis, "
    "str reduce, Scalar? initial) -> Tensor",
    kind=lambda grad, output, data, ties, *args: kind(data, *args),
    plan=_plan_backward,
    fake=lambda grad, *args: grad.new_empty(_check_backward(grad, *args).row_shape),
    save=_save_backward,
    backward=_second_derivative,
    vmap=vmap_rule("segment_reduce_backward"),
    sharding="BACKWARD",
    line=lambda *args: layout.line(
        "segment_reduce_backward", _check_backward(*args), reduce=args[6], ties=args[3] is not None
    ),
)

# segment_expand, the adjoint of the sum or, with `mean`, of the mean


def _check_expand(values: Tensor, offsets: Tensor, axis: int, size: Any, mean: bool) -> Layout:
    checks.dtype("segment_expand", "values", values, INEXACT if mean else (*NUMBERS, torch.bool))
    return layout.check("segment_expand", "values", values, offsets, axis, size)


def _kind_expand(values: Tensor, offsets: Tensor, axis: int, size: int | None, mean: bool) -> Any:
    return mean, size and size_bucket(size), values.shape[axis] - offsets.shape[-1], *layout.kind(values, offsets, axis)


def _plan_expand(values: Tensor, offsets: Tensor, axis: int, size: int | None, mean: bool) -> Plan:
    if size is None:
        return _expand_to_last_end
    launch = dispatch.bind(
        _check_expand(values, offsets, axis, size, mean), None, passes.SHARE if mean else passes.COPY
    )
    return lambda values, offsets, axis, size, mean: launch(
        offsets.contiguous(), size, (), (values.contiguous(),), 0.0
    )[0]


def _expand_to_last_end(values: Tensor, offsets: Tensor, axis: int, size: None, mean: bool) -> Tensor:
    return segment_expand(values, offsets, axis, max(int(offsets[..., -1].max()), 0) if offsets.numel() else 0, mean)


def _fake_expand(values: Tensor, offsets: Tensor, axis: int, size: int | None, mean: bool) -> Tensor:
    rows = layout.size_from_values("segment_expand", "size", values) if size is None else size
    return values.new_empty(_check_expand(values, offsets, axis, rows, mean).row_shape)


def _save_expand(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, offsets, ctx.axis, _, ctx.mean = inputs
    ctx.save_for_backward(offsets)


def summed(data: Tensor, offsets: Tensor, axis: int, mean: bool = False) -> Tensor:
    """The adjoint of `segment_expand`. The initial 0 gives an empty segment the gradient 0, and not NaN."""
    return segment_reduce(data, offsets, axis, *(("mean", 0) if mean else ("sum", None)))


def _line_expand(values: Tensor, offsets: Tensor, axis: int, size: int | None, mean: bool) -> Any:
    sizes = _check_expand(values, offsets, axis, size or 0, mean)
    return (
        layout.line("segment_reduce_backward", sizes, reduce="mean") if mean else layout.line("segment_expand", sizes)
    )


segment_expand = Op(
    "segment_expand(Tensor values, Tensor offsets, int axis, SymInt? size, bool mean) -> Tensor",
    kind=_kind_expand,
    plan=_plan_expand,
    fake=_fake_expand,
    save=_save_expand,
    backward=lambda ctx, grad: (summed(grad, ctx.saved_tensors[0], ctx.axis, ctx.mean),),
    vmap=vmap_rule("segment_expand"),
    sharding="EXPAND",
    line=_line_expand,
)
