"""Allocation of results. It needs no numba."""

import ctypes
import mmap
from collections.abc import Sequence

import torch

_CPU = torch.device("cpu")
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
    tensor = torch.empty(shape, dtype=dtype, device=_CPU)
    if tensor.nbytes >= _HUGE_PAGE and _ADVICE is not None:
        address = tensor.data_ptr()
        skipped = -address % _HUGE_PAGE
        _madvise(address + skipped, (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE, _ADVICE)
    return tensor
