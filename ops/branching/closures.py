"""Under `vmap` every branch runs on every element. This keeps the untaken ones out of the gradients of closures.

The gradient of a tensor that all elements share is a sum over them, in which an untaken one adds 0 × NaN.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._torch_private.tensors import (
    is_batched,
    is_recorded_since,
    next_node_number,
    pytree,
    transform_level,
    unwrappings,
)

# Linear in each float argument, and with weights that may be too large to copy for each element.
_PRODUCTS = {
    *(functional.linear, functional.bilinear, functional.embedding, torch.einsum, Tensor.__getitem__),
    *(getattr(torch, f"conv{kind}{rank}d") for kind in ("", "_transpose") for rank in (1, 2, 3)),
    *(
        getattr(owner, name)
        for owner in (torch, Tensor)
        for name in ("matmul", "mm", "bmm", "mv", "addmm", "index_select")
    ),
    *(Tensor.__matmul__, Tensor.__rmatmul__),
}
_VIEWS = {getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "real", "imag")}


def where(condition: Tensor, chosen: Tensor, otherwise: Any) -> Tensor:
    return torch.where(condition.to(chosen.device), chosen, otherwise)


def gated(is_taken: Tensor, tensor: Tensor) -> Tensor:
    """A copy that passes gradients only where `is_taken`. That of `where` selects, and does not multiply."""
    return where(is_taken, tensor, tensor.detach())


class Closures(TorchFunctionMode):
    """Gates each tensor that a branch reads from outside, and each shared one where it meets the elements.

    What is computed after this is made counts as the branch's own. It is never replaced, so that edits reach it.
    """

    def __init__(self, is_taken: Tensor) -> None:
        super().__init__()
        self._is_taken = is_taken
        self._is_ever_taken = unwrappings(is_taken)[-1].any()
        self._level = transform_level()
        self._start = next_node_number()
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # By id, a tensor and what the branch reads in its place.

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__" and function not in _VIEWS:  # As `shape` and `grad`.
            return function(*args)
        leaves, spec = pytree.tree_flatten((args, kwargs or {}))

        def call(values: Sequence[Any]) -> Any:
            args, kwargs = pytree.tree_unflatten(values, spec)
            return function(*args, **kwargs)

        leaves = [self._read(leaf) if self._needs_gate(leaf) else leaf for leaf in leaves]
        varies = [isinstance(leaf, Tensor) and self._varies(leaf) for leaf in leaves]
        is_shared = [not own and self._needs_gate(leaf) for leaf, own in zip(leaves, varies, strict=True)]
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            is_shared[:1] = [False]  # A copy would take the write, which `vmap` refuses for a shared tensor.
        if not (any(varies) and any(is_shared)):
            return call(leaves)
        if function in _PRODUCTS:  # Untaken elements keep their values, but are zeros to the backward.
            zeroed = [self._zeroed(leaf) if own else leaf for leaf, own in zip(leaves, varies, strict=True)]
            return where(self._is_taken, call(zeroed), call(leaves).detach())
        pairs = zip(leaves, is_shared, strict=True)
        return call([gated(self._is_taken, leaf) if shared else leaf for leaf, shared in pairs])

    def _varies(self, tensor: Tensor) -> bool:
        """Whether the elements have one each. A `vmap` inside the branch may map over a tensor that they share."""
        return is_batched(next(each for each in unwrappings(tensor) if transform_level(each) <= self._level))

    def _needs_gate(self, value: Any) -> bool:
        """What a transform inside the branch differentiates must stay the tensor that it is."""
        if not (isinstance(value, Tensor) and value.layout == torch.strided and torch.is_grad_enabled()):
            return False
        levels = [transform_level(each) for each in unwrappings(value) if each.requires_grad]
        return bool(levels) and max(levels) <= self._level

    def _read(self, tensor: Tensor) -> Tensor:
        if is_recorded_since(tensor, self._start):
            return tensor
        if id(tensor) not in self._copies:
            copy = gated(self._is_taken if self._varies(tensor) else self._is_ever_taken, tensor)
            self._copies[id(tensor)] = (tensor, copy)
        return self._copies[id(tensor)][1]

    def _zeroed(self, tensor: Tensor) -> Tensor:
        return where(self._is_taken, tensor, 0) if tensor.is_floating_point() or tensor.is_complex() else tensor
