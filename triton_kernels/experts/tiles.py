"""Fits the tiles that a config asks for to a product and to a GPU."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
import triton

from ..launch import INTERPRETED, all_registers, power_of_two

# The shared memory of one block. Other NVIDIA GPUs have 99 KiB, and other AMD ones 64. The driver is not asked, so that
# what is compiled ahead of time, without the GPU, is what will be launched on it.
_SHARED_KIB: dict[int | str, int] = {70: 96, 75: 64, 80: 163, 87: 163, "gfx950": 160}
_SHARED_KIB |= dict.fromkeys((90, 100, 101, 103, 107, 110), 227)
_LEAST_SIDE = 16  # Of `tl.dot`.
_STAND_IN_MULTIPROCESSORS = 3  # So few that the programs of a persistent kernel take several jobs.


class Gpu(NamedTuple):
    arch: int | str
    multiprocessors: int
    shared_bytes: int
    has_tensor_cores: bool  # That Triton uses.
    has_tf32: bool
    holds_large_tiles: bool  # Whether tensor cores read their operands from shared memory, which spares registers.


_INTERPRETER = Gpu("interpreter", _STAND_IN_MULTIPROCESSORS, 227 << 10, True, True, True)


def gpu_of(device: torch.device) -> Gpu:
    """The GPU that kernels are compiled for, given tensors on `device`."""
    return _INTERPRETER if INTERPRETED else _describe(triton.runtime.driver.active, device)


@functools.cache
def _describe(driver: Any, device: torch.device) -> Gpu:
    is_real = device.type == "cuda"
    with torch.cuda.device(device) if is_real else contextlib.nullcontext():
        target = driver.get_current_target()
    count = torch.cuda.get_device_properties(device).multi_processor_count if is_real else _STAND_IN_MULTIPROCESSORS
    arch = target.arch
    if target.backend == "cuda":
        return Gpu(arch, count, _SHARED_KIB.get(arch, 99) << 10, arch >= 80, arch >= 80, 90 <= arch < 120)
    has_tensor_cores = not arch.startswith(("gfx900", "gfx906", "gfx10"))
    return Gpu(arch, count, _SHARED_KIB.get(arch, 64) << 10, has_tensor_cores, False, False)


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
        deep = _LEAST_SIDE
    down, across, deep = (max(min(pair), _LEAST_SIDE) for pair in zip((down, across, deep), sizes, strict=True))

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
