"""Which of a family's three back ends serves a call."""

import contextlib
import functools
import importlib
import linecache
import os
import shutil
import subprocess
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import torch

from autotune import Kernel, gpus, offline
from autotune.settings import Choice

from . import checks, gpu
from .startup import undisturbed

COMPILERS = {"triton": "triton", "cpu": "llvmlite"}

SETTING = Choice("FANOUT_BACKEND", ("auto", "triton", "cpu", "portable"))
forced: dict[object, str] = {}  # In order. Blocks in different threads need not end in it.


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Forces a back end inside a `with` block: `auto`, `triton`, `cpu` or `portable`.

    It holds for all threads, and wins over `FANOUT_BACKEND`.

    Raises:
        TypeError: `name` is not a string.
        RuntimeError: `name` is not one of the four.

    Example:
        >>> with ops.use_backend("portable"):
        ...     ops.segment_reduce(torch.ones(3), "sum", lengths=torch.tensor([1, 2]))
        tensor([1., 2.])
    """
    if not isinstance(name, str):
        raise checks.wrong_type("use_backend", "name", name, "a str")
    block = object()
    forced[block] = SETTING.parse(name, "use_backend")
    try:
        yield
    finally:
        del forced[block]


def backend_for(device: torch.device) -> str:
    """The name of the back end for a call on `device`."""
    name = (tuple(forced.values()) or (SETTING.get(),))[-1]
    device_gpu = gpus.gpu_of(device)
    is_gpu = device_gpu is not None
    if name == "auto":
        name = "triton" if is_gpu else "cpu" if device.type == "cpu" else "portable"
    elif name == "cpu" and (is_gpu or device.type != "cpu"):
        raise RuntimeError(f"the cpu back end needs tensors on the CPU, got {device}")
    elif name == "triton" and not is_gpu and is_installed("triton") and not _triton_takes(device):
        raise RuntimeError(
            f"the triton back end needs tensors on a GPU, or on the CPU with TRITON_INTERPRET=1; got {device}"
        )
    is_usable = name == "portable" or (is_installed(COMPILERS[name]) and (not is_gpu or _can_launch(device_gpu)))
    return name if is_usable else "portable"


def _triton_takes(device: torch.device) -> bool:
    return device.type == "cpu" and (offline.is_active() or gpu.launch.INTERPRETED)


@functools.cache
def _can_launch(device: gpus.Gpu) -> bool:
    """Whether Triton can build its launcher, which is C. If not, there is one warning."""
    import triton

    if gpu.launch.INTERPRETED:
        return True
    need = "Triton needs a C compiler and Python's headers to launch kernels on a GPU"
    # A launcher that Triton has built earlier is no proof, as 3.6 builds another for each kernel.
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if triton.knobs.build.impl is None and not any(map(shutil.which, compilers)):
        _warn_once(f"{need}, and finds no {' or '.join(compilers)}")
        return False
    try:
        with undisturbed():
            triton.runtime.driver.active  # noqa: B018
    except subprocess.CalledProcessError as error:
        _warn_once(f"{need}, and {error.cmd[0]} has failed")
        return False
    return True


def is_installed(compiler: str) -> bool:
    """Whether it can compile. If not, the first to ask gets a warning."""
    obstacle = _obstacle(compiler)
    if obstacle is not None:
        _warn_once(obstacle)
    return obstacle is None


@functools.cache
def _obstacle(compiler: str) -> str | None:
    with undisturbed():  # Around the `try`, so that it never catches what a signal's handler raises.
        try:
            importlib.import_module(compiler)
            if compiler == "llvmlite":
                return _obstacle_to_cpu_kernels(importlib.import_module("llvmlite.binding"))
        except Exception as error:
            return f"cannot import {compiler} ({error})"
    return None


def _obstacle_to_cpu_kernels(llvm: ModuleType) -> str | None:
    if llvm.llvm_version_info < (20,):  # Another package may have pinned it.
        return "llvmlite is older than 0.45"
    if not linecache.getlines(is_installed.__code__.co_filename, globals()):
        return "the CPU kernels are compiled from this package's source files, which are not installed"
    try:
        llvm.check_jit_execution()
    except OSError:
        return "the system forbids code that is made at run time"
    return None


@functools.cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(f"fanout-ops: {obstacle}; using slower plain-torch ops", stacklevel=2)


@functools.cache
def load(family: str, name: str) -> ModuleType:
    """One of a family's three back ends, which offer the same functions and are imported on first use."""
    with undisturbed():
        return importlib.import_module(f"{family}.backends.{'gpu' if name == 'triton' else name}")


def backend(family: str, device: torch.device) -> Any:
    return load(family, backend_for(device))


def tuned_by(compiler: Literal["triton", "llvmlite"], module: ModuleType) -> Callable[..., Kernel]:
    """`Kernel`, for the launchers whose code lies in the folder of `module`."""
    source = Path(str(module.__file__)).parent
    interpreted = compiler == "triton" and gpu.launch.INTERPRETED
    return functools.partial(Kernel, compiler=compiler, source=source, interpreted=interpreted)
