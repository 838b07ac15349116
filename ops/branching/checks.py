"""The index of a traced `switch`, and the checks that its branches return results that agree."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.sharding import is_sharded
from .._torch_private.symbolic import holds
from .._torch_private.tensors import UNMATCHED


def clamped(index: Tensor, count: int) -> Tensor:
    """The index of `switch` as an int64 scalar in range."""
    wide = index.reshape(()).long()
    if index.dtype == torch.uint64:  # Its upper half has just turned negative.
        wide = torch.where(wide < 0, count, wide)
    return wide.clamp(0, count - 1)


def _described(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        name = "DTensor" if is_sharded(leaf) else "tensor"
        return f"a {leaf.dtype} {name} of rank {leaf.ndim} on {leaf.device}"
    if isinstance(leaf, torch.SymInt):
        return "int"
    return "bool" if isinstance(leaf, torch.SymBool) else type(leaf).__name__


def _same_type(number: int, position: int, leaf: Any, first: Any) -> None:
    if _described(leaf) != _described(first):
        raise RuntimeError(
            f"switch: {UNMATCHED}: they must agree in dtype, rank and device, but result {position} of "
            f"branch{number} is {_described(leaf)}; expected {_described(first)}, as from branch0"
        )


def selectable(number: int, position: int, leaf: Any, first: Any) -> None:
    """That `where` can select between a result of branch `number` and the first branch's, or need not."""
    _same_type(number, position, leaf, first)
    is_tensor = isinstance(leaf, Tensor)
    given = list(leaf.shape) if is_tensor else leaf
    expected = list(first.shape) if is_tensor else first
    if given != expected:
        raise RuntimeError(
            f"switch: inside vmap or another transform, branches must agree in sizes and in values that are "
            f"not tensors; result {position} of branch{number} has {given}, expected {expected}"
        )


def branches_agree(position: int, leaves: Sequence[Any], needs_gradient: bool) -> bool:
    """One leaf of the results of all compiled branches. Returns whether the sizes agree too."""
    first = leaves[0]
    same_sizes = True
    for number, leaf in enumerate(leaves[1:], start=1):
        _same_type(number, position, leaf, first)
        is_ragged = isinstance(leaf, Tensor) and not all(map(holds, map(operator.eq, leaf.shape, first.shape)))
        same_sizes &= not is_ragged
        if is_ragged and (needs_gradient or is_sharded(leaf)):
            raise RuntimeError(
                f"switch: compiled branches must agree in size where gradients are needed, and for DTensors, but "
                f"result {position} of branch{number} has shape {list(leaf.shape)}; expected {list(first.shape)}"
            )
    return same_sizes
