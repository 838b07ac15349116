"""Converts small operands of any dtype and strides to float32, so that a kernel is compiled for none of these."""

from typing import Any, NamedTuple

import numpy as np
import torch

from ...._core.dtypes import INTEGERS, SCALES
from ...._cpu import simd
from ...._cpu.jit import inline, outline
from ...._cpu.pointer import pointer_to
from ...._cpu.simd import LANES

DTYPE_IDS = {dtype: number for number, dtype in enumerate((*SCALES, *INTEGERS, torch.bool))}
_ELEMENTS = tuple((number, str(dtype).removeprefix("torch.")) for dtype, number in DTYPE_IDS.items())
_BOOL = DTYPE_IDS[torch.bool]


class Strided(NamedTuple):
    """A tensor of four dimensions. An address of 0 stands for zeros."""

    address: int
    dtype: int  # One of `DTYPE_IDS`.
    strides: tuple[int, ...]


ZEROS = (0, 0, (0, 0, 0, 0))


@inline
def offset(tensor: Any, first: int, second: int, third: int, fourth: int) -> int:
    strides = tensor.strides
    return first * strides[0] + second * strides[1] + third * strides[2] + fourth * strides[3]


@inline
def _convert(target: Any, source: Any, stride: int, count: int) -> None:
    vectorized = count & -LANES if stride == 1 else 0
    for index in range(0, vectorized, LANES):
        simd.store(target + index, simd.cast(simd.load(source + index, LANES), target), LANES)
    for index in range(vectorized, count):
        target[index] = source[index * stride]


@outline
def stage(target: Any, address: int, dtype: int, start: int, stride: int, count: int) -> None:
    """Reads `count` elements. Bools become what a mask adds to a score, up to the end of a SIMD vector."""
    if not address:
        for index in range(0, count, LANES):
            simd.store(target + index, 0, LANES)
        return
    for number, element in _ELEMENTS:
        if dtype == number:
            _convert(target, pointer_to(address, element) + start, stride, count)
            break
    for index in range(0, count if dtype == _BOOL else 0, LANES):
        is_visible = simd.load(target + index, LANES) != 0
        simd.store(target + index, simd.where(is_visible, simd.cast(0, target), -np.inf), LANES)
