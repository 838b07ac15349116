"""DTensors cross the border of a compiled branch as their local shards, since torch's control flow takes no subclass.

Anything else passes through these functions as it is.
"""

import sys
from collections.abc import Sequence
from typing import Any


def _module(value: Any) -> Any:
    """`torch.distributed.tensor` if `value` is a DTensor. It is slow to import, and whoever has one has imported it."""
    module = sys.modules.get("torch.distributed.tensor")
    return module if module is not None and isinstance(value, module.DTensor) else None


def is_sharded(value: Any) -> bool:
    return _module(value) is not None


def _without_partial(module: Any, placements: Sequence[Any]) -> list[Any]:
    """Also the placements of a gradient: each term of a sum gets all of it."""
    return [module.Replicate() if placement.is_partial() else placement for placement in placements]


def whole(value: Any) -> Any:
    return value.full_tensor() if is_sharded(value) else value


def local(value: Any, placements: Sequence[Any] | None = None) -> Any:
    if (module := _module(value)) is None:
        return value
    if placements is not None:
        value = value.redistribute(placements=placements)
    return value.to_local(grad_placements=_without_partial(module, value.placements))


def like(shard: Any, model: Any, placements: Sequence[Any] | None = None) -> Any:
    """Undoes `local(model, placements)`."""
    if (module := _module(model)) is None:
        return shard
    placements = placements or model.placements
    strides = model.stride() if not shard.is_contiguous() else _contiguous_strides(model.shape)
    value = module.DTensor.from_local(shard, model.device_mesh, placements, shape=model.shape, stride=strides)
    if value.requires_grad:
        value.register_hook(lambda grad: grad.redistribute(placements=_without_partial(module, placements)))
    return value


def _contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for size in reversed(shape):
        strides.append(strides[-1] * size)
    return tuple(reversed(strides[:-1]))


def common_placements(results: Sequence[Any]) -> list[Any] | None:
    """Where to put a result that the branches place differently: as the first does. `None` if they agree."""
    module = _module(results[0])
    if module is None or all(result.placements == results[0].placements for result in results):
        return None
    return _without_partial(module, results[0].placements)
