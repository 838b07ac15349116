"""Turns lengths, offsets or indices into offsets with plain torch, and says what is wrong with bad ones."""

import torch
from torch import Tensor

from ..._core.checks import passes
from ..layout import MOST_ROWS, MOST_SEGMENTS, Bounds

# Callers of ATen's op match on its words.
_ATEN_ON_SUMS = "Expected all rows of lengths along axis to sum to data.size(lengths.dim()-1) when !unsafe."


def count_segments(indices: Tensor) -> int:
    """The last index plus one."""
    return max(int(indices[..., -1].max()) + 1, 0) if indices.numel() else 0


def last_end(offsets: Tensor) -> int:
    """The rows that the segments of all batches need."""
    return max(int(offsets[..., -1].max()), 0) if offsets.numel() else 0


def to_offsets(bounds: Bounds, check: bool, given: Tensor, rows: int | None, segments: int | None) -> Tensor:
    """A `ToOffsets`, which raises only with `check`. It syncs once at most."""
    if bounds.form == "indices":
        offsets = _from_indices(given, segments, check)
    else:
        offsets = _from_runs(bounds, given, rows, check)
    if offsets is None:
        raise fault(bounds, given, rows, segments)
    return offsets


def _from_runs(bounds: Bounds, given: Tensor, rows: int | None, check: bool) -> Tensor | None:
    if bounds.form == "offsets":
        offsets = given.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
    else:
        offsets = torch.nn.functional.pad(given, (1, 0)).cumsum(-1, dtype=torch.int64).contiguous()
    if not check:
        return offsets
    limit = MOST_ROWS if rows is None else rows
    faulty = (offsets.clamp(0, limit) != offsets).any() | (offsets[..., 1:] < offsets[..., :-1]).any()
    if bounds.form == "lengths" and rows is not None and not bounds.unsafe:
        faulty |= (offsets[..., -1] != rows).any()
    return offsets if passes(~faulty, f"fanout-ops: invalid segment {bounds.form}") else None


def _from_indices(indices: Tensor, segments: int | None, check: bool) -> Tensor | None:
    if indices.numel() and (check or segments is None):
        lowest, highest = indices.aminmax()
        is_sound = (indices[..., 1:] >= indices[..., :-1]).all() & (lowest >= 0)
        if segments is None:
            passed, last = torch.stack([is_sound.to(indices.dtype), highest]).tolist()
            segments = max(last + 1, 0)
        else:
            passed = passes(is_sound & (highest.long() < segments), "fanout-ops: invalid segment indices")
        if segments > MOST_SEGMENTS or (check and not passed):
            return None
    numbers = torch.arange((segments or 0) + 1, device=indices.device)
    return torch.searchsorted(indices, numbers.expand(*indices.shape[:-1], -1).contiguous())


def fault(bounds: Bounds, given: Tensor, rows: int | None, segments: int | None) -> Exception:
    """The error for bounds that were found to be invalid."""
    form, _, _, op, name = bounds

    def first(mask: Tensor) -> str:
        position = mask.nonzero()[0].tolist()
        return f"{name}{position} = {int(given[tuple(position)])}"

    falls = torch.nn.functional.pad(given[..., 1:] < given[..., :-1], (1, 0))
    limit = MOST_ROWS if rows is None else rows
    if form == "indices":
        if falls.any():
            return RuntimeError(
                f"{op}: {name} must be sorted, but {first(falls)} is less than the one before; "
                f"sort them, and the rows with them (`{name}, order = {name}.sort(stable=True)`)"
            )
        count = min(count_segments(given) if segments is None else segments, MOST_SEGMENTS)
        is_outside = (given < 0) | (given.long() >= count)
        return IndexError(f"{op}: {name} must lie in [0, {count}), got {first(is_outside)}")
    if (given < 0).any():
        return RuntimeError(f"{op}: {name} must not be negative, got {first(given < 0)}")
    if form == "offsets":
        if falls.any():
            return RuntimeError(f"{op}: {name} must never decrease, but {first(falls)} is less than the one before")
        return RuntimeError(f"{op}: {name} must not exceed the {limit} rows, got {first(given.long() > limit)}")
    totals = [sum(lengths) for lengths in given.reshape(given.shape[:-1].numel(), given.size(-1)).tolist()]
    total = max(totals) if max(totals) > limit else min(totals)
    return RuntimeError(f"{op}: {name} must sum to the number of rows, {limit}, got {total}. {_ATEN_ON_SUMS}")
