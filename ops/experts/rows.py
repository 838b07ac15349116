"""The ops behind `route` and `switch_rows`.

Entry `n * k + j` is choice `j` of row `n`. `order[place]` is the entry at a place in branch order, and `inverse[n, j]`
is an entry's place; one that is out of range stands for zeros. `gather_rows`, `combine_rows` and `dot_rows` are the
three gradients of `sum(gates[n, j] * by_row[n] @ by_place[inverse[n, j]])`, so each is differentiated by the other two.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import autotune

from .._core.backends import Backends
from .._core.define import define
from .._core.dtypes import FLOATS, INDICES, as_integers, wide
from .._torch_private import dispatcher, symbolic
from . import checks

backends = Backends(__package__)


def plain_index(index: Tensor) -> Tensor:
    """The index as the back ends take it: contiguous, and int32 or int64."""
    return (index if index.dtype in INDICES else index.long()).contiguous()


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _route(index: Tensor, num_branches: int) -> tuple[Tensor, Tensor, Tensor]:
    checks.route(index, num_branches)
    index = plain_index(index)
    if autotune.is_recording():
        autotune.record("route", rows=index.numel(), branches=num_branches, index_dtype=index.dtype)
    return backends(index).route(index, num_branches)


def _fake_route(index: Tensor, num_branches: int) -> tuple[Tensor, ...]:
    checks.route(index, num_branches)
    return tuple(index.new_empty(size, dtype=torch.int64) for size in (index.numel(), index.numel(), num_branches + 1))


route = define("route(Tensor index, SymInt num_branches) -> (Tensor, Tensor, Tensor)", _route, fake=_fake_route)


def _markers(offsets: Tensor, lengths: Sequence[int]) -> list[Tensor]:
    return [offsets.new_empty((length, 0)) for length in lengths]


def _refuse_batched_index(*_: Any) -> None:
    raise RuntimeError(
        "switch_rows: index must not be batched by vmap, because the number of rows of each branch depends on it; "
        "flatten the batch into the rows instead"
    )


# The length of each branch's run, as the size of an empty tensor: a compiler tracks that without a graph break, and
# unlike a `SymInt[]` it can be saved by `torch.export`.
_run_markers = define(
    "run_markers(Tensor offsets) -> Tensor[]",
    lambda offsets: _markers(offsets, offsets.diff().tolist()),
    fake=lambda offsets: _markers(
        offsets, [0 if offsets.is_meta else symbolic.unknown_size() for _ in range(offsets.shape[0] - 1)]
    ),
    vmap=_refuse_batched_index,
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


def _record(matrix: Tensor, gates: Tensor | None, inverse: Tensor) -> None:
    if autotune.is_recording():
        (rows, k), gates_dtype = inverse.shape, None if gates is None else gates.dtype
        autotune.record(
            "switch_rows", dtype=matrix.dtype, rows=rows, k=k, features=matrix.shape[1], gates_dtype=gates_dtype
        )


def _fake_gather(by_row: Tensor, gates: Tensor | None, order: Tensor, inverse: Tensor) -> Tensor:
    checks.rows("gather_rows", by_row, None, gates, order, inverse)
    return by_row.new_empty((order.shape[0], *by_row.shape[1:]))


def _gather(by_row: Tensor, gates: Tensor | None, order: Tensor, inverse: Tensor) -> Tensor:
    checks.rows("gather_rows", by_row, None, gates, order, inverse)
    if by_row.numel() == 0 or inverse.numel() == 0:
        return by_row.new_zeros((order.shape[0], *by_row.shape[1:]))
    matrix = _matrix(by_row)
    _record(matrix, gates, inverse)
    return _like(backends(matrix).gather(matrix, contiguous(gates), order.contiguous(), inverse.shape[1]), by_row)


def _fake_combine(by_place: Tensor, gates: Tensor | None, order: Tensor, inverse: Tensor) -> Tensor:
    checks.rows("combine_rows", None, by_place, gates, order, inverse)
    return by_place.new_empty((inverse.shape[0], *by_place.shape[1:]))


def _combine(by_place: Tensor, gates: Tensor | None, order: Tensor, inverse: Tensor) -> Tensor:
    checks.rows("combine_rows", None, by_place, gates, order, inverse)
    if by_place.numel() == 0 or inverse.numel() == 0:
        return by_place.new_zeros((inverse.shape[0], *by_place.shape[1:]))
    matrix = _matrix(by_place)
    _record(matrix, gates, inverse)
    return _like(backends(matrix).combine(matrix, contiguous(gates), inverse.contiguous()), by_place)


def _fake_dot(by_row: Tensor, by_place: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    checks.rows("dot_rows", by_row, by_place, None, order, inverse)
    return by_row.new_empty(inverse.shape, dtype=wide(by_row.dtype.to_real()))


def _dot(by_row: Tensor, by_place: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    if by_place.numel() == 0 or inverse.numel() == 0:
        return _fake_dot(by_row, by_place, order, inverse).zero_()
    checks.rows("dot_rows", by_row, by_place, None, order, inverse)
    matrix = _matrix(by_row)
    _record(matrix, None, inverse)
    return backends(matrix).dot(matrix, _matrix(by_place), inverse.contiguous())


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


gather = define(
    "gather_rows(Tensor by_row, Tensor? gates, Tensor order, Tensor inverse) -> Tensor",
    _gather,
    fake=_fake_gather,
    save=_save_if_needed,
    backward=_gather_backward,
)
combine = define(
    "combine_rows(Tensor by_place, Tensor? gates, Tensor order, Tensor inverse) -> Tensor",
    _combine,
    fake=_fake_combine,
    save=_save_if_needed,
    backward=_combine_backward,
)
dot = define(
    "dot_rows(Tensor by_row, Tensor by_place, Tensor order, Tensor inverse) -> Tensor",
    _dot,
    fake=_fake_dot,
    save=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    backward=_dot_backward,
)
