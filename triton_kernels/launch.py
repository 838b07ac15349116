"""The one way in which a kernel is started."""

import functools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from triton._C.libtriton import native_specialize_impl  # What Triton's own launcher asks of each argument.

INTERPRETED: bool = triton.knobs.runtime.interpret
VECTOR_BYTES = 16  # The widest access of a thread.
SECTOR_BYTES = 32  # The least that memory moves.

_driver = triton.runtime.driver
_runtime = triton.knobs.runtime
_loading = threading.RLock()  # Two threads would compile one kernel twice, or launch it before it is loaded.


class _Loaded(NamedTuple):
    compiled: Any  # Its module is unloaded when the last reference to it goes, whoever holds the handles.
    run: Callable[..., None]
    handles: tuple[Any, ...]
    constants: tuple[Any, ...]
    takes_tuple: bool  # Whether `run` takes the kernel's arguments as one.


class Launcher:
    """Starts `kernel` with these constants and launch options, on the device of its first argument.

    Triton's own launcher takes 20 µs to find a compiled kernel. This one keeps those that it has found, by all that
    Triton tells them apart by: the arguments' types, the widths of integers, and what is 1 or a multiple of 16. A
    profiler that has hooked Triton's launches gets them from Triton's launcher.

    `drifting` is for arguments that change as a cache grows, where `do_not_specialize` cannot reach: inside tuples, or
    for some layouts alone. For such a parameter it has a function that gives what to compile for instead of the
    argument, through `any_size`, `any_stride` and `AnyAddress`.
    """

    def __init__(
        self, kernel: Any, drifting: Mapping[str, Callable[[Any], Any]] | None = None, /, **constants: Any
    ) -> None:
        self._kernel = kernel
        self._drifting = drifting or {}
        self._constants = constants
        self._kept: dict[Hashable, _Loaded] = {}

    def __call__(self, programs: int, /, *args: Any, **constants: Any) -> None:
        """`args` are all parameters that are not `constexpr`. Grids have one axis, as the others stop at 65,535."""
        if programs == 0:
            return
        if INTERPRETED:
            with np.errstate(all="ignore"):  # The interpreter computes with numpy, which warns of each inf and NaN.
                self._kernel[(programs,)](*args, **self._constants, **constants)
            return
        driver = _driver.active
        device = args[0].get_device()
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):
                self(programs, *args, **constants)
            return
        key = (driver, device, native_specialize_impl(_backend(driver), args, False, True, True), *constants.items())
        loaded = self._kept.get(key) or self._load(key, args, constants | self._constants)
        compiled, run, handles, tail, takes_tuple = loaded
        if getattr(_runtime.launch_enter_hook, "calls", True):
            compiled[programs, 1, 1](*args, *tail)
        elif takes_tuple:
            run(programs, 1, 1, driver.get_current_stream(device), *handles, args + tail)
        else:
            run(programs, 1, 1, driver.get_current_stream(device), *handles, *args, *tail)

    def _load(self, key: Hashable, args: Sequence[Any], constants: dict[str, Any]) -> _Loaded:
        """Compiles the kernel unless Triton has it, and loads it onto the device."""
        parameters = self._kernel.params
        general = [
            self._drifting[each.name](arg) if each.name in self._drifting and arg is not None else arg
            for each, arg in zip(parameters, args, strict=False)
        ]
        options = {name: _wrapped(value) for name, value in constants.items()}
        options.setdefault("enable_fp_fusion", True)  # Triton 3.9 warns unless it is told.
        tail = tuple(constants.get(each.name, each.default) for each in parameters if each.is_constexpr)
        with _loading:
            compiled = self._kernel.run(*general, grid=None, warmup=True, **options)
            return self._kept.setdefault(key, _loaded(compiled, tail))


def _loaded(compiled: Any, constants: tuple[Any, ...]) -> _Loaded:
    """Around its C function, NVIDIA's launcher looks for scratch memory at each call, which takes 5 µs.

    A kernel that needs none goes straight to that function, on the versions whose arguments are known to be these.
    """
    run = compiled.run  # Asking for it loads the module.
    described = (compiled.packed_metadata, None, None, None)  # Without metadata for hooks, and without hooks.
    is_known = type(run).__name__ == "CudaLauncher" and triton.__version__.startswith(("3.8.", "3.9."))
    if not is_known or run.global_scratch_size or run.profile_scratch_size or run.gsan_enabled:
        return _Loaded(compiled, run, (compiled.function, *described), constants, False)
    modes = (run.launch_cooperative_grid, run.launch_pdl)
    handles = (compiled.function, *modes, *described, None, None, run.arg_annotations, run.kernel_signature)
    return _Loaded(compiled, run.launch, handles, constants, True)


def any_size(size: int) -> int:
    """An integer as wide as `size`, of which Triton knows nothing else."""
    return 3 if size < 2**31 else 2**31 + 3


def any_stride(stride: int, is_aligned: bool = False) -> int:
    """An int64, of which Triton knows at most that it is a multiple of 16."""
    return 2**32 + (not (is_aligned and stride % 16 == 0))


class AnyAddress:
    """A pointer of whose alignment Triton knows nothing."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.dtype = tensor.dtype

    def data_ptr(self) -> int:
        return self.dtype.itemsize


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
