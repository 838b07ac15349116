"""What the sharding rules need of DTensor.

A rule runs below autograd, where the public `from_local`, `to_local` and `redistribute`, which are autograd functions,
have no place. These are what they call.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._redistribute import redistribute_local_tensor


def _spec(whole: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensorSpec:
    return DTensorSpec(mesh, tuple(placements), TensorMeta(whole.shape, whole.stride(), whole.dtype))


def wrap(shard: Tensor, whole: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """A DTensor with the shape, strides and dtype of `whole`, whose values are not read."""
    return DTensor(shard, _spec(whole, mesh, placements), requires_grad=False)


def shard_of(tensor: DTensor, placements: Sequence[Placement]) -> Tensor:
    """This rank's part of `tensor` once it has `placements`, with the dimensions of the mesh in their usual order."""
    current = tensor._spec
    wanted = DTensorSpec(current.mesh, tuple(placements), current.tensor_meta)
    if (current.placements, current.shard_order) == (wanted.placements, wanted.shard_order):
        return tensor._local_tensor
    if tensor.is_floating_point() and tensor.itemsize == 1:  # gloo has no float8.
        return redistribute_local_tensor(tensor._local_tensor.view(torch.uint8), current, wanted).view(tensor.dtype)
    return redistribute_local_tensor(tensor._local_tensor, current, wanted)


def hollow(tensor: DTensor) -> DTensor:
    """A DTensor that is laid out as `tensor` is, but holds one element."""
    shard = tensor._local_tensor
    return DTensor(shard.new_empty(()).expand(shard.shape), tensor._spec, requires_grad=False)


def keep_compiled_code_to_this_rank() -> None:
    """Puts the rank into the key of the compiler's caches, if a trace is under way. The look-up follows the trace.

    A trace holds constants of its rank, such as the first row of its shard. The key of the AOTAutograd cache has none
    of them, so a rank would load the code of any other that shares its cache folder, and compute with the wrong rows.
    """
    if torch._guards.TracingContext.try_get() is None:
        return
    tag = f"[fanout-ops rank {torch.distributed.get_rank()}]"
    if tag not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += tag
