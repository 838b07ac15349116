"""Stands in for the driver of a GPU that is not there, so that Triton compiles for it and launches on CPU tensors."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from .settings import outdate_launchers

_CUDA_TARGETS = [f"cuda:{number}" for number in (70, 75, 80, 86, 87, 89, 90, 100, 101, 103, 107, 110, 120, 121)]
_MULTIPROCESSORS = 3  # So few that the programs of a persistent kernel take several jobs.

Launcher = Callable[[Any, tuple[int, int, int], tuple[Any, ...]], None]
"""Takes Triton's `CompiledKernel`, the grid and all of the kernel's arguments."""

_launchers: list[Launcher] = []


def is_active() -> bool:
    return bool(_launchers)


def check_target(target: str) -> str:
    """Raises `ValueError` unless `target` names a GPU. LLVM aborts the process for an unknown NVIDIA one."""
    if target not in _CUDA_TARGETS and not re.fullmatch(r"hip:gfx(9|1\d)\d[0-9a-f]", target):
        raise ValueError(f"expected an AMD name as in hip:gfx942, or one of {', '.join(_CUDA_TARGETS)}; got {target!r}")
    return target


@functools.cache
class _Driver:
    """As much of a GPU driver as Triton asks for. It is its own `utils`, and there is one for each target."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._device = str(target)
        self.utils = self

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> str:
        return self._device  # Triton only uses it as the key of a kernel's in-memory cache.

    def get_current_stream(self, device: str) -> None:
        return None

    def get_device_properties(self, device: str) -> dict[str, float]:
        return {"max_shared_mem": math.inf, "multiprocessor_count": _MULTIPROCESSORS}

    def load_binary(self, *binary: Any) -> tuple[Any, ...]:
        """No module, which Triton would unload later through another driver; no function or usage; any threads."""
        return None, None, 0, 0, math.inf

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        """A kernel keeps what this returns, so that looks up the launcher of the day at each launch."""
        kernel = next(each for each in source.fn.device_caches[self._device][0].values() if each.src is source)
        kernel._init_handles = lambda: None  # Without a module, it would load itself again at each launch.
        return lambda *args: _launchers[-1](kernel, args[:3], args[9:])


@contextlib.contextmanager
def stand_in(target: str, launcher: Launcher) -> Iterator[None]:
    """Has Triton compile for `target`, such as `cuda:90` or `hip:gfx942`, and give each launch to `launcher`.

    All of Triton's own code runs, on CPU tensors, so it sees the arguments and options that a GPU would give it.
    """
    from triton import knobs
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    if knobs.runtime.interpret:
        raise RuntimeError("kernels that are defined under TRITON_INTERPRET cannot be compiled; unset it")
    backend, _, arch = check_target(target).partition(":")
    gpu = GPUTarget(backend, int(arch) if backend == "cuda" else arch, 64 if arch.startswith("gfx9") else 32)
    real = driver._active
    driver._active = _Driver(gpu)
    _launchers.append(launcher)
    outdate_launchers()
    try:
        yield
    finally:
        driver._active = real
        _launchers.pop()
        outdate_launchers()


@contextlib.contextmanager
def compile_only(target: str) -> Iterator[list[Any]]:
    """Launches nothing, so the results of the ops are garbage. The list receives the compiled kernels."""
    kernels: list[Any] = []
    with stand_in(target, lambda kernel, grid, arguments: kernels.append(kernel)):
        yield kernels
