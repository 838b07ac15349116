"""`switch` inside a `torch.func` transform, where there may be no single branch to run."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch_private.tensors import pytree, unmatched_spec
from . import checks
from .closures import Closures, gated, where


def select(
    index: Tensor, branches: Sequence[Callable[..., Any]], inputs: Sequence[Sequence[Any]], has_closures: bool = False
) -> Any:
    """Runs each branch on copies of its inputs, and keeps the results of the one that `index` names.

    The copies are made by `where`, whose gradient selects and does not multiply, so no NaN leaves an untaken branch.
    `has_closures` says that the branches are Python functions, which may read other tensors than their inputs.
    """
    index = checks.clamped(index, len(branches))
    for number, (branch, given) in enumerate(zip(branches, inputs, strict=True)):
        is_taken = index == number
        shield = Closures(is_taken) if has_closures and torch.is_grad_enabled() else contextlib.nullcontext()
        copies = [gated(is_taken, value) if isinstance(value, Tensor) else value for value in given]
        with shield:
            result = branch(*copies)
        leaves, spec = pytree.tree_flatten(result)
        if number == 0:
            chosen, first_spec = leaves, spec
            continue
        if spec != first_spec:
            raise RuntimeError(unmatched_spec("switch", number))
        for position, (leaf, first) in enumerate(zip(leaves, chosen, strict=True)):
            checks.same_kind(number, position, leaf, first)
            is_tensor = isinstance(leaf, Tensor)
            if leaf.shape != first.shape if is_tensor else leaf != first:
                given, expected = (list(value.shape) if is_tensor else value for value in (leaf, first))
                raise RuntimeError(
                    f"switch: inside vmap or another transform, branches must agree in sizes and in values that are "
                    f"not tensors; result {position} of branch{number} has {given}, expected {expected}"
                )
            if is_tensor:
                chosen[position] = where(is_taken, leaf, first)
    return pytree.tree_unflatten(chosen, first_spec)
