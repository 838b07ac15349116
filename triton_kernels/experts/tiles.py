"""Fits the tiles that a config asks for to a GEMM and to a GPU."""

from typing import NamedTuple

import torch

from ..launch import all_registers, power_of_two
from ..targets import LEAST_SIDE, Gpu, gpu_of


def precision(device: torch.device, allows_tf32: bool) -> str:
    return "tf32" if allows_tf32 and gpu_of(device).has_tf32 else "ieee"


class Tiles(NamedTuple):
    """A program accumulates `m` by `n` results, `k` products at a time."""

    m: int
    n: int
    k: int
    num_warps: int
    num_stages: int


class Operands(NamedTuple):
    """What is multiplied.

    Attributes:
        is_vectorized: Whether each access takes 16 bytes, or stands for as many elements.
        converted_bytes: If the second operand is converted on its way, the bytes that are loaded for an element of it.
    """

    itemsize: int
    precision: str
    is_vectorized: bool
    converted_bytes: int = 0


def fit(wanted: Tiles, sizes: tuple[int, int, int], operands: Operands, gpu: Gpu) -> Tiles:
    """The largest tiles within `wanted` that a GEMM of `sizes`, M by N by K, can use, and that `gpu` can hold.

    Configs are for aligned 16-bit floats on tensor cores. Wider floats take more registers, and so do the addresses of
    narrow accesses and an operand that is converted.
    """
    m, n, k, num_warps, num_stages = wanted
    itemsize, precision, is_vectorized, converted_bytes = operands
    is_plain = itemsize == 2 and is_vectorized and gpu.has_tensor_cores
    uses_fma = not gpu.has_tensor_cores or (itemsize > 2 and precision == "ieee")
    if converted_bytes or not (is_plain and gpu.holds_large_tiles):
        m = min(m, 128)
        n = min(n, 128)
    if converted_bytes and (uses_fma or not gpu.holds_large_tiles):
        n = min(n, 64)
    if not is_plain:
        m //= 2
        n //= 2
        k //= 2
    if itemsize > 2:
        num_warps = min(num_warps, 4)
    if uses_fma:  # Without tensor cores, all of a tile's K is held in registers.
        k = LEAST_SIDE
    m, n, k = (max(min(side, power_of_two(size)), LEAST_SIDE) for side, size in zip((m, n, k), sizes, strict=True))

    def shared_bytes() -> int:
        converted_tile = n * k * itemsize if converted_bytes else 0
        return num_stages * k * (m * itemsize + n * (converted_bytes or itemsize)) + converted_tile

    while shared_bytes() > gpu.shared_bytes:
        if num_stages > 2:
            num_stages -= 1
        else:
            k //= 2
    return Tiles(m, n, k, num_warps, num_stages)


def register_limit(tiles: Tiles, operands: Operands, gpu: Gpu, is_lean: bool) -> dict[str, int]:
    """Launch options. A kernel `is_lean` if it holds little but the accumulator.

    On Hopper the plain product of 128 by 128 then needs a few registers too many for two programs to share a
    multiprocessor, where each hides the other's prologue and epilogue. ptxas can spare those without spilling.
    """
    if tiles.n > 128:  # One program fills a multiprocessor. With a limit, even of all registers, sm_100 spills.
        return {}
    is_plain = is_lean and operands == Operands(2, "ieee", True)
    return {"maxnreg": 128} if is_plain and gpu.arch == 90 and tiles[:4] == (128, 128, 64, 8) else all_registers()
