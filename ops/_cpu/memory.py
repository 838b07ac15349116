"""Allocation of results. It needs no numba."""

import ctypes
import functools
import mmap
from collections.abc import Sequence

import torch

from .._torch_private.tensors import contiguous_strides, empty_strided_cpu

_HUGE_PAGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only.

if _ADVICE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """`torch.empty` on the CPU, backed by huge pages where it is large.

    Filling fresh memory costs several times more in 4 KiB page faults than in stores. The advice covers only huge
    pages that lie wholly inside the tensor, and a system that declines it loses nothing but the speed.
    """
    tensor = empty_strided_cpu(*_contiguous(tuple(shape)), dtype)
    if tensor.nbytes >= _HUGE_PAGE and _ADVICE is not None:
        address = tensor.data_ptr()
        skipped = -address % _HUGE_PAGE
        _madvise(address + skipped, (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE, _ADVICE)
    return tensor


@functools.lru_cache(maxsize=512)
def _contiguous(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return shape, contiguous_strides(shape)
