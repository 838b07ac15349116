"""Registers every kernel and workload line. The autotune command imports this module by name, and no other of ours."""

import importlib.util
from pathlib import Path

from ._backend import _is_installed, use_backend

__all__ = ["PRESETS", "use_backend"]

PRESETS = Path(__file__).parent / "presets"

_FAMILIES = ("segments", "quantized", "branching")
_MODULES = {"workloads": None, "cpu": "numba", "gpu": "triton"}

for _family in _FAMILIES:
    for _module, _compiler in _MODULES.items():
        _name = f"{__package__}.{_family}.{_module}"
        if importlib.util.find_spec(_name) and (_compiler is None or _is_installed(_compiler)):
            importlib.import_module(_name)
