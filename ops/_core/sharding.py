"""Gives an op its sharding rule when it first meets a DTensor, and supplies three ops that DTensor lacks.

`torch.distributed.tensor` is slow to import, so `import ops` cannot register the rules. Instead each op has a kernel
for the `Python` dispatch key, which a call reaches only on its way to a tensor subclass or a mode. Plain tensors never
get there, and DTensors always do: also compiled, and under `inference_mode`.
"""

import functools
import importlib
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from .._torch_private import dispatcher

_lock = threading.Lock()


def is_sharded(value: Any) -> bool:
    """Whether `value` is a DTensor. Whoever has one has imported its module, which another thread may be midway in."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def register_on_first_use(
    library: torch.library.Library, op: Any, declare: Any, fake: Callable[..., Any], family: str, rule_name: str
) -> None:
    to_subclass: Any = torch.library.get_kernel(op, "Python")
    registered: set[type] = set()

    def register(cls: type) -> None:
        from .sharded_call import dispatch

        rule = getattr(importlib.import_module(f"{family}.sharding"), rule_name)
        with _lock:
            if cls not in registered:
                torch.library.register_torch_dispatch(
                    op, cls, functools.partial(dispatch, declare, fake, rule), lib=library
                )
                registered.add(cls)

    def kernel(keys: Any, *args: Any) -> Any:
        for arg in args:
            for value in arg if type(arg) is list else (arg,):
                if type(value) not in registered and is_sharded(value):
                    register(type(value))
        return to_subclass.call_boxed(keys, *args)

    dispatcher.hide_from_dynamo(kernel)
    library.impl(op, kernel, "Python", with_keyset=True)


def replicated_like(tensor: torch.Tensor, other: Any) -> torch.Tensor:
    """A tensor that all ranks hold whole, such as bounds, in a form that torch's ops can combine with `other`."""
    return type(other).from_local(tensor, other.device_mesh) if is_sharded(other) and not is_sharded(tensor) else tensor


def unflatten(tensor: torch.Tensor, dim: int, sizes: tuple[int, int]) -> torch.Tensor:
    """`Tensor.unflatten`. A DTensor is gathered along `dim` first, unless the ranks share `sizes[0]` evenly."""
    if is_sharded(tensor) and (sizes[0] == 0 or sizes[0] % tensor.device_mesh.size()):  # type: ignore[attr-defined]
        tensor = _whole_along(tensor, dim)
    # `jacobian(vectorize=True)` has no batching rule for `unflatten` itself.
    return tensor.reshape(*tensor.shape[:dim], *sizes, *tensor.shape[dim + 1 :])


def unfold(tensor: torch.Tensor, dim: int, size: int, step: int) -> torch.Tensor:
    """`Tensor.unfold`. A DTensor is gathered along `dim` first."""
    if not is_sharded(tensor):
        return tensor.unfold(dim, size, step)
    whole = _whole_along(tensor, dim, keep_partial=False)
    shape = [*whole.shape, size]
    strides = [*whole.stride(), whole.stride(dim)]
    shape[dim] = (shape[dim] - size) // step + 1
    strides[dim] = strides[dim] * step
    shard = whole.to_local().unfold(dim, size, step)
    return type(whole).from_local(shard, whole.device_mesh, whole.placements, shape=tuple(shape), stride=tuple(strides))


def repeat_interleave(tensor: torch.Tensor, repeats: int, dim: int) -> torch.Tensor:
    """`Tensor.repeat_interleave`. A DTensor is gathered along `dim` first."""
    return (_whole_along(tensor, dim) if is_sharded(tensor) else tensor).repeat_interleave(repeats, dim)


def _whole_along(tensor: Any, dim: int, keep_partial: bool = True) -> Any:
    from torch.distributed.tensor import Replicate

    placements = [
        one if (one.is_shard() and not one.is_shard(dim)) or (keep_partial and one.is_partial()) else Replicate()
        for one in tensor.placements
    ]
    if tensor.is_floating_point() and tensor.itemsize == 1:  # gloo has no float8.
        return tensor.view(torch.uint8).redistribute(placements=placements).view(tensor.dtype)
    return tensor.redistribute(placements=placements)
