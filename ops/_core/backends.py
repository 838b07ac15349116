"""Which of a family's three back ends serves a call."""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Iterator
from types import ModuleType

import torch

from autotune import offline
from autotune.settings import Choice

from . import checks as _checks
from . import gpu as _triton

_SETTING = Choice("FANOUT_BACKEND", ("auto", "triton", "cpu", "portable"))
_MODULES = {"triton": "gpu", "cpu": "cpu", "portable": "portable"}
_COMPILERS = {"triton": "triton", "cpu": "numba"}

_forced: list[tuple[object, str]] = []


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Forces a back end in the whole process, over `FANOUT_BACKEND`: `auto`, `triton`, `cpu` or `portable`.

    Raises:
        TypeError: `name` is not a string.
        RuntimeError: `name` is not one of the four.

    Example:
        >>> with ops.use_backend("portable"):
        ...     ops.segment_reduce(torch.ones(3), "sum", lengths=torch.tensor([1, 2]))
        tensor([1., 2.])
    """
    if not isinstance(name, str):
        raise _checks.wrong_type("use_backend", "name", name, "a str")
    entry = (object(), _SETTING.parse(name, "use_backend"))
    _forced.append(entry)
    try:
        yield
    finally:
        _forced.remove(entry)  # Not `pop`: blocks in different threads need not end in order.


def backend_for(tensor: torch.Tensor) -> str:
    """The name of the back end for a call on `tensor`."""
    innermost = _forced[-1:]
    name = innermost[0][1] if innermost else _SETTING.get()
    if name == "auto":
        name = "cpu" if tensor.is_cpu else "triton" if tensor.is_cuda else "portable"
    elif name == "cpu" and not tensor.is_cpu:
        raise RuntimeError(f"the cpu back end needs tensors on the CPU, got {tensor.device}")
    elif name == "triton" and not tensor.is_cuda and _is_installed("triton") and not _triton_takes(tensor):
        raise RuntimeError(
            f"the triton back end needs tensors on a GPU, or on the CPU with TRITON_INTERPRET=1; got {tensor.device}"
        )
    return name if name == "portable" or _is_installed(_COMPILERS[name]) else "portable"


def _triton_takes(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and (offline.is_active() or _triton.load("launch").INTERPRETED)


@functools.cache
def _is_installed(compiler: str) -> bool:
    try:
        importlib.import_module(compiler)
    except ImportError as error:
        warnings.warn(f"fanout-ops: cannot import {compiler} ({error}); using slower plain-torch ops", stacklevel=2)
        return False
    return True


class Backends:
    """A family's modules `gpu`, `cpu` and `portable`, which offer the same functions and are imported on first use."""

    def __init__(self, family: str) -> None:
        self._load = functools.cache(lambda name: importlib.import_module(f"{family}.backends.{_MODULES[name]}"))

    def __call__(self, tensor: torch.Tensor) -> ModuleType:
        return self._load(backend_for(tensor))
