"""`switch`: one branch for all rows of a call."""

import functools
import warnings
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .._core import checks, jit_trace
from .._core.checks import Branches
from .._core.dtypes import CHOICES
from .._torch_private import capture, dispatcher, symbolic
from .._torch_private.tensors import is_batched, is_traced, pytree
from . import graph, vmap

_EXPECTED_INDEX = "Expected index to be int or single-element tensor"
_KEEPS_ONE_BRANCH = (
    "switch: Index is a Python constant, so the exported graph specializes on one of the branches and keeps only that. "
    "To keep all branches, pass a tensor or a SymInt."
)


def switch(index: int | torch.SymInt | Tensor, branches: Branches, operands: Sequence[Any] = ()) -> Any:
    """Returns `branches[index](*operands)`, with the index clamped into range, and runs no other branch.

    In eager mode it is a checked, plain call. Compiled or exported, it is one graph that holds all branches, which must
    then agree in the structure, dtypes and ranks of their results. Under `torch.vmap`, a batched index gives each
    element its own branch, and all branches run.

    Args:
        index: An int, a SymInt, or a tensor with one integer or bool.
        branches: A non-empty tuple, list or `ModuleList` of callables. They may close over tensors and parameters.
        operands: A tuple or list whose pytree leaves are tensors.

    Raises:
        RuntimeError: An argument is not as described, or compiled branches break a rule in `docs/branching.md`.

    Example:
        >>> ops.switch(torch.tensor(1), [torch.neg, torch.square], (torch.tensor([3.0]),))
        tensor([9.])
    """
    _check(index, branches, operands)
    if len(branches) == 1:
        return branches[0](*operands)
    if isinstance(index, Tensor):
        jit_trace.refuse("switch", "the branch that the index names now")
    captured = None  # It stays so also where the graph breaks, and the call then goes on as in eager mode.
    if torch.compiler.is_dynamo_compiling():
        if not symbolic.is_constant(index):
            captured = _capture(index, branches, operands)
    elif isinstance(index, int):
        if torch.compiler.is_exporting():
            warnings.warn(_KEEPS_ONE_BRANCH, UserWarning, stacklevel=2)
    elif is_traced(index):
        captured = capture.call_under_dynamo(_capture, index, branches, operands)
    return _call(index, branches, operands) if captured is None else captured[0]


def _check(index: Any, branches: Any, operands: Any) -> None:
    """The messages hold the phrases that callers of PyTorch's own `switch` match on."""
    if isinstance(index, Tensor):
        if index.numel() != 1 or index.dtype not in CHOICES or index.layout != torch.strided:
            given = f"a {index.dtype} tensor of shape {list(index.shape)} and layout {index.layout}"
            raise RuntimeError(f"switch: {_EXPECTED_INDEX}, of an integer or bool dtype, but got {given}")
        checks.tensor("switch", "index", index)
    elif not isinstance(index, (int, torch.SymInt, torch.SymBool, Integral)):
        raise RuntimeError(f"switch: {_EXPECTED_INDEX}, but got {type(index).__name__}")
    is_sequence = isinstance(branches, (tuple, list, torch.nn.ModuleList))
    if not is_sequence or len(branches) == 0:
        given = f"{'an empty ' if is_sequence else ''}{type(branches).__name__}"
        raise RuntimeError(f"switch: Expected branches to be a non-empty tuple or list of callables, but got {given}")
    for number, branch in enumerate(branches):
        if not callable(branch):
            given = f"branch{number} is not callable, got {type(branch).__name__}"
            raise RuntimeError(f"switch: Expected all branches to be callable. {given}")
    if not isinstance(operands, (tuple, list)):
        raise RuntimeError(f"switch: Expected operands to be a tuple or list, but got {type(operands).__name__}")
    for operand in operands:
        for leaf in () if isinstance(operand, Tensor) else pytree.tree_leaves(operand):
            if not isinstance(leaf, Tensor):
                raise RuntimeError(f"switch: All operand leaves must be a Tensor but got {type(leaf).__name__}")


def _call(index: Any, branches: Branches, operands: Sequence[Any]) -> Any:
    if isinstance(index, Tensor):
        if dispatcher.in_transform() and is_batched(index):
            leaves, spec = pytree.tree_flatten(operands)
            calls = [functools.partial(_call_on_leaves, branch, spec) for branch in branches]
            return vmap.run_all_and_select(index, calls, [leaves] * len(calls), has_closures=True)
        if index.is_meta:
            raise RuntimeError("switch: index is a meta tensor, which has no value to choose a branch by; pass an int")
        index = index.item()
    return branches[max(0, min(int(index), len(branches) - 1))](*operands)


def _call_on_leaves(branch: Callable[..., Any], spec: Any, *leaves: Tensor) -> Any:
    return branch(*pytree.tree_unflatten(leaves, spec))


def _capture(index: Any, branches: Branches, operands: Sequence[Any]) -> Any:
    if not isinstance(index, Tensor):
        index = torch.full((), index, dtype=torch.int64, device="cpu")
    calls = [functools.partial(_call_on_operands, branch, operands) for branch in branches]
    return capture.capture_branches(graph.run_branch, index, calls)


def _call_on_operands(branch: Callable[..., Any], operands: Sequence[Any]) -> Any:
    return branch(*operands)
