"""`switch` inside a `torch.func` transform, where there may be no single branch to run.

Every branch runs on every element, and `where` keeps each element's own result. The gradient of a tensor that all
elements share is a sum over them, in which an untaken one would add 0 × NaN, so what a branch reads is gated.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._torch_private.tensors import (
    grad_fns,
    is_batched,
    is_recorded_since,
    next_node_number,
    pytree,
    transform_level,
    unmatched_spec,
    unwrappings,
)
from . import checks

# Linear in each float argument, and with weights that may be too large to copy for each element.
_PRODUCTS = {
    *(functional.linear, functional.bilinear, functional.embedding, torch.einsum, Tensor.__getitem__),
    *(getattr(torch, f"conv{variant}{rank}d") for variant in ("", "_transpose") for rank in (1, 2, 3)),
    *(
        getattr(owner, name)
        for owner in (torch, Tensor)
        for name in ("matmul", "mm", "bmm", "mv", "addmm", "index_select")
    ),
    *(Tensor.__matmul__, Tensor.__rmatmul__),
}
_VIEWS = {getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "real", "imag")}


def run_all_and_select(
    index: Tensor, branches: Sequence[Callable[..., Any]], inputs: Sequence[Sequence[Any]], has_closures: bool = False
) -> Any:
    """Runs each branch on gated copies of its inputs, and keeps the results of the one that `index` names.

    `has_closures` says that the branches are Python functions, which may read other tensors than their inputs.
    """
    index = checks.clamped(index, len(branches))
    gates_closures = has_closures and torch.is_grad_enabled()
    for number, (branch, given) in enumerate(zip(branches, inputs, strict=True)):
        is_taken = index == number
        if gates_closures:
            result = _GatedClosures(is_taken).run(number, branch, given)
        else:
            result = branch(*[_gated(is_taken, value) if isinstance(value, Tensor) else value for value in given])
        leaves, spec = pytree.tree_flatten(result)
        if number == 0:
            selected = leaves
            first_spec = spec
            continue
        if spec != first_spec:
            raise RuntimeError(unmatched_spec("switch", number))
        for position, (leaf, first) in enumerate(zip(leaves, selected, strict=True)):
            checks.selectable(number, position, leaf, first)
            if isinstance(leaf, Tensor):
                selected[position] = _where(is_taken, leaf, first)
    return pytree.tree_unflatten(selected, first_spec)


def _where(condition: Tensor, chosen: Tensor, otherwise: Any) -> Tensor:
    return torch.where(condition.to(chosen.device), chosen, otherwise)


def _gated(is_taken: Tensor, tensor: Tensor) -> Tensor:
    """A copy that passes gradients only where `is_taken`: the backward of `where` selects, so it stops a NaN."""
    return _where(is_taken, tensor, tensor.detach())


def _refuse_nan(number: int, positions: list[int], grad_inputs: Sequence[Any], grad_outputs: Any) -> None:
    grads = [unwrappings(grad_inputs[position])[-1] for position in positions if grad_inputs[position] is not None]
    if any(grad.isnan().any() for grad in grads):
        raise RuntimeError(
            f"switch: under vmap, branch{number} gives a NaN gradient to a tensor that it reads in code which Python "
            "does not see, such as TorchScript. The NaN may be from an element that took another branch. Pass that "
            "tensor as an operand, or do not script the branch"
        )


class _GatedClosures(TorchFunctionMode):
    """Gates each tensor that a branch reads from outside, and each shared one where it meets the elements.

    What is computed after this is made counts as the branch's own. It is never replaced, so that edits reach it.
    """

    def __init__(self, is_taken: Tensor) -> None:
        super().__init__()
        self._is_taken = is_taken
        self._is_ever_taken = unwrappings(is_taken)[-1].any()
        self._level = transform_level()
        self._start = next_node_number()
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # By id, a tensor and the copy that the branch reads.
        self._gates: set[Any] = set()  # The nodes that made those copies, and those of the inputs.

    def run(self, number: int, branch: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        copies = [self._copy(self._is_taken, tensor) for tensor in inputs]
        with self:
            result = branch(*copies)
        self._guard_ungated_reads(number, [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)])
        return result

    def _guard_ungated_reads(self, number: int, results: Sequence[Tensor]) -> None:
        """TorchScript bypasses the mode. A gradient that leaves the branch by no gate is right unless it has a NaN."""
        nodes = [node for result in results for node in grad_fns(result) if is_recorded_since(node, self._start)]
        seen = set(self._gates)
        while nodes:
            node = nodes.pop()
            if node in seen:
                continue
            seen.add(node)
            inputs = {position: each for position, (each, _) in enumerate(node.next_functions) if each is not None}
            ungated = [position for position, each in inputs.items() if not is_recorded_since(each, self._start)]
            nodes += [each for position, each in inputs.items() if position not in ungated]
            if ungated:
                node.register_hook(functools.partial(_refuse_nan, number, ungated))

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
            return _where(self._is_taken, call(zeroed), call(leaves).detach())
        pairs = zip(leaves, is_shared, strict=True)
        return call([_gated(self._is_taken, leaf) if shared else leaf for leaf, shared in pairs])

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
        if any(is_recorded_since(node, self._start) for node in grad_fns(tensor)):
            return tensor
        if id(tensor) not in self._copies:
            copy = self._copy(self._is_taken if self._varies(tensor) else self._is_ever_taken, tensor)
            self._copies[id(tensor)] = (tensor, copy)
        return self._copies[id(tensor)][1]

    def _copy(self, is_taken: Tensor, tensor: Tensor) -> Tensor:
        copy = _gated(is_taken, tensor)
        self._gates.update(grad_fns(copy))
        return copy

    def _zeroed(self, tensor: Tensor) -> Tensor:
        return _where(self._is_taken, tensor, 0) if tensor.is_floating_point() or tensor.is_complex() else tensor
