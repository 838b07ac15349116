"""What the two grouped matrix multiplies share: the product of tiles, its precision, and the sizes of tiles."""

import torch
import triton
import triton.language as tl

from ..launch import INTERPRETED, power_of_two
from ..numerics import widen

_INTERPRETED = tl.constexpr(INTERPRETED)
_CHAIN = tl.constexpr(128)


@triton.jit
def multiply_add(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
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


def precision(dtype: torch.dtype) -> str:
    """float32 goes through TensorFloat-32 only if torch's own matmuls may. Few AMD GPUs have it."""
    allowed = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and torch.version.hip is None else "ieee"


def fit(block: int, size: int, dtype: torch.dtype, alignment: int) -> int:
    """A side of a tile, at least the 16 that `tl.dot` needs.

    Configs are for aligned 16-bit floats. Wider floats take more registers, and so do the addresses of narrow accesses.
    """
    return max(min(block if dtype.itemsize == 2 and alignment == 8 else block // 2, power_of_two(size)), 16)


def fit_warps(num_warps: int, dtype: torch.dtype) -> int:
    """The smaller tiles of wide floats need fewer warps."""
    return num_warps if dtype.itemsize == 2 else min(num_warps, 4)
