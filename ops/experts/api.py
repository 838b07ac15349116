"""The public functions that give each row its own branch."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .._core.checks import Branches, may_size_by_values
from .._core.dtypes import COMPLEX, FLOATS, autocast_dtype
from .._core.jit_trace import refuse, traced_whole
from .._torch_private.tensors import pytree, unmatched_spec
from ..quantized.qtensor import QTensor, plain_blocks
from ..routing.route import Route, sort
from . import checks, linear, rows, runs

_NO_ROUTE = (None, None, None)


def switch_rows(
    index: Tensor,
    branches: Branches,
    operands: Sequence[Any],
    *,
    gates: Tensor | None = None,
    route: Route | None = None,
) -> Any:
    """Sends each row of the operands through the branches that `index` names for it.

    Each branch is called exactly once, on just its rows in their original order, also when it has none. The number of
    rows of each branch is read on the host, which costs one sync on a GPU.

    Args:
        index: `[N]` or `[N, k]`, integers or bools. A value outside `[0, len(branches))` gives zeros and no gradient.
        branches: Row-wise callables. They return the same pytree of tensors, with one row for each that they get.
        operands: The branches' arguments: a tuple or list whose pytree leaves are tensors of `N` rows.
        gates: The shape of `index`. Each result is multiplied by its gate, and those of a row are summed.
        route: `ops.route(index, len(branches))`, which spares the call its sort.

    Returns:
        The branches' pytree, in their dtypes. A leaf is `[N, k, ...]` for an `[N, k]` index without gates, and
        otherwise `[N, ...]`.

    Raises:
        TypeError: An argument, or a leaf of the operands or results, has the wrong Python type.
        RuntimeError: Shapes, dtypes or devices do not fit, or the branches' results differ in structure.

    Example:
        >>> ops.switch_rows(torch.tensor([1, 0, -1]), [torch.neg, torch.square], (torch.tensor([3.0, 4.0, 5.0]),))
        tensor([ 9., -4.,  0.])
    """
    refuse("switch_rows", "the number of rows that each branch has now")
    checks.tensors("switch_rows", {"index": index}, {"gates": gates})
    leaves, operand_spec = pytree.tree_flatten(operands)
    checks.switch_rows(index, branches, operands, leaves)
    is_flat = all(isinstance(operand, Tensor) for operand in operands)
    checks.gates_for("switch_rows", index, gates.real if gates is not None and gates.is_complex() else gates)

    if route is not None:
        checks.parts_of_route("switch_rows", route)
        checks.route_for("switch_rows", index, len(branches), route)
    order, inverse, offsets = sort(index, len(branches)) if route is None else route
    may_size_by_values("switch_rows", offsets, "the number of rows that each branch has now")
    levels = runs.measure(offsets, index.numel())
    order = order.narrow(0, 0, torch.sym_sum(levels[-1]))
    inverse = inverse.reshape(index.shape[0], index.shape[1] if index.ndim == 2 else 1)
    pieces = [runs.split(rows.gather(leaf, None, order, inverse), levels) for leaf in leaves]
    results = []
    for number, branch in enumerate(cast(Sequence[Callable[..., Any]], branches)):
        given = [run[number] for run in pieces]  # Plain tensors skip the pytrees, which cost as much as a layer.
        result = branch(*(given if is_flat else pytree.tree_unflatten(given, operand_spec)))
        is_leaf = isinstance(result, Tensor) or pytree.tree_is_leaf(result)
        results.append(([result], None) if is_leaf else pytree.tree_flatten(result))

    first, result_spec = results[0]
    for number, (result, spec) in enumerate(results):
        if (spec is None) != (result_spec is None) or spec != result_spec:
            raise RuntimeError(unmatched_spec("switch_rows", number))
        for position, leaf in enumerate(result):
            checks.branch_result(number, leaf, first[position], levels[0][number], index, gates is not None)

    def restore(position: int) -> Tensor:
        by_place = runs.join([result[position] for result, _ in results], levels)
        if gates is None:  # To undo a permutation is to gather by its inverse.
            by_entry = rows.gather(by_place, None, inverse.flatten(), order.unsqueeze(1))
            return by_entry.unflatten(0, index.shape) if index.ndim == 2 else by_entry
        return _gated(lambda real: rows.combine(by_place, real.reshape(inverse.shape), order, inverse), gates)

    restored = [None if leaf is None else restore(position) for position, leaf in enumerate(first)]
    return restored[0] if result_spec is None else pytree.tree_unflatten(restored, result_spec)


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
    op, data = "switch_linear", weight.data if isinstance(weight, QTensor) else weight
    checks.tensors(op, {"index": index, "x": x, "weight": data}, {"bias": bias, "gates": gates})
    if route is not None:
        checks.parts_of_route(op, route)
    routing = _NO_ROUTE if route is None else (route.order, route.inverse, route.offsets)
    is_autocast = (dtype := autocast_dtype(x)) is not None and _follows_autocast(x)
    if is_autocast:
        x = x.to(dtype)
        bias = bias.to(x.dtype) if bias is not None and _follows_autocast(bias) else bias
    if isinstance(weight, QTensor):
        checks.tensors(op, {"scale": weight.scale}, {"zero_point": weight.zero_point})
        if x.dtype in COMPLEX:
            raise RuntimeError(f"{op}: x must be real for a quantized weight, got {x.dtype}")
        scheme = (weight.scale, weight.zero_point, weight.padding, weight.format, plain_blocks(weight))
        return linear.quantized(index, x, data, bias, gates, *routing, *scheme)
    if is_autocast and weight.dtype not in FLOATS and _follows_autocast(weight):
        weight = weight.to(x.dtype)
    if not (is_autocast and _follows_autocast(weight)):  # Or else the op rounds the weight as it reads it.
        checks.dtype_of_x("weight", weight, x)
    if x.dtype in COMPLEX:
        return _complex_linear(index, x, weight, bias, gates, routing)
    return _real_linear(index, x, weight, bias, gates, routing)


def _follows_autocast(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def _real_linear(index: Tensor, x: Tensor, weight: Tensor, bias: Any, gates: Any, routing: Any) -> Tensor:
    if routing[0] is None:
        return linear.plain(index, x, weight, bias, gates)
    return linear.routed(index, x, weight, bias, gates, *routing)


def _gated(apply: Callable[[Tensor], Tensor], gates: Tensor) -> Tensor:
    """The ops take real gates. They are linear in them, so complex gates are two calls."""
    return apply(gates.real) + 1j * apply(gates.imag) if gates.is_complex() else apply(gates)


def _complex_linear(index: Tensor, x: Tensor, weight: Tensor, bias: Any, gates: Any, routing: Any) -> Tensor:
    """A complex linear layer is a real one of twice the widths, with the same number of multiplications."""
    checks.linear_operands(index, x, weight, weight.shape, bias)

    def side_by_side(tensor: Tensor) -> Tensor:
        return torch.cat([tensor.real, tensor.imag], -1)

    blocks = torch.cat([torch.cat([weight.real, -weight.imag], 2), torch.cat([weight.imag, weight.real], 2)], 1)
    operands = (index, side_by_side(x), blocks, None if bias is None else side_by_side(bias))

    def apply(real_gates: Tensor | None) -> Tensor:
        result = _real_linear(*operands, real_gates, routing)
        return torch.complex(result[..., : weight.shape[1]], result[..., weight.shape[1] :])

    return apply(None) if gates is None else _gated(apply, gates)
