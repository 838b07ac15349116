"""What the two grouped GEMMs have in common: the product of tiles, its precision, and loads from a route."""

import triton
import triton.language as tl

from ..numerics import dot

_FLUSH_EVERY = tl.constexpr(128)


@triton.jit
def _to_tf32(tile: tl.tensor) -> tl.tensor:
    """To nearest, ties away from zero, as cuBLAS has it. Tensor cores only drop the low bits, which biases a sum."""
    bits = tile.to(tl.uint32, bitcast=True)
    return tl.where(tile == tile, (bits + 0x1000) & 0xFFFFE000, 0x7FC00000).to(tl.float32, bitcast=True)


@triton.jit
def multiply_add(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == "tf32":
        left = _to_tf32(left)
        right = _to_tf32(right)
    return dot(left, right, total, PRECISION)


@triton.jit
def flush(total: tl.tensor, flushed: tl.tensor, terms: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Hierarchical summation: after every `_FLUSH_EVERY` terms, `total` moves into `flushed`.

    It is for IEEE float32. The other dtypes round far more coarsely than they sum, or have digits to spare.
    """
    if terms % _FLUSH_EVERY.value == 0:
        flushed += total
        total = tl.zeros_like(total)
    return total, flushed


@triton.jit
def load_clamped(positions_ptr: tl.tensor, mask: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Offsets or entries, in `[0, last]` whatever a caller's route holds."""
    positions = tl.load(positions_ptr, mask=mask, other=0).to(tl.uint64)
    return tl.minimum(positions, last.to(tl.uint64)).to(tl.int64)
