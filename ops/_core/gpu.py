"""The bridge to the GPU kernels: `ops._triton_kernels` once installed, `triton_kernels` in a bare checkout."""

import importlib
import importlib.util
from types import ModuleType

_ROOT = "ops._triton_kernels" if importlib.util.find_spec("ops._triton_kernels") else "triton_kernels"


def load(name: str) -> ModuleType:
    """Imports a module of the kernels by its path below their root, such as `"segments.reduce"`."""
    return importlib.import_module(f"{_ROOT}.{name}")
