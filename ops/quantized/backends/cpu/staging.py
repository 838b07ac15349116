"""Reads small operands of any dtype and strides into float32, so that a kernel is compiled for none of these."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._core.dtypes import FLOATS, INTEGERS
from ...._cpu import simd
from ...._cpu.jit import inline, outline
from ...._cpu.pointer import pointer_to
from ...._cpu.vector import LANES

_DTYPES = (*FLOATS, *INTEGERS, torch.bool)
_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES)}
_FLOAT32, _BFLOAT16, _FLOAT16, _FLOAT64, _INT64, _INT32, _INT16, _INT8, _UINT8, _BOOL = range(len(_DTYPES))


def described(tensor: Tensor | None) -> tuple[int, ...]:
    """A tensor of four dimensions as `stage` takes it. `None` stands for zeros."""
    return (0,) * 6 if tensor is None else (tensor.data_ptr(), _NUMBERS[tensor.dtype], *tensor.stride())


@inline
def _copy_adjacent(target: Any, source: Any, count: int) -> None:
    for done in range(0, count, LANES):
        simd.store(target + done, simd.cast(simd.load(source + done, count - done), target), LANES)


@inline
def _read(address: int, dtype: int, place: int) -> Any:
    if dtype == _FLOAT32:
        return pointer_to(address, "float32")[place]
    if dtype == _BFLOAT16:
        return pointer_to(address, "bfloat16")[place]
    if dtype == _FLOAT16:
        return pointer_to(address, "float16")[place]
    if dtype == _INT8:
        return np.float32(pointer_to(address, "int8")[place])
    if dtype == _UINT8:
        return np.float32(pointer_to(address, "uint8")[place])
    if dtype == _BOOL:
        return np.float32(0 if pointer_to(address, "uint8")[place] else -np.inf)
    if dtype == _INT16:
        return np.float32(pointer_to(address, "int16")[place])
    if dtype == _INT32:
        return np.float32(pointer_to(address, "int32")[place])
    if dtype == _INT64:
        return np.float32(pointer_to(address, "int64")[place])
    return np.float32(pointer_to(address, "float64")[place])


@outline
def stage(target: Any, source: Any, place: Any, dim: int, first: int, count: int, block: int) -> None:
    """Reads `count` turns along `dim` from `first` on, where each element serves `block` of them.

    `place` holds the other indices, and a 0 at `dim`. Bools become what a mask adds. Whole vectors are written.
    """
    address, dtype, stride = source[0], source[1], source[2 + dim]
    start = place[0] * source[2] + place[1] * source[3] + place[2] * source[4] + place[3] * source[5]
    if not address:
        for done in range(0, count, LANES):
            simd.store(target + done, 0, LANES)
    elif block > 1:
        for turn in range(count):
            target[turn] = _read(address, dtype, start + (first + turn) // block * stride)
    elif stride == 1 and dtype == _FLOAT32:
        _copy_adjacent(target, pointer_to(address, "float32") + (start + first), count)
    elif stride == 1 and dtype == _BOOL:
        flags = pointer_to(address, "uint8") + (start + first)
        for done in range(0, count, LANES):
            is_seen = simd.load(flags + done, count - done) != 0
            simd.store(target + done, simd.where(is_seen, simd.cast(0, target), -np.inf), LANES)
    else:
        for turn in range(count):
            target[turn] = _read(address, dtype, start + (first + turn) * stride)
