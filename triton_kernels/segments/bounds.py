"""How a kernel reads the offsets. Batches are laid end to end, so rows and segments are numbered through all of them.

`bounds` is the tuple `(offsets, offsets_stride, rows, segments, all_segments, unwritten)`, with `rows` and `segments`
for one batch. If `unwritten` is 1, the leading zero of each batch is not there yet. The offsets are not trusted:
whatever they hold, a span lies in its batch and a search ends in its range.
"""

import triton
import triton.language as tl

_PROBES = tl.constexpr(32)


@triton.jit
def clamped(offset: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """One unsigned comparison finds what is negative or too large, and the selects are as narrow as `rows`."""
    is_valid = offset.to(tl.uint64, bitcast=True) <= rows.to(tl.uint64)
    return tl.where(is_valid, offset.to(rows.dtype), tl.where(offset < 0, 0, rows))


@triton.jit
def entry_of(index: tl.tensor, offset: tl.tensor, mask: tl.tensor, count: tl.tensor) -> tl.tensor:
    """An entry of an int64 index, which is not trusted to lie below `count`. Its low half will do for an int32.

    The pointer is cast before it is moved. Afterwards, the compiler would take neighbours for a vector of halves.
    """
    UNSIGNED: tl.constexpr = tl.uint32 if count.dtype == tl.int32 else tl.uint64
    pointer = index.to(tl.pointer_type(UNSIGNED)) + offset
    entry = tl.load(pointer + offset if count.dtype == tl.int32 else pointer, mask=mask, other=0)
    return tl.minimum(entry, (count - 1).to(UNSIGNED)).to(count.dtype)


@triton.jit
def span(bounds: tl.tuple, segment: tl.tensor, BATCHED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A segment's first row, the row past its last, and its batch's first row. Past the last segment, no rows."""
    offsets, offsets_stride, rows, segments, all_segments, unwritten = bounds
    exists = segment < all_segments
    batch = tl.where(exists, segment // segments, 0) if BATCHED else tl.zeros_like(segment)
    entry = offsets + (segment + batch * (offsets_stride - segments))
    start = tl.load(entry, mask=exists & (segment - batch * segments >= unwritten), other=0)
    end = tl.load(entry + 1, mask=exists, other=0)
    base = batch * rows
    return base + clamped(start, rows), base + clamped(end, rows), base


# Both searches count the segments that lie before a target. `BEFORE(segment, target)` tells whether one does.


@triton.jit
def bracket(BEFORE: tl.constexpr, low: tl.tuple, high: tl.tuple, segments: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Searches all segments for a program's first and last target.

    A step waits for memory, so a warp makes 32 probes in each: four steps for a million segments, and no barrier.
    """
    probe = tl.arange(1, _PROBES + 1)
    first = tl.zeros_like(segments)
    last = tl.zeros_like(segments)
    stride = segments + 1
    while stride > 1:
        stride = (stride + _PROBES - 1) // _PROBES
        first += _passed(BEFORE, low, first + probe * stride - 1, segments) * stride
        last += _passed(BEFORE, high, last + probe * stride - 1, segments) * stride
    return first, last


@triton.jit
def _passed(BEFORE: tl.constexpr, target: tl.tuple, probes: tl.tensor, segments: tl.tensor) -> tl.tensor:
    return tl.sum((BEFORE(tl.minimum(probes, segments - 1), target) & (probes < segments)).to(tl.int32))


@triton.jit
def bisect(BEFORE: tl.constexpr, targets: tl.tuple, found: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Searches the `count` segments from `found` on. As `count` is a scalar, all targets take the same steps."""
    half = (count + 1) // 2
    probe = found + (half - 1)
    while count > 0:
        count -= half
        previous = half
        half = (count + 1) // 2
        probe += tl.where(BEFORE(probe, targets), half, half - previous)
    return probe + 1
