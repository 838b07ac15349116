"""Each form of bounds as offsets, checked in the same sweep. A function returns whether the bounds were valid."""

from typing import Any

from ...._cpu.jit import inline, kernel

CHECKED, AS_OFFSETS = -2, -1
"""A `least_end` for offsets that need no check, and for those that do. Lengths must sum to at least theirs."""


@inline
def to_offsets(given: Any, offsets: Any, batches: int, segments: int, least_end: int, rows: int) -> bool:
    are_offsets = least_end == AS_OFFSETS
    for batch in range(batches):
        source, target = given + (batch * (segments + are_offsets) + are_offsets), offsets + batch * (segments + 1)
        target[0] = end = signs = source[-1] if are_offsets else 0
        for segment in range(segments):
            length = source[segment] - end if are_offsets else source[segment]
            target[segment + 1] = end = end + length
            signs |= length | end  # A sum that overflows turns negative.
        if signs < 0 or not least_end <= end <= rows:
            return False
    return True


from_runs = kernel(to_offsets.py_func)


@kernel
def from_indices(indices: Any, offsets: Any, batches: int, segments: int, least_end: int, rows: int) -> bool:
    """Every row writes its segment's end and the last write stands, so that no branch depends on the lengths."""
    for batch in range(batches):
        source, target = indices + batch * rows, offsets + batch * (segments + 1)
        for segment in range(segments + 1):
            target[segment] = 0
        previous = 0
        for row in range(rows):
            index = source[row]
            if not previous <= index < segments:
                return False
            target[index + 1] = row + 1
            previous = index
        end = 0
        for segment in range(segments + 1):
            target[segment] = end = max(end, target[segment])
    return True
