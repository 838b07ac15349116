"""The private parts of DTensor that the sharding rules rely on.

A rule runs below autograd, where the public `from_local`, `to_local` and `redistribute`, which are autograd functions,
have no place. These are what they call.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._redistribute import redistribute_local_tensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset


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
    return redistribute_local_tensor(tensor._local_tensor, current, wanted)


def span(shape: Sequence[int], dim: int, mesh: DeviceMesh, placements: Sequence[Placement]) -> tuple[int, int]:
    """Where this rank's shard starts along `dim`, and its length."""
    lengths, starts = compute_local_shape_and_global_offset(torch.Size(shape), mesh, placements)
    return starts[dim], lengths[dim]


def hollow(tensor: DTensor) -> DTensor:
    """A DTensor that is laid out as `tensor` is, but holds one element."""
    shard = tensor._local_tensor
    return DTensor(shard.new_empty(()).expand(shard.shape), tensor._spec, requires_grad=False)
