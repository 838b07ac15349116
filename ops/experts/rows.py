"""The ops behind `switch_rows`.

Entry `n * k + j` is choice `j` of row `n`. `order[place]` is the entry at a place in branch order, and `inverse[n, j]`
is an entry's place; one that is out of range stands for zeros. `gather_rows`, `combine_rows` and `dot_rows` are the
three gradients of `sum(gates[n, j] * by_row[n] @ by_place[inverse[n, j]])`, so each is differentiated by the other two.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from autotune import size_bucket

from .._core.backends import backend
from .._core.define import Op, save_inputs
from .._core.dtypes import FLOATS, as_integers
from .._core.plans import Plan, untracked
from . import checks
from .backends import tuning


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _matrix(data: Tensor) -> Tensor:
    """Contiguous rows of real floats, or of integers that hold the bits of any other dtype."""
    if data.is_complex():
        data = torch.view_as_real(data)
    elif data.dtype not in FLOATS:
        data = as_integers(data)
    return data.contiguous().view(data.shape[0], math.prod(data.shape[1:]))


def _like(matrix: Tensor, data: Tensor) -> Tensor:
    """Undoes `_matrix` for a result with the dtype and the features of `data`."""
    shape = (matrix.shape[0], *data.shape[1:])
    if data.is_complex():
        return torch.view_as_complex(matrix.view(*shape, 2))
    return matrix.view(data.dtype).view(shape)


def _kind(data: Tensor, other: Tensor | None, order: Tensor, inverse: Tensor) -> Any:
    """With each way in which the number of rows or places of one tensor can match that of another."""
    (count, *features), (rows, k), (places,) = data.shape, inverse.shape, order.shape
    fits = other is None or (other.shape == inverse.shape, other.shape == (places, *features))
    return size_bucket(rows), k, *features, not places, count == rows, count == places, fits


def _define(name: str, schema: str, check: Plan, launch_with: Plan, **derivative: Any) -> Op:
    """`check(*args)` gives the result's shape and dtype, and `launch_with(launch, *args)` the result."""

    def plan(data: Tensor, *args: Any) -> Plan:
        check(data, *args)
        if 0 in (data.numel(), args[2].numel()) or (name == "dot" and args[0].numel() == 0):
            return lambda *args: fake(*args).zero_()
        matrix, (rows, k) = _matrix(data[:0]), args[2].shape
        bucket = tuning.of_rows(data.device, matrix.dtype, rows, k, matrix.shape[1])
        launch = getattr(backend(__package__, data.device), f"bind_{name}")(bucket)
        return untracked(lambda data, *args: launch_with(launch, data, *map(contiguous, args)))

    def fake(data: Tensor, *args: Any) -> Tensor:
        shape, dtype = check(data, *args)
        return data.new_empty(shape, dtype=dtype)

    def line(data: Tensor, gates: Any, order: Tensor, inverse: Tensor) -> dict[str, Any] | None:
        matrix, (rows, k) = _matrix(data[:0]), inverse.shape
        fields = {"op": "switch_rows", "dtype": matrix.dtype, "rows": rows, "k": k, "features": matrix.shape[1]}
        fields["gates_dtype"] = None if gates is None or name == "dot" else gates.dtype
        return fields if data.numel() and rows * k else None

    schema = f"{name}_rows({schema}, Tensor order, Tensor inverse) -> Tensor"
    return Op(schema, kind=_kind, plan=plan, fake=fake, sharding="GATHERED", line=line, **derivative)


def _save_if_needed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """The data serves only the gradient of the gates."""
    ctx.save_for_backward(inputs[0] if ctx.needs_input_grad[1] else None, *inputs[1:])


def _gated_backward(gathers: bool, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    data, gates, *routing = ctx.saved_tensors
    of_data = (combine if gathers else gather)(grad, gates, *routing) if ctx.needs_input_grad[0] else None
    pair = (data, grad) if gathers else (grad, data)
    return of_data, None if data is None else dot(*pair, *routing).to(gates.dtype)


def _dot_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    by_row, by_place, *routing = ctx.saved_tensors
    of_rows = combine(by_place, grad, *routing) if ctx.needs_input_grad[0] else None
    return of_rows, gather(by_row, grad, *routing) if ctx.needs_input_grad[1] else None


gather: Op = _define(
    "gather",
    "Tensor by_row, Tensor? gates",
    lambda by_row, *args: checks.rows("gather_rows", by_row, None, *args),
    lambda launch, data, gates, order, inverse: _like(launch(_matrix(data), gates, order, inverse.shape[1]), data),
    save=_save_if_needed,
    backward=functools.partial(_gated_backward, True),
)
combine: Op = _define(
    "combine",
    "Tensor by_place, Tensor? gates",
    lambda *args: checks.rows("combine_rows", None, *args),
    lambda launch, data, gates, order, inverse: _like(launch(_matrix(data), gates, inverse), data),
    save=_save_if_needed,
    backward=functools.partial(_gated_backward, False),
)
dot: Op = _define(
    "dot",
    "Tensor by_row, Tensor by_place",
    lambda by_row, by_place, *args: checks.rows("dot_rows", by_row, by_place, None, *args),
    lambda launch, by_row, by_place, order, inverse: launch(_matrix(by_row), _matrix(by_place), inverse),
    save=save_inputs,
    backward=_dot_backward,
)
