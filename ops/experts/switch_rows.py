"""`switch_rows`: sorts the rows, calls each branch on its run, and puts the results back. `rows.py` has its ops."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import checks as core_checks
from .._core.checks import Branches
from .._core.dtypes import INEXACT, autocast_dtype
from .._core.guarded import guarded
from .._core.jit_trace import refuse
from .._core.op import Arguments
from .._torch_private.dispatcher import is_jit_tracing
from .._torch_private.tensors import are_in_memory, pytree, unmatched_spec
from ..routing.route import LABELS, Route, check_index, sort
from . import checks, rows, runs

_OP = "switch_rows"
# Autocast's `cat` refuses the 16-bit float that is not autocast's own, also in the backward of a split.
_REFUSED_BY_CAT: dict[Any, torch.dtype] = {torch.bfloat16: torch.float16, torch.float16: torch.bfloat16}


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
    if is_jit_tracing():
        refuse(_OP, runs.SIZED_BY_VALUES)
    leaves, operand_spec = pytree.tree_flatten(operands)
    _check_containers(branches, operands, leaves)
    order, inverse, offsets = checks.NO_ROUTE if route is None else checks.parts_of_route(_OP, route)
    _check_tensors(_OP, index, gates, len(branches), order, inverse, offsets)
    order, inverse, offsets = sort(index, len(branches)) if route is None else route

    lengths, routed, split, join = runs.measure(offsets, index.numel())
    order = order.narrow(0, 0, routed)
    inverse = inverse.reshape(index.shape[0], index.shape[1] if index.ndim == 2 else 1)
    refused = _REFUSED_BY_CAT.get(autocast_dtype(index))
    pieces: list[Sequence[Tensor]] = []
    for leaf in leaves:
        by_position = rows.gather(leaf, None, order, inverse)
        if leaf.dtype == refused:
            pieces.append([piece.to(leaf.dtype) for piece in split(by_position.float())])
        else:
            pieces.append(split(by_position))

    # Plain tensors skip the pytrees, which cost as much as a small layer.
    is_flat = len(leaves) == len(operands) and all(map(operator.is_, leaves, operands))
    results = []
    specs = []
    branch: Any
    for branch, given in zip(branches, zip(*pieces, strict=True), strict=True):
        result = branch(*(given if is_flat else pytree.tree_unflatten(given, operand_spec)))
        is_leaf = isinstance(result, Tensor) or pytree.tree_is_leaf(result)
        result_leaves, spec = ([result], None) if is_leaf else pytree.tree_flatten(result)
        results.append(result_leaves)
        specs.append(spec)
    for number, spec in enumerate(specs):
        if (spec is None) != (specs[0] is None) or spec != specs[0]:
            raise RuntimeError(unmatched_spec(_OP, number))

    restored: list[Tensor | None] = []
    for by_branch in zip(*results, strict=True):
        _check_results(by_branch, lengths, index, gates is not None)
        if by_branch[0] is None:
            restored.append(None)
            continue
        dtype = by_branch[0].dtype
        by_position = join([run.float() for run in by_branch]).to(dtype) if dtype == refused else join(by_branch)
        if gates is None:  # To undo a permutation is to gather by its inverse.
            by_entry = rows.gather(by_position, None, inverse.flatten(), order.unsqueeze(1))
            restored.append(by_entry.unflatten(0, index.shape) if index.ndim == 2 else by_entry)
        elif gates.is_complex():  # The op takes real gates, and is linear in them.
            real = rows.combine(by_position, gates.real.reshape(inverse.shape), order, inverse)
            restored.append(real + 1j * rows.combine(by_position, gates.imag.reshape(inverse.shape), order, inverse))
        else:
            restored.append(rows.combine(by_position, gates.reshape(inverse.shape), order, inverse))
    return restored[0] if specs[0] is None else pytree.tree_unflatten(restored, specs[0])


def _check_containers(branches: Any, operands: Any, leaves: Sequence[Any]) -> None:
    if not isinstance(branches, (tuple, list, torch.nn.ModuleList)):
        raise core_checks.wrong_type(_OP, "branches", branches, "a tuple, list or ModuleList")
    if len(branches) == 0:
        raise RuntimeError(f"{_OP}: branches must hold at least one callable, got none")
    for number, branch in enumerate(branches):
        if not callable(branch):
            raise TypeError(f"{_OP}: branches must be callable, got {type(branch).__name__} for branch{number}")
    if not isinstance(operands, (tuple, list)):
        raise core_checks.wrong_type(_OP, "operands", operands, "a tuple or list")
    if len(leaves) == 0:
        raise RuntimeError(f"{_OP}: operands must hold at least one tensor, got none")


def _declare(args: Arguments) -> None:
    """`gather_rows` checks the operands."""
    check_index(_OP, args.index)
    if args.index.ndim not in (1, 2):
        raise RuntimeError(f"{_OP}: index must have shape [rows] or [rows, k], got {list(args.index.shape)}")
    checks.gates_for(_OP, args.index, args.gates, may_be_complex=True)
    checks.route_for(_OP, args.index, args.branches, (args.order, args.inverse, args.offsets))


_check_tensors = guarded(
    "(str op, Tensor index, Tensor? gates, int branches, Tensor? order, Tensor? inverse, Tensor? offsets)",
    _declare,
    labels=LABELS,
)


def _check_results(by_branch: Sequence[Any], lengths: Sequence[int], index: Tensor, is_gated: bool) -> None:
    """One leaf of the results of all branches. A right one costs no call, as there may be a thousand."""
    first = by_branch[0]
    is_plain = are_in_memory(by_branch)
    for number, (leaf, length) in enumerate(zip(by_branch, lengths, strict=True)):
        if not is_plain:
            if leaf is None and first is None:
                continue
            core_checks.tensor(_OP, f"each result of branch{number}", leaf)
        if first is None or leaf.dtype != first.dtype:
            expected = None if first is None else first.dtype
            message = f"each result of branch{number} must be {expected}, as that of branch0, got {leaf.dtype}"
            raise RuntimeError(f"{_OP}: {message}")
        shape = (length, *first.shape[1:])
        if not is_plain or leaf.shape != shape:
            meaning = "the rows it was given, then the sizes that branch0 returns"
            checks.has_shape(_OP, f"each result of branch{number}", leaf, shape, meaning)
        if leaf.device != index.device:
            checks.same_device(_OP, index, results=leaf)
    if is_gated and first is not None and first.dtype not in INEXACT:
        raise RuntimeError(
            f"{_OP}: with gates, each result of branch0 must be floating point or complex, got {first.dtype}"
        )
