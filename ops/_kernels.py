"""Registers every kernel and workload line. The autotune command imports this module by name, and no other of ours."""

import importlib
from pathlib import Path

from ._core.backends import _is_installed, use_backend

__all__ = ["PRESETS", "use_backend"]

PRESETS = Path(__file__).parent / "presets"

_FAMILIES = ("segments", "quantized", "experts")
_MODULES = {
    "workloads": None,
    "backends.cpu": "numba",
    "backends.gpu": "triton",
}

for _family in _FAMILIES:
    for _module, _compiler in _MODULES.items():
        if _compiler is None or _is_installed(_compiler):
            importlib.import_module(f"{__package__}.{_family}.{_module}")
