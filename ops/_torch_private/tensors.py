"""What torch has no public way to ask of a tensor, or to do with one."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards

# Pytrees have no public module that Dynamo, export and `torch.func` all share.
from torch.utils import _pytree as pytree

from .dispatcher import PLAIN_TENSORS, in_transform

# A device-side assertion, which needs no sync.
assert_on_device = torch._assert_async

# What Inductor's code allocates with: `(shape, strides, dtype)`. It takes a third of the time of `torch.empty`.
empty_strided_cpu = guards._empty_strided_cpu  # type: ignore[attr-defined]

# `torch.autograd.graph.increment_version` of a tuple of tensors, in half the time.
increment_versions = torch._C._increment_version

# The public ways to make a quantized tensor start from floats.
empty_per_tensor_quantized = torch._empty_affine_quantized
empty_per_channel_quantized = torch._empty_per_channel_affine_quantized


def mark_static_address(tensor: Tensor) -> None:
    """Lets a CUDA graph write to the tensor itself. Dynamo is slow to import, and has no public name for this."""
    from torch._dynamo import mark_static_address

    mark_static_address(tensor)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Those of `torch.empty(shape)`, also for symbolic sizes. torch's own function for this imports sympy."""
    strides: list[Any] = [1]
    for size in reversed(shape):
        strides.append(strides[-1] * (torch.sym_max(size, 1) if isinstance(size, torch.SymInt) else size or 1))
    return tuple(reversed(strides[:-1]))


UNMATCHED = "Unmatched output spec from torch.switch branches"  # Callers of PyTorch's own op match on this phrase.


def unmatched_spec(op: str, number: int) -> str:
    return f"{op}: {UNMATCHED}: branch{number} returns another pytree structure than branch0"


def name_for_export(named_tuple: type, name: str) -> None:
    """`torch.export.save` refuses a program that returns a named tuple without a registered name."""
    pytree._register_namedtuple(named_tuple, serialized_type_name=name)


# Splits a tensor that nothing else refers to into pieces that may be edited in place, as by `ReLU(inplace=True)`.
# Autograd forbids that for the views of `split`. This undocumented variant makes no views, but has no rule for `vmap`.
split_for_editing = torch.unsafe_split_with_sizes


def are_in_memory(values: Iterable[Any]) -> bool:
    """Whether all are plain dense tensors whose elements lie in their storages. It takes one frame for any number.

    Under a compiler, and for a subclass or a wrapper, it says no.
    """
    if torch.compiler.is_compiling():
        return False
    for value in values:
        if not isinstance(value, Tensor) or torch._C._dispatch_keys(value).raw_repr() not in PLAIN_TENSORS:
            return False
        strides = value.stride()
        last = value.storage_offset() + sum(map(operator.mul, value.shape, strides)) - sum(strides)
        if value.untyped_storage().nbytes() < (last + 1) * value.itemsize and value.numel():
            return False
    return True


def version_of(tensor: Tensor) -> int:
    """How often torch has edited it or any view of it in place."""
    return tensor._version


def is_batched(tensor: Tensor) -> bool:
    """Whether any enclosing `vmap` maps over it."""
    functorch = torch._C._functorch
    while not functorch.is_batchedtensor(tensor):
        if not functorch.is_functorch_wrapped_tensor(tensor):
            return False
        tensor = functorch.get_unwrapped(tensor)
    return True


def unwrappings(tensor: Tensor) -> list[Tensor]:
    """The tensor, and what each `torch.func` transform around it holds in its place. The last is a plain one."""
    tensors = [tensor]
    while torch._C._functorch.is_functorch_wrapped_tensor(tensors[-1]):
        tensors.append(torch._C._functorch.get_unwrapped(tensors[-1]))
    return tensors


def next_node_number() -> int:
    """The number that autograd gives to the next op that it records in this thread."""
    return torch._C._autograd._get_sequence_nr()


def grad_fns(tensor: Tensor) -> list[Any]:
    """Its node in plain autograd's graph, and in that of each `torch.func` transform."""
    return [each.grad_fn for each in unwrappings(tensor) if each.grad_fn is not None]


def is_recorded_since(node: Any, number: int) -> bool:
    """Whether it is that of an op which ran after `next_node_number` gave `number`. A leaf's node is no op's."""
    return not isinstance(node, torch._C._functions.AccumulateGrad) and node._sequence_nr() >= number  # type: ignore[attr-defined]


def transform_level(tensor: Tensor | None = None) -> int:
    """The depth of the innermost `torch.func` transform that wraps the tensor, or else of the one that is running."""
    functorch = torch._C._functorch
    return functorch.current_level() if tensor is None else functorch.maybe_get_level(tensor)


def is_traced_with_values(tensor: Tensor) -> bool:
    """Whether `make_fx` traces it in its "real" mode, where each size that is read becomes a constant."""
    if torch.compiler.is_compiling() or not is_traced(tensor):
        return False
    from torch._subclasses.fake_tensor import is_fake

    return not is_fake(tensor)


def is_traced(index: Any) -> bool:
    """Whether it is symbolic or fake, or a tracer is at work, so that reading its value would fail or be baked in."""
    if not isinstance(index, Tensor):
        return isinstance(index, torch.SymInt | torch.SymBool)
    if type(index) is Tensor and not torch._C._len_torch_dispatch_stack() and not in_transform():
        return False
    from torch._subclasses.fake_tensor import is_fake
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return is_fake(index) or get_proxy_mode() is not None
