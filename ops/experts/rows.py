"""The ops behind `switch_rows`.

Entry `n * k + j` is choice `j` of row `n`. `order[place]` is the entry at a place in branch order, and `inverse[n, j]`
is an entry's place; one that is out of range stands for zeros. `gather_rows`, `combine_rows` and `dot_rows` are the
three gradients of `sum(gates[n, j] * by_row[n] @ by_place[inverse[n, j]])`, so each is differentiated by the other two.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autotune import size_bucket

from .._core.backends import backend
from .._core.define import Op, save_inputs
from .._core.dtypes import FLOATS, as_integers, wide
from .._core.plans import Plan, unplanned, untracked
from .._torch_private import dispatcher, symbolic
from . import checks
from .backends import tuning


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _markers(offsets: Tensor, lengths: Sequence[int]) -> list[Tensor]:
    return [offsets.new_empty((length, 0)) for length in lengths]


def _refuse_batched_index(*_: Any) -> None:
    raise RuntimeError(
        "switch_rows: index must not be batched by vmap, because the number of rows of each branch depends on it; "
        "flatten the batch into the rows instead"
    )


# The length of each branch's run, as the size of an empty tensor: a compiler tracks that without a graph break, and
# unlike a `SymInt[]` it can be saved by `torch.export`.
_run_markers = Op(
    "run_markers(Tensor offsets) -> Tensor[]",
    plan=unplanned(lambda offsets: _markers(offsets, offsets.diff().tolist())),
    fake=lambda offsets: _markers(
        offsets, [0 if offsets.is_meta else symbolic.unknown_size() for _ in range(offsets.shape[0] - 1)]
    ),
    vmap=_refuse_batched_index,
    sharding="GATHERED",
    syncs=True,
)


def run_lengths(offsets: Tensor) -> list[int]:
    if torch.compiler.is_compiling() or dispatcher.in_transform() or type(offsets) is not Tensor or offsets.is_meta:
        return [marker.shape[0] for marker in _run_markers(offsets)]
    return offsets.diff().tolist()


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


def _bind(name: str, data: Tensor, inverse: Tensor) -> Plan:
    matrix, (rows, k) = _matrix(data[:0]), inverse.shape
    bucket = tuning.of_rows(data.device, matrix.dtype, rows, k, matrix.shape[1])
    return getattr(backend(__package__, data.device), f"bind_{name}")(bucket)


def _line(data: Tensor, gates: Tensor | None, order: Tensor, inverse: Tensor) -> dict[str, Any] | None:
    matrix, (rows, k) = _matrix(data[:0]), inverse.shape
    fields = {"op": "switch_rows", "dtype": matrix.dtype, "rows": rows, "k": k, "features": matrix.shape[1]}
    return fields | {"gates_dtype": None if gates is None else gates.dtype} if data.numel() and rows * k else None


def _fake_gather(by_row: Tensor, gates: Tensor | None, order: Tensor, inverse: Tensor) -> Tensor:
    checks.rows("gather_rows", by_row, None, gates, order, inverse)
    return by_row.new_empty((order.shape[0], *by_row.shape[1:]))


def _plan_gather(by_row: Tensor, gates: Tensor | None, order: Tensor, inverse: Tensor) -> Plan:
    checks.rows("gather_rows", by_row, None, gates, order, inverse)
    if by_row.numel() == 0 or inverse.numel() == 0:
        return lambda *args: _fake_gather(*args).zero_()
    launch, k = _bind("gather", by_row, inverse), inverse.shape[1]
    return untracked(
        lambda by_row, gates, order, _: _like(launch(_matrix(by_row), contiguous(gates), order.contiguous(), k), by_row)
    )


def _fake_combine(by_place: Tensor, gates: Tensor | None, order: Tensor, inverse: Tensor) -> Tensor:
    checks.rows("combine_rows", None, by_place, gates, order, inverse)
    return by_place.new_empty((inverse.shape[0], *by_place.shape[1:]))


def _plan_combine(by_place: Tensor, gates: Tensor | None, order: Tensor, inverse: Tensor) -> Plan:
    checks.rows("combine_rows", None, by_place, gates, order, inverse)
    if by_place.numel() == 0 or inverse.numel() == 0:
        return lambda *args: _fake_combine(*args).zero_()
    launch = _bind("combine", by_place, inverse)
    return untracked(
        lambda data, gates, _, inverse: _like(launch(_matrix(data), contiguous(gates), inverse.contiguous()), data)
    )


def _fake_dot(by_row: Tensor, by_place: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    checks.rows("dot_rows", by_row, by_place, None, order, inverse)
    return by_row.new_empty(inverse.shape, dtype=wide(by_row.dtype.to_real()))


def _plan_dot(by_row: Tensor, by_place: Tensor, order: Tensor, inverse: Tensor) -> Plan:
    checks.rows("dot_rows", by_row, by_place, None, order, inverse)
    if by_place.numel() == 0 or inverse.numel() == 0:
        return lambda *args: _fake_dot(*args).zero_()
    launch = _bind("dot", by_row, inverse)
    return lambda by_row, by_place, _, inverse: launch(_matrix(by_row), _matrix(by_place), inverse.contiguous())


def _save_if_needed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """The data serves only the gradient of the gates."""
    data, gates, order, inverse = inputs
    ctx.save_for_backward(data if ctx.needs_input_grad[1] else None, gates, order, inverse)


def _gather_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    by_row, gates, *routing = ctx.saved_tensors
    return (
        combine(grad, gates, *routing) if ctx.needs_input_grad[0] else None,
        dot(by_row, grad, *routing).to(gates.dtype) if by_row is not None else None,
    )


def _combine_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    by_place, gates, *routing = ctx.saved_tensors
    return (
        gather(grad, gates, *routing) if ctx.needs_input_grad[0] else None,
        dot(grad, by_place, *routing).to(gates.dtype) if by_place is not None else None,
    )


def _dot_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    by_row, by_place, *routing = ctx.saved_tensors
    return (
        combine(by_place, grad, *routing) if ctx.needs_input_grad[0] else None,
        gather(by_row, grad, *routing) if ctx.needs_input_grad[1] else None,
    )


gather = Op(
    "gather_rows(Tensor by_row, Tensor? gates, Tensor order, Tensor inverse) -> Tensor",
    kind=_kind,
    plan=_plan_gather,
    fake=_fake_gather,
    save=_save_if_needed,
    backward=_gather_backward,
    sharding="GATHERED",
    line=_line,
)
combine = Op(
    "combine_rows(Tensor by_place, Tensor? gates, Tensor order, Tensor inverse) -> Tensor",
    kind=_kind,
    plan=_plan_combine,
    fake=_fake_combine,
    save=_save_if_needed,
    backward=_combine_backward,
    sharding="GATHERED",
    line=_line,
)
dot = Op(
    "dot_rows(Tensor by_row, Tensor by_place, Tensor order, Tensor inverse) -> Tensor",
    kind=_kind,
    plan=_plan_dot,
    fake=_fake_dot,
    save=save_inputs,
    backward=_dot_backward,
    sharding="GATHERED",
    line=lambda by_row, _, *routing: _line(by_row, None, *routing),
)
