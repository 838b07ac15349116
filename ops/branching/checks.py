"""Checks of the arguments of `switch`, and of what its branches return."""

import operator
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .._core import checks as _checks
from .._core.dtypes import CHOICES
from .._core.sharding import is_sharded
from .._torch_private.symbolic import holds
from .._torch_private.tensors import UNMATCHED, pytree

_EXPECTED_INDEX = "Expected index to be int or single-element tensor"


def switch(index: Any, branches: Any, operands: Any) -> None:
    """The messages hold the phrases that callers of PyTorch's own `switch` match on."""
    if isinstance(index, Tensor):
        if index.numel() != 1 or index.dtype not in CHOICES or index.layout != torch.strided:
            given = f"a {index.dtype} tensor of shape {list(index.shape)} and layout {index.layout}"
            raise RuntimeError(f"switch: {_EXPECTED_INDEX}, of an integer or bool dtype, but got {given}")
        _checks.tensor("switch", "index", index)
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


def clamped(index: Tensor, count: int) -> Tensor:
    """The index of `switch` as an int64 scalar in range."""
    wide = index.reshape(()).long()
    if index.dtype == torch.uint64:  # Its upper half has just turned negative.
        wide = torch.where(wide < 0, count, wide)
    return wide.clamp(0, count - 1)


def _kind(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        name = "DTensor" if is_sharded(leaf) else "tensor"
        return f"a {leaf.dtype} {name} of rank {leaf.ndim} on {leaf.device}"
    return (
        "int" if isinstance(leaf, torch.SymInt) else "bool" if isinstance(leaf, torch.SymBool) else type(leaf).__name__
    )


def same_kind(number: int, position: int, leaf: Any, first: Any) -> None:
    if _kind(leaf) != _kind(first):
        raise RuntimeError(
            f"switch: {UNMATCHED}: they must agree in dtype, rank and device, but result {position} of "
            f"branch{number} is {_kind(leaf)}; expected {_kind(first)}, as from branch0"
        )


def branches_agree(position: int, leaves: Sequence[Any], needs_gradient: bool) -> bool:
    """One leaf of the results of all compiled branches. Returns whether the sizes agree too."""
    first, same_sizes = leaves[0], True
    for number, leaf in enumerate(leaves[1:], start=1):
        same_kind(number, position, leaf, first)
        is_ragged = isinstance(leaf, Tensor) and not all(map(holds, map(operator.eq, leaf.shape, first.shape)))
        same_sizes &= not is_ragged
        if is_ragged and (needs_gradient or is_sharded(leaf)):
            raise RuntimeError(
                f"switch: compiled branches must agree in size where gradients are needed, and for DTensors, but "
                f"result {position} of branch{number} has shape {list(leaf.shape)}; expected {list(first.shape)}"
            )
    return same_sizes
