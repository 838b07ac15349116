"""What the cache and the experts share: the name that transformers knows us by, and the scheme of their codes."""

from typing import Any

import torch

from ..._core import checks as _checks
from ...quantized import checks
from ...quantized.formats import WHOLE

NAME = "fanout"


def grouped(op: str, ndim: int, format: str, group_size: int | None, symmetric: bool) -> dict[str, Any]:
    """The checked arguments of `quantize` for groups along the last of `ndim` dimensions."""
    _checks.flag(op, "symmetric", symmetric)
    if group_size is not None:
        group_size = _checks.integer(op, "group_size", group_size)
        if group_size < 1:
            raise RuntimeError(f"{op}: group_size must be at least 1, got {group_size}")
    block_shape = (*(1,) * (ndim - 1), group_size or WHOLE)
    checks.scheme(op, ndim, symmetric, format, block_shape, torch.float32)
    return {"format": format, "block_shape": block_shape, "symmetric": symmetric}
