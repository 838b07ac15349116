"""DTensors enter and leave a compiled branch as their local shards, since torch's control flow takes no subclass.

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


def gathered(value: Any) -> Any:
    return value.full_tensor() if is_sharded(value) else value


def local(value: Any, placements: Sequence[Any] | None = None) -> Any:
    if not is_sharded(value):
        return value
    if placements is not None:
        value = value.redistribute(placements=placements)
    return value.to_local(grad_placements=_without_partial(value.placements))


def from_local_like(shard: Any, template: Any, placements: Sequence[Any] | None = None) -> Any:
    """Undoes `local(template, placements)`."""
    if not is_sharded(template):
        return shard
    placements = placements or template.placements
    strides = template.stride() if not shard.is_contiguous() else contiguous_strides(template.shape)
    value = type(template).from_local(shard, template.device_mesh, placements, shape=template.shape, stride=strides)
    if value.requires_grad:
        value.register_hook(lambda grad: grad.redistribute(placements=_without_partial(placements)))
    return value


def common_placements(results: Sequence[Any]) -> list[Any] | None:
    """For a result whose placements differ between the branches, those of the first. `None` if they agree."""
    if not is_sharded(results[0]) or all(result.placements == results[0].placements for result in results):
        return None
    return _without_partial(results[0].placements)
