"""Allocation of results."""

import ctypes
import mmap
from collections.abc import Callable

import torch

from .._torch_private.tensors import empty_strided_cpu

STREAM_BYTES = 24 << 20
"""A result so large would not stay in the caches, and is written with non-temporal stores by default."""

_HUGE_PAGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only.

if _ADVICE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _mincore = ctypes.CDLL(None).mincore
    _mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """`torch.empty` on the CPU, backed by huge pages where it is large.

    Filling fresh memory costs several times more in 4 KiB page faults than in stores. The advice covers only huge
    pages that lie wholly inside the tensor, and a system that declines it loses nothing but the speed.
    """
    strides: tuple[int, ...] = ()
    elements = 1
    for size in reversed(shape):
        strides = (elements, *strides)
        elements = elements * (size or 1)
    tensor = empty_strided_cpu(tuple(shape), strides, dtype)
    if elements >= _HUGE_PAGE // 16 and tensor.nbytes >= _HUGE_PAGE and _ADVICE is not None:
        address = tensor.data_ptr()
        skipped = -address % _HUGE_PAGE
        _madvise(address + skipped, (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE, _ADVICE)
    return tensor


def allocation_for(most_bytes: int) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """`empty` as `new(shape, contiguous_strides, dtype)`. For results below a huge page it is torch's, in C."""
    return empty_strided_cpu if most_bytes < _HUGE_PAGE else lambda shape, _, dtype: empty(shape, dtype)


def is_paged_in(tensor: torch.Tensor) -> bool:
    """Whether the middle of a result is. Only then do non-temporal stores pay: a new page is zeroed in cache."""
    middle = tensor.data_ptr() + tensor.nbytes // 2
    status = ctypes.create_string_buffer(1)
    return _ADVICE is not None and not _mincore(middle - middle % mmap.PAGESIZE, 1, status) and status.raw[0] & 1 == 1
