"""Registers every kernel and workload line. The autotune command imports this module by name, and no other of ours."""

import importlib
from pathlib import Path

from . import __version__ as VERSION
from ._core import backends
from ._core.backends import backend_for, use_backend

__all__ = ["PRESETS", "VERSION", "backend_for", "use_backend"]

PRESETS = Path(__file__).parent / "presets"

for _path in sorted(Path(__file__).parent.rglob("workloads.py")):
    _family = ".".join(_path.parent.relative_to(Path(__file__).parent.parent).parts)
    importlib.import_module(f"{_family}.workloads")
    for _name, _compiler in backends.COMPILERS.items():
        if backends.is_installed(_compiler):
            backends.load(_family, _name)
