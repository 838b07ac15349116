"""Each form of bounds as offsets, checked in the same sweep. A kernel returns whether the bounds were valid.

The last segment must end at `rows` or before, and one given by lengths at `least_end` or after.
"""

from typing import Any

from ...._cpu.jit import kernel


@kernel
def from_lengths(lengths: Any, offsets: Any, batches: int, segments: int, least_end: int, rows: int) -> bool:
    for batch in range(batches):
        source, target = lengths + batch * segments, offsets + batch * (segments + 1)
        target[0] = end = signs = 0
        for segment in range(segments):
            end += source[segment]
            signs |= source[segment] | end  # A sum that overflows turns negative.
            target[segment + 1] = end
        if signs < 0 or not least_end <= end <= rows:
            return False
    return True


@kernel
def from_offsets(given: Any, offsets: Any, batches: int, segments: int, least_end: int, rows: int) -> bool:
    for batch in range(batches):
        source, target = given + batch * (segments + 1), offsets + batch * (segments + 1)
        target[0] = signs = source[0] + 0
        for segment in range(segments):
            signs |= source[segment + 1] | (source[segment + 1] - source[segment])
            target[segment + 1] = source[segment + 1]
        if signs < 0 or source[segments] > rows:
            return False
    return True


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


KERNELS = {"lengths": from_lengths, "offsets": from_offsets, "indices": from_indices}
