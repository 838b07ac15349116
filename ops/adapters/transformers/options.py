"""What the adapters share: the name that transformers knows us by, the Hub's options, and the scheme of codes."""

from typing import Any

import torch

from ..._core import checks as _checks
from ...quantized import checks
from ...quantized.formats import WHOLE

NAME = "fanout"
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those of a `from_pretrained` that say where its files are, and so also hold for its config."""
    return {name: options[name] for name in _HUB_OPTIONS if name in options}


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
