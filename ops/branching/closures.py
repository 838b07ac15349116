"""Under `vmap` every branch runs on every element. This keeps the untaken ones out of the gradients of closures.

The gradient of a tensor that all elements share is a sum over them, in which an untaken one adds 0 × NaN.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._torch_private.tensors import is_batched, pytree, transform_level, unwrappings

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
    """Gates each tensor that a branch reads from outside, and each shared one where it meets the elements."""

    def __init__(self, is_taken: Tensor, inputs: Sequence[Any]) -> None:
        super().__init__()
        self._is_taken = is_taken
        self._is_ever_taken = unwrappings(is_taken)[-1].any()
        self._level = transform_level()
        # By id, a tensor and what the branch reads in its place. One that it has made stands for itself.
        self._known = {id(value): (value, value) for value in inputs}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", None) == "__get__" and function not in _VIEWS:  # As `shape` and `grad`.
            return function(*args)
        leaves, spec = pytree.tree_flatten((args, kwargs or {}))

        def call(values: Sequence[Any]) -> Any:
            args, kwargs = pytree.tree_unflatten(values, spec)
            return function(*args, **kwargs)

        leaves = [self._read(leaf) if self._needs_gate(leaf) else leaf for leaf in leaves]
        varies = [isinstance(leaf, Tensor) and is_batched(leaf) for leaf in leaves]
        is_shared = [not own and self._needs_gate(leaf) for leaf, own in zip(leaves, varies, strict=True)]
        if not (any(varies) and any(is_shared)):
            result = call(leaves)
        elif function in _PRODUCTS:  # Untaken elements keep their values, but are zeros to the backward.
            zeroed = [self._zeroed(leaf) if own else leaf for leaf, own in zip(leaves, varies, strict=True)]
            result = where(self._is_taken, call(zeroed), call(leaves).detach())
        else:
            pairs = zip(leaves, is_shared, strict=True)
            result = call([gated(self._is_taken, leaf) if shared else leaf for leaf, shared in pairs])
        for leaf in pytree.tree_leaves(result):
            if self._needs_gate(leaf):
                self._known.setdefault(id(leaf), (leaf, leaf))
        return result

    def _needs_gate(self, value: Any) -> bool:
        """What a transform inside the branch differentiates must stay the tensor that it is."""
        if not (isinstance(value, Tensor) and value.layout == torch.strided and torch.is_grad_enabled()):
            return False
        levels = [transform_level(each) for each in unwrappings(value) if each.requires_grad]
        return bool(levels) and max(levels) <= self._level

    def _read(self, tensor: Tensor) -> Tensor:
        if transform_level(tensor) > self._level:  # It was made inside the branch.
            return tensor
        if id(tensor) not in self._known:
            copy = gated(self._is_taken if is_batched(tensor) else self._is_ever_taken, tensor)
            self._known |= {id(tensor): (tensor, copy), id(copy): (copy, copy)}
        return self._known[id(tensor)][1]

    def _zeroed(self, tensor: Tensor) -> Tensor:
        return where(self._is_taken, tensor, 0) if tensor.is_floating_point() or tensor.is_complex() else tensor
