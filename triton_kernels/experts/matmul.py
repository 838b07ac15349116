"""What the two grouped matrix multiplies share: the product of tiles, its precision, and partial sums."""

import torch
import triton
import triton.language as tl

from ..numerics import dot

_CHAIN = tl.constexpr(128)


@triton.jit
def _to_tf32(tile: tl.tensor) -> tl.tensor:
    """To nearest, ties away from zero, as cuBLAS has it. Tensor cores only drop the low bits, which biases a sum."""
    bits = tile.to(tl.uint32, bitcast=True)
    return tl.where(tile == tile, (bits + 0x1000) & 0xFFFFE000, 0x7FC00000).to(tl.float32, bitcast=True)


@triton.jit
def multiply_add(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == "tf32":
        left, right = _to_tf32(left), _to_tf32(right)
    return dot(left, right, total, PRECISION)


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


def add_parts(sums: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
    """Partial sums are added in a fixed order. A single one was written in `dtype`."""
    return sums.squeeze(dim) if sums.shape[dim] == 1 else sums.sum(dim).to(dtype)


def dtype_of_parts(parts: int, dtype: torch.dtype) -> torch.dtype:
    return dtype if parts == 1 else torch.promote_types(dtype, torch.float32)
