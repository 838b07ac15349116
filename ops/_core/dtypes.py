"""The groups of dtypes that the ops take, and what they compute in."""

import torch

from .._torch_private.dispatcher import is_autocasting

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
E8M0 = torch.float8_e8m0fnu  # An exponent alone: `2 ** (byte - 127)`, and NaN for 255.
SCALES = (*FLOATS, E8M0)
COMPLEX = (torch.complex64, torch.complex128)
INEXACT = (*FLOATS, *COMPLEX)
INDICES = (torch.int64, torch.int32)
INTEGERS = (*INDICES, torch.int16, torch.int8, torch.uint8)
CHOICES = (*INTEGERS, torch.uint64, torch.uint32, torch.uint16, torch.bool)  # Of an index that chooses branches.

_WIDE = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype that `dtype` accumulates in."""
    return torch.float32 if dtype == E8M0 else _WIDE.get(dtype, dtype)


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits in a dtype that every device can copy, which float8 is not."""
    return tensor.view(INTEGER_OF_SIZE[tensor.element_size()])


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """That of the autocast that is on for the tensor's device, if one is."""
    if not (is_autocasting() or tensor.is_mps):  # A tenth of the time of asking by name, but it overlooks MPS.
        return None
    if tensor.is_meta or not torch.is_autocast_enabled(device := tensor.device.type):
        return None
    return torch.get_autocast_dtype(device)


def stops_cat(tensor: torch.Tensor) -> bool:
    """Autocast's `cat` and `stack` refuse the 16-bit float that is not autocast's own. It passes them as float32, since
    autocast cannot be switched off for a backward, nor inside a batching rule."""
    return tensor.dtype in _WIDE and autocast_dtype(tensor) not in (None, tensor.dtype)


def joined(tensors: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """`torch.cat` of one dtype, under any autocast."""
    if stops_cat(tensors[0]):
        return torch.cat([tensor.float() for tensor in tensors], dim).to(tensors[0].dtype)
    return torch.cat(tensors, dim)
