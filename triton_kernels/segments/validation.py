"""Validates the values of bounds on the device. A fault sets `error_flag`, which the caller has cleared.

The last segment must end at `least_end` or later. If that is negative, nothing counts as a fault.
"""

import triton
import triton.language as tl

from ..launch import Launcher

_BLOCK = tl.constexpr(256)


@triton.jit
def _flag_faults(
    error_flag: tl.tensor, start: tl.tensor, end: tl.tensor, lowest_end: tl.tensor, rows: tl.tensor, mask: tl.tensor
) -> None:
    is_faulty = (start < 0) | (end < tl.maximum(start, lowest_end)) | (end > rows)
    tl.store(error_flag + tl.zeros(start.shape, tl.int32), 1, mask=is_faulty & mask)


@triton.jit
def validate(bounds: tl.tuple, error_flag: tl.tensor, least_end: tl.tensor, BATCHED: tl.constexpr) -> None:
    """A reduction's programs divide this among them, which saves a launch. It also writes any unwritten zeros."""
    offsets, offsets_stride, rows, segments, all_segments, unwritten = bounds
    count = tl.where((least_end >= 0) | (unwritten > 0), tl.where(offsets_stride > 0, all_segments, segments), 0)
    validated = tl.where(least_end >= 0, count, 0)
    first = tl.program_id(0).to(tl.int64) * _BLOCK
    while first < count:
        segment = first.to(segments.dtype) + tl.arange(0, _BLOCK)
        batch = segment // segments if BATCHED else tl.zeros_like(segment)
        entry = offsets + (segment + batch)
        index = segment - batch * segments
        exists = segment < count
        start = tl.load(entry, exists & (index >= unwritten), 0)
        end = tl.load(entry + 1, exists, 0)
        tl.store(entry, 0, mask=exists & (index < unwritten))
        _flag_faults(error_flag, start, end, tl.where(index == segments - 1, least_end, 0), rows, segment < validated)
        first += tl.num_programs(0).to(tl.int64) * _BLOCK


@triton.jit(do_not_specialize=["segments", "rows", "least_end"])
def _to_offsets(
    given: tl.tensor,
    offsets: tl.tensor,
    error_flag: tl.tensor,
    segments: tl.tensor,
    rows: tl.int64,
    least_end: tl.int64,
    SUMS: tl.constexpr,
) -> None:
    """A program copies the offsets of one batch, or sums its lengths. It works alone, so there should be few."""
    given += tl.program_id(0).to(tl.int64) * (segments if SUMS else segments + 1)
    offsets += tl.program_id(0).to(tl.int64) * (segments + 1)
    total = tl.zeros((), tl.int64)
    validated = tl.where(least_end >= 0, segments, 0)
    first = 0
    while first < segments:
        segment = first + tl.arange(0, 8 * _BLOCK)
        exists = segment < segments
        values = tl.load(given + segment, exists, 0).to(tl.int64)
        if SUMS:
            end = total + tl.cumsum(values, 0)
            start = end - values
            total += tl.sum(values)
        else:
            start = values
            end = tl.load(given + segment + 1, exists, 0).to(tl.int64)
        tl.store(offsets + segment, start, mask=segment == 0)
        tl.store(offsets + segment + 1, end, mask=exists)
        _flag_faults(error_flag, start, end, tl.where(segment == segments - 1, least_end, 0), rows, segment < validated)
        first += 8 * _BLOCK


from_lengths = Launcher(_to_offsets, SUMS=True)
from_offsets = Launcher(_to_offsets, SUMS=False)
MOST_SEGMENTS = 32 * _BLOCK.value
"""Up to so many, one program is as quick as torch's several launches."""
