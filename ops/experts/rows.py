"""The ops behind `switch_rows`, which permute rows into expert order and back.

Entry `n * k + j` is choice `j` of row `n`. `order[position]` is the entry at a position in expert order, and
`inverse[n, j]` is an entry's position; one that is out of range stands for zeros. `gather_rows`, `combine_rows` and
`dot_rows` are the three gradients of `sum(gates[n, j] * by_row[n] @ by_position[inverse[n, j]])`, so each is
differentiated by the other two. The schemas call `by_position` `by_place`.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune import size_bucket

from .._core.autograd import Gradients
from .._core.dtypes import FLOATS, INEXACT, INTEGER_OF_SIZE, wide
from .._core.op import Arguments, Result, define
from .._core.steps import step, untracked
from . import checks
from .backends import backend
from .backends.problems import Rows

_OP = "switch_rows"
_OPERAND = "each leaf of operands"


class _Call(NamedTuple):
    """`dtype` and `features` are those of the matrices that the launchers get."""

    results: Result
    dtype: torch.dtype
    rows: int
    k: int
    features: int
    gates_dtype: torch.dtype | None
    positions: int

    @property
    def is_empty(self) -> bool:
        """Whether the result is zeros."""
        return 0 in (self.rows, self.k, self.features, self.positions)

    @property
    def workload(self) -> str | None:
        return None if self.is_empty else _OP

    def problem(self, device: torch.device) -> Rows:
        return Rows(
            device, self.dtype, int(self.features), int(self.k), size_bucket(self.rows), size_bucket(self.positions)
        )


def _declare(args: Arguments) -> _Call:
    """The op that is called follows from the data that is given: by row, by position, or both."""
    by_row = getattr(args, "by_row", None)
    by_position = getattr(args, "by_place", None)
    gates = getattr(args, "gates", None)
    order = args.order
    inverse = args.inverse
    if (order.dtype, order.ndim, inverse.dtype, inverse.ndim) != (torch.int64, 1, torch.int64, 2):
        given = f"{order.dtype} {list(order.shape)} and {inverse.dtype} {list(inverse.shape)}"
        raise RuntimeError(f"{_OP}: order and inverse must be int64 with 1 and 2 dimensions, got {given}")
    rows, k = inverse.shape
    positions = order.shape[0]
    data: Any = by_position if by_row is None else by_row
    features = data.shape[1:]
    if by_row is not None:
        checks.has_shape(_OP, _OPERAND, by_row, (rows, *features), "as many rows as index")
    if by_position is not None:
        checks.has_shape(_OP, "the results", by_position, (positions, *features), "as many rows as order")
    checks.gates_for(_OP, inverse, gates)
    checks.same_device(_OP, inverse, order=order, operands=by_row, results=by_position)
    if by_position is not None and by_position.dtype != data.dtype:
        raise RuntimeError(f"{_OP}: the results must be {data.dtype}, as the operands, got {by_position.dtype}")
    if (by_position is not None or gates is not None) and data.dtype not in INEXACT:
        raise RuntimeError(f"{_OP}: data that is scaled or summed must be floating point or complex, got {data.dtype}")

    if by_row is not None and by_position is not None:
        result = Result(inverse.shape, wide(data.dtype.to_real()))
    else:
        result = Result((rows if by_row is None else positions, *features), data.dtype)
    columns = math.prod(features) * (2 if data.is_complex() else 1)
    return _Call(result, _matrix_dtype(data.dtype), rows, k, columns, None if gates is None else gates.dtype, positions)


# Plans


def _matrix_dtype(dtype: torch.dtype) -> torch.dtype:
    """Real floats, or integers that hold the bits of any other dtype."""
    if dtype.is_complex:
        return dtype.to_real()
    return dtype if dtype in FLOATS else INTEGER_OF_SIZE[dtype.itemsize]


def _matrix(data: Tensor, call: _Call) -> Tensor:
    view: Any = Tensor.view
    matrix = data.contiguous()
    if data.is_complex():
        matrix = step(torch.view_as_real, matrix)
    elif data.dtype != call.dtype:
        matrix = step(view, matrix, call.dtype)
    return matrix if data.ndim == 2 and not data.is_complex() else step(view, matrix, -1, call.features)


@untracked
def _viewed_as(matrix: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return matrix.view(dtype).view(shape)


def _from_matrix(matrix: Tensor, call: _Call) -> Tensor:
    shape, dtype = call.results
    if dtype != call.dtype:
        return step(_viewed_as, matrix, dtype, tuple(shape))
    resize: Any = Tensor.resize_  # In place, as autograd would forbid users to edit a view.
    return matrix if len(shape) == 2 else step(resize, matrix, *shape)


def _zeros(args: Arguments, call: _Call) -> Tensor:
    new_zeros: Any = Tensor.new_zeros
    return step(new_zeros, args.order, tuple(call.results.shape), dtype=call.results.dtype)


def _plan_gather(args: Arguments, call: _Call) -> Tensor:
    if call.is_empty:
        return _zeros(args, call)
    launch = backend(args.order.device).bind_gather(call.problem(args.order.device))
    gates = None if args.gates is None else args.gates.contiguous()
    return _from_matrix(step(launch, _matrix(args.by_row, call), gates, args.order.contiguous()), call)


def _plan_combine(args: Arguments, call: _Call) -> Tensor:
    if call.is_empty:
        return _zeros(args, call)
    launch = backend(args.order.device).bind_combine(call.problem(args.order.device))
    gates = None if args.gates is None else args.gates.contiguous()
    return _from_matrix(step(launch, _matrix(args.by_place, call), gates, args.inverse.contiguous()), call)


def _plan_dot(args: Arguments, call: _Call) -> Tensor:
    if call.is_empty:
        return _zeros(args, call)
    launch = backend(args.order.device).bind_dot(call.problem(args.order.device))
    return step(launch, _matrix(args.by_row, call), _matrix(args.by_place, call), args.inverse.contiguous())


# Derivatives


def _save_gated(ctx: Any, args: Arguments, result: Tensor) -> None:
    """The data serves only the gradient of the gates."""
    data, gates, order, inverse = args
    ctx.save_for_backward(data if gates is not None and gates.requires_grad else None, gates, order, inverse)


def _gather_backward(ctx: Any, needs: Arguments, grad: Tensor) -> Gradients:
    by_row, gates, *route = ctx.saved_tensors
    return {
        "by_row": combine(grad, gates, *route) if needs.by_row else None,
        "gates": dot(by_row, grad, *route).to(gates.dtype) if needs.gates else None,
    }


def _combine_backward(ctx: Any, needs: Arguments, grad: Tensor) -> Gradients:
    by_position, gates, *route = ctx.saved_tensors
    return {
        "by_place": gather(grad, gates, *route) if needs.by_place else None,
        "gates": dot(grad, by_position, *route).to(gates.dtype) if needs.gates else None,
    }


def _dot_backward(ctx: Any, needs: Arguments, grad: Tensor) -> Gradients:
    by_row, by_position, *route = ctx.saved_tensors
    return {
        "by_row": combine(by_position, grad, *route) if needs.by_row else None,
        "by_place": gather(by_row, grad, *route) if needs.by_place else None,
    }


gather = define(
    "gather_rows(Tensor by_row, Tensor? gates, Tensor order, Tensor inverse) -> Tensor",
    declare=_declare,
    plan=_plan_gather,
    save=_save_gated,
    backward=_gather_backward,
    sharding="GATHERED",
    function=_OP,
    labels={"by_row": _OPERAND},
)
combine = define(
    "combine_rows(Tensor by_place, Tensor? gates, Tensor order, Tensor inverse) -> Tensor",
    declare=_declare,
    plan=_plan_combine,
    save=_save_gated,
    backward=_combine_backward,
    sharding="GATHERED",
    function=_OP,
)
dot = define(
    "dot_rows(Tensor by_row, Tensor by_place, Tensor order, Tensor inverse) -> Tensor",
    declare=_declare,
    plan=_plan_dot,
    backward=_dot_backward,
    sharding="GATHERED",
    function=_OP,
)
