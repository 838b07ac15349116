"""How a kernel reads the offsets. Batches are laid end to end, so rows and segments are numbered through all of them.

`bounds` is the tuple `(offsets, offsets_stride, rows, segments, all_segments)`, with `rows` and `segments` for one
batch. Offsets are clamped as they are read, so that bad ones give bad numbers but never a stray access.
"""

import triton
import triton.language as tl


@triton.jit
def span(bounds: tl.tuple, segment: tl.tensor, BATCHED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A segment's first row, the row past its last, and its batch's first row. Past the last segment, no rows."""
    offsets, offsets_stride, rows, segments, all_segments = bounds
    exists = segment < all_segments
    batch = tl.where(exists, segment // segments, 0) if BATCHED else tl.zeros_like(segment)
    entry = offsets + (segment + batch * (offsets_stride - segments))
    start = tl.minimum(tl.maximum(tl.load(entry, mask=exists, other=0), 0), rows)
    end = tl.minimum(tl.maximum(tl.load(entry + 1, mask=exists, other=0), 0), rows)
    base = batch * rows
    return base + start.to(rows.dtype), base + end.to(rows.dtype), base


@triton.jit
def search(
    bounds: tl.tuple,
    target: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    WEIGHT: tl.constexpr,
    BATCHED: tl.constexpr,
) -> tl.tensor:
    """For each target, the first segment `s` in `[first, last)` with `end + s * WEIGHT >= target`, or else `last`.

    `first` and `last` are scalars, so every element of the binary search takes the same steps.
    """
    found = first + tl.zeros_like(target)
    remaining = last - first
    while remaining > 0:
        half = (remaining + 1) // 2
        probe = found + half - 1
        found = tl.where(span(bounds, probe, BATCHED)[1] + probe * WEIGHT < target, probe + 1, found)
        remaining -= half
    return found
