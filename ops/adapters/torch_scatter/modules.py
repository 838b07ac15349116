"""Modules under torch_scatter's names."""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor

_VERSION = "2.1.2"  # The one whose interface this is.
_COMPOSITE = ("composite", "composite.logsumexp", "composite.softmax", "composite.std")
_SUBMODULES = (*_COMPOSITE, "scatter", "segment_coo", "segment_csr", "utils")


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """The index `src` in the shape of `other`. A vector lies along `dim`, and any other lacks its last dimensions."""
    if src.dim() == 1:
        for _ in range(dim + other.dim() if dim < 0 else dim):
            src = src.unsqueeze(0)
    for _ in range(src.dim(), other.dim()):
        src = src.unsqueeze(-1)
    return src.expand(other.shape)


def module_of(name: str, functions: Mapping[str, Callable[..., Any]]) -> ModuleType:
    """Each module has all the functions."""
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
    vars(module).update(functions, broadcast=broadcast, __all__=list(functions), __version__=_VERSION)
    return module


def install(functions: Mapping[str, Callable[..., Any]]) -> None:
    """As in torch_scatter, a function hides the submodule of its name."""
    for name in ("torch_scatter", *[f"torch_scatter.{each}" for each in _SUBMODULES]):
        module = module_of(name, functions)
        sys.modules[name] = module
        parent, _, own = name.rpartition(".")
        if parent:
            vars(sys.modules[parent]).setdefault(own, module)
