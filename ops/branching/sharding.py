"""DTensors cross the border of a compiled branch as their local shards, since torch's control flow takes no subclass.

Anything else passes through these functions as it is.
"""

from collections.abc import Sequence
from typing import Any

from .._core.sharding import is_sharded
from .._torch_private.tensors import contiguous_strides


def _without_partial(placements: Sequence[Any]) -> list[Any]:
    """Also the placements of a gradient: each term of a sum gets all of it."""
    from torch.distributed.tensor import Replicate  # Slow to import, but whoever has a DTensor has done so.

    return [Replicate() if placement.is_partial() else placement for placement in placements]


def whole(value: Any) -> Any:
    return value.full_tensor() if is_sharded(value) else value


def local(value: Any, placements: Sequence[Any] | None = None) -> Any:
    if not is_sharded(value):
        return value
    if placements is not None:
        value = value.redistribute(placements=placements)
    return value.to_local(grad_placements=_without_partial(value.placements))


def like(shard: Any, model: Any, placements: Sequence[Any] | None = None) -> Any:
    """Undoes `local(model, placements)`."""
    if not is_sharded(model):
        return shard
    placements = placements or model.placements
    strides = model.stride() if not shard.is_contiguous() else contiguous_strides(model.shape)
    value = type(model).from_local(shard, model.device_mesh, placements, shape=model.shape, stride=strides)
    if value.requires_grad:
        value.register_hook(lambda grad: grad.redistribute(placements=_without_partial(placements)))
    return value


def common_placements(results: Sequence[Any]) -> list[Any] | None:
    """Where to put a result that the branches place differently: as the first does. `None` if they agree."""
    if not is_sharded(results[0]) or all(result.placements == results[0].placements for result in results):
        return None
    return _without_partial(results[0].placements)
