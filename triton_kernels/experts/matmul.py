"""What the two grouped matrix multiplies share: the product of tiles, its precision, and the sizes of tiles."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..launch import INTERPRETED, VECTOR_BYTES, power_of_two
from ..numerics import widen

_INTERPRETED = tl.constexpr(INTERPRETED)
_CHAIN = tl.constexpr(128)

# The shared memory of one block. Other NVIDIA GPUs have 99 KiB, and other AMD ones 64.
_SHARED_KIB = {70: 96, 75: 64, 80: 163, 87: 163, **dict.fromkeys((90, 100, 101, 103, 107, 110), 227), "gfx950": 160}


@triton.jit
def _to_tf32(tile: tl.tensor) -> tl.tensor:
    """To nearest, ties away from zero, as cuBLAS has it. Tensor cores only drop the low bits, which biases a sum."""
    bits = tile.to(tl.uint32, bitcast=True)
    return tl.where(tile == tile, (bits + 0x1000) & 0xFFFFE000, 0x7FC00000).to(tl.float32, bitcast=True)


@triton.jit
def multiply_add(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == "tf32":
        left, right = _to_tf32(left), _to_tf32(right)
    if _INTERPRETED:  # The interpreter multiplies the bit patterns of bfloat16.
        left, right = widen(left), widen(right)
    return tl.dot(left, right, total, input_precision=PRECISION, out_dtype=total.dtype)


@triton.jit
def set_aside(total: tl.tensor, earlier: tl.tensor, done: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Moves `total` into `earlier` after every `_CHAIN` products, as the error of a sum grows with its length.

    It is for plain float32. The other dtypes round far more coarsely than they sum, or have digits to spare.
    """
    if done % _CHAIN.value == 0:
        total, earlier = tl.zeros_like(total), earlier + total
    return total, earlier


@triton.jit
def load_within(positions_ptr: tl.tensor, mask: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Offsets or entries, in `[0, last]` whatever a caller's route holds."""
    positions = tl.load(positions_ptr, mask=mask, other=0).to(tl.uint64)
    return tl.minimum(positions, last.to(tl.uint64)).to(tl.int64)


class Gpu(NamedTuple):
    """What the tiles of the GPU that kernels are compiled for depend on."""

    shared_bytes: int
    has_tensor_cores: bool  # That Triton uses.
    has_tf32: bool
    holds_large_tiles: bool  # Whether tensor cores read both operands from shared memory, which leaves the registers free.


def gpu() -> Gpu:
    return Gpu(227 << 10, True, True, True) if INTERPRETED else _gpu(triton.runtime.driver.active)


@functools.cache
def _gpu(driver: Any) -> Gpu:
    target = driver.get_current_target()
    is_cuda = target.backend == "cuda"
    shared_bytes = _SHARED_KIB.get(target.arch, 99 if is_cuda else 64) << 10
    if not is_cuda:
        return Gpu(shared_bytes, not target.arch.startswith(("gfx900", "gfx906", "gfx10")), False, False)
    return Gpu(shared_bytes, target.arch >= 80, target.arch >= 80, 90 <= target.arch < 120)


def precision(allows_tf32: bool) -> str:
    return "tf32" if allows_tf32 and gpu().has_tf32 else "ieee"


class Tiles(NamedTuple):
    """A program sums `down` by `across` numbers, `deep` products at a time."""

    down: int
    across: int
    deep: int
    num_warps: int
    num_stages: int


def fit(wanted: Tiles, sizes: tuple[int, int, int], dtype: torch.dtype, vector: int, precision: str, read_bytes: int = 0) -> Tiles:
    """A config's tiles for a product of these `sizes`, whose accesses take `vector` elements.

    Configs are for aligned 16-bit floats on tensor cores. Wider floats take more registers, and so do the addresses of
    narrow accesses. If the second operand is converted on its way, an element of it is `read_bytes` in memory.
    """
    return _fit(gpu(), wanted, tuple(map(power_of_two, sizes)), dtype.itemsize, vector, precision, read_bytes)


@functools.lru_cache(maxsize=1024)
def _fit(gpu: Gpu, wanted: Tiles, sizes: Any, itemsize: int, vector: int, precision: str, read_bytes: int) -> Tiles:
    down, across, deep, num_warps, num_stages = wanted
    is_plain = itemsize == 2 and vector * itemsize == VECTOR_BYTES and gpu.has_tensor_cores
    if read_bytes or not (is_plain and gpu.holds_large_tiles):
        down, across = min(down, 128), min(across, 128)
    if not is_plain:
        down, across, deep = down // 2, across // 2, deep // 2
    if itemsize > 2:
        num_warps = min(num_warps, 4)
    if not gpu.has_tensor_cores or (itemsize > 2 and precision == "ieee"):  # These hold the whole depth in registers.
        deep = 16
    down, across, deep = (max(min(pair), 16) for pair in zip((down, across, deep), sizes, strict=True))

    def shared_bytes() -> int:
        converted = across * deep * itemsize if read_bytes else 0
        return num_stages * deep * (down * itemsize + across * (read_bytes or itemsize)) + converted

    while shared_bytes() > gpu.shared_bytes:
        num_stages, deep = (num_stages - 1, deep) if num_stages > 2 else (num_stages, deep // 2)
    return Tiles(down, across, deep, num_warps, num_stages)


def add_parts(sums: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
    """Partial sums are added in a fixed order. A single one was written in `dtype`."""
    return sums.squeeze(dim) if sums.shape[dim] == 1 else sums.sum(dim).to(dtype)


def dtype_of_parts(parts: int, dtype: torch.dtype) -> torch.dtype:
    return dtype if parts == 1 else torch.promote_types(dtype, torch.float32)
