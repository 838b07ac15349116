"""The bridge to the GPU kernels: `ops._triton_kernels` once installed, `triton_kernels` in a bare checkout."""

import importlib
import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from triton_kernels import attention, experts, graphs, launch, quantized, routing, segments  # noqa: F401
else:

    def __getattr__(name: str) -> ModuleType:
        if name.startswith("_"):
            raise AttributeError(name)
        root = "ops._triton_kernels" if importlib.util.find_spec("ops._triton_kernels") else "triton_kernels"
        return importlib.import_module(f"{root}.{name}")
