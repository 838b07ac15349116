"""Compiles CPU kernels with numba, once for each combination of argument types, and keeps the code on disk."""

from collections.abc import Callable, Hashable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from .._core.startup import undisturbed
from . import cache
from .link_only import LinkOnly
from .pointer import Pointer

# No reference counting, no Python exceptions from arithmetic, and no wrapper that nobody calls.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_INNER_OPTIONS = {**_OPTIONS, "no_cpython_wrapper": True, "pipeline_class": LinkOnly}


def processor_has(feature: str) -> bool:
    """Whether kernels are compiled for an instruction set, by LLVM's name for it. Cached code is kept apart by it."""
    return f"+{feature}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def inline(function: Callable[..., Any]) -> Any:
    """A function that only kernels call. LLVM inlines it."""
    return numba.njit(function, forceinline=True, **_INNER_OPTIONS)


def outline(function: Callable[..., Any]) -> Any:
    """As `inline`, for a large function with several callers, which is then compiled once."""
    return numba.njit(function, **_INNER_OPTIONS)


@intrinsic
def keep_small(typing: Any) -> Any:
    """Has LLVM neither copy the `outline` function that calls this nor unroll its loops, which saves compile time."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.function.attributes.discard("alwaysinline")  # numba hands it down from an `inline` caller.
        for attribute in ("noinline", "optsize"):
            builder.function.attributes.add(attribute)

    return types.none(), generate


@intrinsic
def keep_rolled(typing: Any) -> Any:
    """Keeps LLVM from unrolling the loop that calls this. In a short one, the odd steps cost unforeseeable branches."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        nothing = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
        builder.call(nothing, [], attrs=("convergent", "nounwind", "readnone"))

    return types.none(), generate


class kernel(dict[Hashable, Callable[..., Any]]):
    """A function that Python calls and that runs without the GIL.

    It takes tensors, which it sees as `Pointer`s, ints, floats, bools, `None`, `Strategy`s and tuples of these. Unlike
    numpy views, pointers cost nothing to make and exist for every dtype. The caller answers for contiguity and sizes.
    `kernel[key](*args)`, with a `key` that tells the types of all arguments, goes straight to the compiled code.
    """

    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        """For arguments whose tuples hold only ints."""
        key: list[Any] = [len(arg) if type(arg) is tuple else getattr(arg, "dtype", type(arg)) for arg in args]
        return self[tuple(key)](*args)

    def __missing__(self, key: Hashable) -> Callable[..., Any]:
        return lambda *args: self.setdefault(key, _compile(self._function, tuple(map(_numba_type, args))))(*args)


def _numba_type(arg: Any) -> types.Type:
    if type(arg) is tuple:
        return types.BaseTuple.from_types([_numba_type(item) for item in arg])
    if isinstance(arg, torch.Tensor):
        return Pointer(str(arg.dtype).removeprefix("torch."))
    return types.int64 if type(arg) is int else numba.typeof(arg)


def _compile(function: Any, signature: tuple[types.Type, ...]) -> Callable[..., Any]:
    with undisturbed():
        try:
            return cache.compile_and_keep(function, signature, nogil=True, **_OPTIONS)
        except (RuntimeError, OSError):
            # No folder is writable, or the disk is full. A fault of the kernel itself raises again here.
            return numba.njit(function, nogil=True, **_OPTIONS).compile(signature)
