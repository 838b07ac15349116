"""The one way in which a kernel is started."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
import triton
from triton._C.libtriton import native_specialize_impl  # What Triton's own launcher asks of each argument.

INTERPRETED: bool = triton.knobs.runtime.interpret
VECTOR_BYTES = 16  # The widest access of a thread.
SECTOR_BYTES = 32  # The least that memory moves.

_driver, _runtime = triton.runtime.driver, triton.knobs.runtime


class Launcher:
    """Starts `kernel` with these constants and launch options, on the device of its first argument.

    Triton's own launcher takes 20 µs to find a compiled kernel. This one keeps those that it has found, by all that
    Triton tells them apart by: the arguments' types, the widths of integers, and what is 1 or a multiple of 16. A
    profiler that has hooked Triton's launches gets them from Triton's launcher.
    """

    def __init__(self, kernel: Any, **constants: Any) -> None:
        self._kernel, self._constants = kernel, constants
        self._kept: dict[Hashable, tuple[Any, ...]] = {}

    def __call__(self, programs: int, /, *args: Any, **constants: Any) -> None:
        """`args` are all parameters that are not `constexpr`. Grids have one axis, as the others stop at 65,535."""
        if programs == 0:
            return
        if INTERPRETED:
            with np.errstate(all="ignore"):  # The interpreter computes with numpy, which warns of each inf and NaN.
                self._kernel[(programs,)](*args, **self._constants, **constants)
            return
        driver, device = _driver.active, args[0].get_device()
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):
                self(programs, *args, **constants)
            return
        key = (driver, device, native_specialize_impl(_backend(driver), args, False, True, True), *constants.items())
        if (kept := self._kept.get(key)) is not None and not getattr(_runtime.launch_enter_hook, "calls", True):
            run, handles, tail = kept
            run(programs, 1, 1, driver.get_current_stream(device), *handles, *args, *tail)
            return
        constants |= self._constants
        compiled = self._kernel[(programs,)](*args, **{name: _wrapped(value) for name, value in constants.items()})
        tail = [constants.get(each.name, each.default) for each in self._kernel.params if each.is_constexpr]
        self._kept[key] = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None), tail


def _wrapped(constant: Any) -> Any:
    """Triton 3.6 cannot pass the plain values of a constant tuple on to another function."""
    return tuple(map(triton.language.constexpr, constant)) if type(constant) is tuple else constant


@functools.cache
def _backend(driver: Any) -> Any:
    return triton.compiler.make_backend(driver.get_current_target())


def warp_size() -> int:
    """Threads in a warp of the GPU that kernels are compiled for: 32, or 64 on AMD's data-centre parts."""
    return 32 if INTERPRETED else _backend(_driver.active).target.warp_size


def all_registers() -> dict[str, int]:
    """The launch options under which ptxas never spills a few registers to fit one more block on a multiprocessor."""
    return {} if INTERPRETED or _backend(_driver.active).target.backend != "cuda" else {"maxnreg": 255}


# Triton's own `cdiv` and `next_power_of_2` go through its constexpr machinery, at microseconds a call.
def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    """The least power of two that is at least `size`, and at least 1."""
    return 1 << max(size - 1, 0).bit_length()
