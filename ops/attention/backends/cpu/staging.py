"""Reads small operands of any dtype and strides into float32, so that a kernel is compiled for none of these."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._core.dtypes import FLOATS, INTEGERS
from ...._cpu import simd
from ...._cpu.jit import inline, outline
from ...._cpu.pointer import pointer_to
from ...._cpu.simd import LANES

_NUMBERS = {dtype: number for number, dtype in enumerate((*FLOATS, *INTEGERS, torch.bool))}
_FLOAT32, _BFLOAT16, _FLOAT16, _FLOAT64, _INT64, _INT32, _INT16, _INT8, _UINT8, _BOOL = _NUMBERS.values()


def described(tensor: Tensor | None) -> tuple[int, ...]:
    """A tensor of four dimensions as its address, dtype and strides. `None` stands for zeros."""
    return (0,) * 6 if tensor is None else (tensor.data_ptr(), _NUMBERS[tensor.dtype], *tensor.stride())


@inline
def offset(source: Any, first: int, second: int, third: int, fourth: int) -> int:
    return first * source[2] + second * source[3] + third * source[4] + fourth * source[5]


@inline
def _copy(target: Any, source: Any, stride: int, count: int) -> None:
    whole = count & -LANES if stride == 1 else 0
    for done in range(0, whole, LANES):
        simd.store(target + done, simd.cast(simd.load(source + done, LANES), target), LANES)
    for turn in range(whole, count):
        target[turn] = source[turn * stride]


@outline
def stage(target: Any, address: int, dtype: int, start: int, stride: int, count: int) -> None:
    """Reads `count` elements. Bools become what a mask adds to a score, up to a whole vector."""
    if not address:
        for done in range(0, count, LANES):
            simd.store(target + done, 0, LANES)
    elif dtype == _FLOAT32:
        _copy(target, pointer_to(address, "float32") + start, stride, count)
    elif dtype == _BFLOAT16:
        _copy(target, pointer_to(address, "bfloat16") + start, stride, count)
    elif dtype == _FLOAT16:
        _copy(target, pointer_to(address, "float16") + start, stride, count)
    elif dtype == _FLOAT64:
        _copy(target, pointer_to(address, "float64") + start, stride, count)
    elif dtype == _INT64:
        _copy(target, pointer_to(address, "int64") + start, stride, count)
    elif dtype == _INT32:
        _copy(target, pointer_to(address, "int32") + start, stride, count)
    elif dtype == _INT16:
        _copy(target, pointer_to(address, "int16") + start, stride, count)
    elif dtype == _INT8:
        _copy(target, pointer_to(address, "int8") + start, stride, count)
    else:
        _copy(target, pointer_to(address, "uint8") + start, stride, count)
        for done in range(0, count if dtype == _BOOL else 0, LANES):
            is_seen = simd.load(target + done, LANES) != 0
            simd.store(target + done, simd.where(is_seen, simd.cast(0, target), -np.inf), LANES)
