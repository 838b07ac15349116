"""Fits the tiles that a config asks for to a product and to a GPU."""

import functools
from typing import NamedTuple

import torch

from ..launch import all_registers, power_of_two
from ..targets import LEAST_SIDE, Gpu, gpu_of


def precision(device: torch.device, allows_tf32: bool) -> str:
    return "tf32" if allows_tf32 and gpu_of(device).has_tf32 else "ieee"


class Tiles(NamedTuple):
    """A program sums `down` by `across` numbers, `deep` products at a time."""

    down: int
    across: int
    deep: int
    num_warps: int
    num_stages: int


class Operands(NamedTuple):
    """What is multiplied.

    Attributes:
        has_wide_accesses: Whether each access takes 16 bytes, or stands for as many elements.
        converted_bytes: If the second operand is converted on its way, the bytes that are loaded for an element of it.
    """

    itemsize: int
    precision: str
    has_wide_accesses: bool
    converted_bytes: int = 0


def fit(wanted: Tiles, sizes: tuple[int, int, int], operands: Operands, gpu: Gpu) -> Tiles:
    """The largest tiles within `wanted` that a product of these `sizes` can use, and that `gpu` can hold.

    Configs are for aligned 16-bit floats on tensor cores. Wider floats take more registers, and so do the addresses of
    narrow accesses and an operand that is converted.
    """
    return _fit(wanted, tuple(map(power_of_two, sizes)), operands, gpu)


@functools.lru_cache(maxsize=1024)
def _fit(wanted: Tiles, sizes: tuple[int, ...], operands: Operands, gpu: Gpu) -> Tiles:
    (down, across, deep, num_warps, num_stages), (itemsize, precision, has_wide_accesses, converted) = wanted, operands
    is_plain = itemsize == 2 and has_wide_accesses and gpu.has_tensor_cores
    is_scalar = not gpu.has_tensor_cores or (itemsize > 2 and precision == "ieee")
    if converted or not (is_plain and gpu.holds_large_tiles):
        down, across = min(down, 128), min(across, 128)
    if converted and (is_scalar or not gpu.holds_large_tiles):
        across = min(across, 64)
    if not is_plain:
        down, across, deep = down // 2, across // 2, deep // 2
    if itemsize > 2:
        num_warps = min(num_warps, 4)
    if is_scalar:  # Such products hold the whole depth in registers.
        deep = LEAST_SIDE
    down, across, deep = (max(min(pair), LEAST_SIDE) for pair in zip((down, across, deep), sizes, strict=True))

    def shared_bytes() -> int:
        ready = across * deep * itemsize if converted else 0
        return num_stages * deep * (down * itemsize + across * (converted or itemsize)) + ready

    while shared_bytes() > gpu.shared_bytes:
        num_stages, deep = (num_stages - 1, deep) if num_stages > 2 else (num_stages, deep // 2)
    return Tiles(down, across, deep, num_warps, num_stages)


def register_limit(tiles: Tiles, operands: Operands, gpu: Gpu, is_lean: bool) -> dict[str, int]:
    """Launch options. A kernel `is_lean` if it holds little but the product.

    On Hopper the plain product of 128 by 128 then needs a few registers too many for two programs to share a
    multiprocessor, where each hides the other's start and end. ptxas can spare those without spilling.
    """
    if tiles.across > 128:  # One program fills a multiprocessor. With a limit, even of all registers, sm_100 spills.
        return {}
    is_plain = is_lean and operands == Operands(2, "ieee", True)
    return {"maxnreg": 128} if is_plain and gpu.arch == 90 and tiles[:4] == (128, 128, 64, 8) else all_registers()
