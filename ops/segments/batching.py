"""The `vmap` rule of the segment ops: the mapped dimension becomes one more batch dimension."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def rule(name: str) -> Callable[..., Any]:
    """For an op whose arguments are tensors of one rank, then `offsets` and `axis`, then anything."""

    def batched(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        def in_front(tensor: torch.Tensor, dim: int | None) -> torch.Tensor:
            return tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

        count = next(place for place, arg in enumerate(args) if isinstance(arg, int)) - 1
        tensors: list[Any] = [
            arg if arg is None else in_front(arg, dim) for arg, dim in zip(args[:count], dims, strict=False)
        ]
        offsets, axis, *rest = args[count:]
        if dims[count] is not None or offsets.ndim > 1:
            offsets = in_front(offsets, dims[count])
            if offsets.ndim == 2:
                offsets = offsets[(slice(None), *[None] * axis)].expand(*tensors[0].shape[: axis + 1], -1)
        if dims[count] is not None and name == "segment_expand" and rest[0] is None:
            raise RuntimeError("segment_expand: under vmap over the bounds, give size, the number of rows")
        result = getattr(torch.ops.fanout, name)(*tensors, offsets, axis + 1, *rest)
        return result, (0,) * len(result) if isinstance(result, tuple) else 0

    return batched
