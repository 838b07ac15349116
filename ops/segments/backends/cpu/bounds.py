"""Each form of bounds as offsets, validated in the same pass. A function returns whether the bounds were valid."""

from typing import Any

from ...._cpu import simd
from ...._cpu.jit import inline, kernel
from ...._cpu.pointer import on_stack
from ...._cpu.threads import Team, parallel

# Lengths must sum to at least their `least_end`. The other forms have one of these in its stead.
AS_INDICES = -3
TRUSTED = -2
AS_OFFSETS = -1

_MOST_CHUNKS = 64
_LEAST_CHUNK = 1 << 15  # Segments. Fewer are not worth another thread.


@parallel
@inline
def _add_up(first: int, last: int, lengths: Any, totals: Any, chunk_size: int) -> None:
    """Writes each chunk's sum into the next chunk's entry of `totals`."""
    for chunk in range(first, last):
        sums = simd.cast(0, totals)
        for segment in range(chunk * chunk_size, (chunk + 1) * chunk_size, simd.LANES):
            sums += simd.cast(simd.load(lengths + segment, simd.LANES), totals)
        totals[chunk + 1] = simd.total(sums)


@inline
def _write_ends(given: Any, ends: Any, first: int, last: int, end: int, are_ends: bool) -> int:
    signs = end
    for segment in range(first, last):
        length = given[segment] - end if are_ends else given[segment]
        end += length
        ends[segment] = end
        signs |= length | end  # A sum that overflows turns negative.
    return signs


@parallel
@inline
def _scan(first: int, last: int, given: Any, ends: Any, totals: Any, sizes: Any) -> None:
    """A chunk finds its first row in `totals`, and leaves a negative number there if its bounds are bad."""
    segments, chunk_size, are_ends = sizes
    for chunk in range(first, last):
        run = (given, ends, chunk * chunk_size, min((chunk + 1) * chunk_size, segments))
        if are_ends:
            totals[chunk] = _write_ends(*run, given[chunk * chunk_size - 1], True)
        else:
            totals[chunk] = _write_ends(*run, totals[chunk], False)


@inline
def _from_runs(team: Team, given: Any, offsets: Any, batches: int, segments: int, least_end: int, rows: int) -> bool:
    """A prefix sum in two passes, in which each thread owns one chunk of a batch's segments."""
    are_offsets = least_end == AS_OFFSETS
    totals = on_stack(_MOST_CHUNKS, rows)
    chunks = max(min(team, segments // _LEAST_CHUNK, _MOST_CHUNKS), 1)
    chunk_size = -(-segments // (chunks * simd.LANES)) * simd.LANES
    for batch in range(batches):
        source = given + (batch * (segments + are_offsets) + are_offsets)
        target = offsets + batch * (segments + 1)
        totals[0] = source[-1] if are_offsets else 0
        target[0] = totals[0]
        if chunks > 1 and not are_offsets:
            _add_up(chunks, chunks - 1, (source, totals, chunk_size))
            for chunk in range(1, chunks):
                totals[chunk] += totals[chunk - 1]
        _scan(chunks, chunks, (source, target + 1, totals, (segments, chunk_size, are_offsets)))
        for chunk in range(chunks):
            if totals[chunk] < 0 or not least_end <= target[segments] <= rows:
                return False
    return True


@inline
def _from_indices(indices: Any, offsets: Any, batches: int, segments: int, rows: int) -> bool:
    """Every row writes its segment's end and the last write stands, so that no branch depends on the lengths."""
    for batch in range(batches):
        source = indices + batch * rows
        target = offsets + batch * (segments + 1)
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
            end = max(end, target[segment])
            target[segment] = end
    return True


@inline
def to_offsets(team: Team, given: Any, offsets: Any, batches: int, segments: int, least_end: int, rows: int) -> bool:
    if least_end == AS_INDICES:
        return _from_indices(given, offsets, batches, segments, rows)
    return _from_runs(team, given, offsets, batches, segments, least_end, rows)


write_offsets = kernel(to_offsets.function)


@kernel
def are_sorted(indices: Any, batches: int, rows: int, segments: int) -> bool:
    for batch in range(batches):
        previous = 0
        for row in range(batch * rows, (batch + 1) * rows):
            if not previous <= indices[row] < segments:
                return False
            previous = indices[row]
    return True
