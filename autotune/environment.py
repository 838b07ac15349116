"""`env`: what a bug report needs to know of this machine and this installation."""

import importlib.metadata
import os
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from . import devices, gpus, settings

_PACKAGES = ("triton", "llvmlite", "numpy", "torch_geometric", "torch_scatter", "transformers", "peft", "accelerate")
_VARIABLES = ("TRITON_INTERPRET", "TRITON_CACHE_DIR", "ATEN_CPU_CAPABILITY", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")


def show(console: Console, library: Any) -> bool:
    found = [torch.device("cpu"), *(gpu.device for gpu in gpus.all_gpus())]
    variables = [name for name in sorted(os.environ) if name.startswith("FANOUT_") or name in _VARIABLES]
    sections: dict[str, Mapping[str, object]] = {
        "Versions": {
            "fanout-ops": library.VERSION,
            "python": platform.python_version(),
            "system": platform.platform(),
            "torch": torch.__version__,
            **{package: _version(package) for package in _PACKAGES},
        },
        "Processor": {"model": devices.processor(), "instructions": torch.backends.cpu.get_cpu_capability()},
        "Devices": {str(device): devices.name(device) for device in found},
        "Back ends": {str(device): _backend(library, device) for device in found},
        "Folders": {"package": Path(library.__file__).parent, "cache": _described(settings.cache_dir())},
        "Variables": {name: os.environ[name] for name in variables},
    }
    for title, facts in sections.items():
        console.print(title, style="bold")
        for name, value in facts.items():
            console.print(f"  {name}: {value}")
    return True


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _backend(library: Any, device: torch.device) -> str:
    """Why a compiler cannot serve comes as a warning."""
    try:
        return library.backend_for(device)
    except RuntimeError as error:
        return f"none: {error}"


def _described(folder: Path) -> str:
    if not folder.is_dir():
        return f"{folder} (absent)"
    return f"{folder} ({'writable' if os.access(folder, os.W_OK) else 'read-only'})"
