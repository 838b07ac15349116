"""Compiles Triton kernels for a GPU that is not there."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

_CUDA_TARGETS = [f"cuda:{number}" for number in (70, 75, 80, 86, 87, 89, 90, 100, 101, 103, 107, 110, 120, 121)]

_active = False


def is_active() -> bool:
    return _active


def check_target(target: str) -> str:
    """Raises `ValueError` unless `target` names a GPU. LLVM aborts the process for an unknown NVIDIA one."""
    if target not in _CUDA_TARGETS and not re.fullmatch(r"hip:gfx(9|1\d)\d[0-9a-f]", target):
        raise ValueError(f"expected an AMD name as in hip:gfx942, or one of {', '.join(_CUDA_TARGETS)}; got {target!r}")
    return target


class _Driver:
    """As much of a GPU driver as Triton asks for before it launches."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> str:
        return str(self._target)  # Triton only uses it as the key of a kernel's in-memory cache.

    def get_current_stream(self, device: str) -> None:
        return None


@contextlib.contextmanager
def compile_only(target: str) -> Iterator[list[Any]]:
    """Turns each Triton launch into a compilation for `target`, such as `cuda:90` or `hip:gfx942`.

    The real launcher runs on CPU tensors, so Triton sees the arguments and options that a GPU would give it. Nothing is
    launched, and the results of the ops are garbage. The list receives the compiled kernels.
    """
    global _active
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    backend, _, arch = check_target(target).partition(":")
    gpu = (
        GPUTarget("cuda", int(arch), 32)
        if backend == "cuda"
        else GPUTarget(backend, arch, 64 if arch.startswith("gfx9") else 32)
    )
    kernels: list[Any] = []
    run, active_driver = JITFunction.run, driver._active

    def compile_instead(function: Any, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        kernels.append(run(function, *args, warmup=True, **kwargs))
        return kernels[-1]

    JITFunction.run, driver._active, _active = compile_instead, _Driver(gpu), True
    try:
        yield kernels
    finally:
        JITFunction.run, driver._active, _active = run, active_driver, False
