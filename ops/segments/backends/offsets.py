"""Turns lengths, offsets or indices into offsets with plain torch, and says what is wrong with bad ones."""

import torch

from ..._core.checks import passes

MOST_ROWS = 2**62
MOST_SEGMENTS = 2**40  # Their offsets alone would take 8 TiB.

# Callers of ATen's op match on its words.
_ATEN_ON_SUMS = "Expected all rows of lengths along axis to sum to data.size(lengths.dim()-1) when !unsafe."


def count_segments(indices: torch.Tensor) -> int:
    """The last index plus one."""
    return max(int(indices[..., -1].max()) + 1, 0) if indices.numel() else 0


def to_offsets(
    form: str, unsafe: bool, check: bool, bounds: torch.Tensor, rows: int | None, segments: int | None
) -> torch.Tensor | None:
    """New int64 offsets, or `None` if `check` finds a fault. It syncs once at most.

    `rows` is `None` where the bounds decide it, and `segments` where the indices do.
    """
    if form == "indices":
        return _from_indices(bounds, segments, check)
    limit = MOST_ROWS if rows is None else rows
    if form == "offsets":
        offsets = bounds.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
    else:
        offsets = torch.nn.functional.pad(bounds, (1, 0)).cumsum(-1, dtype=torch.int64).contiguous()
    if not check:
        return offsets
    faulty = (offsets.clamp(0, limit) != offsets).any() | (offsets[..., 1:] < offsets[..., :-1]).any()
    if form == "lengths" and rows is not None and not unsafe:
        faulty |= (offsets[..., -1] != rows).any()
    return offsets if passes(~faulty, f"fanout-ops: invalid segment {form}") else None


def _from_indices(indices: torch.Tensor, segments: int | None, check: bool) -> torch.Tensor | None:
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


def fault(op: str, name: str, bounds: torch.Tensor, form: str, rows: int | None, segments: int | None) -> Exception:
    """The error for bounds that were found to be invalid, which the caller knows as `name`."""

    def first(mask: torch.Tensor) -> str:
        place = mask.nonzero()[0].tolist()
        return f"{name}{place} = {int(bounds[tuple(place)])}"

    falls = torch.nn.functional.pad(bounds[..., 1:] < bounds[..., :-1], (1, 0))
    limit = MOST_ROWS if rows is None else rows
    if form == "indices":
        if falls.any():
            return RuntimeError(
                f"{op}: {name} must be sorted, but {first(falls)} is less than the one before; "
                f"sort them, and the rows with them (`{name}, order = {name}.sort(stable=True)`)"
            )
        count = min(count_segments(bounds) if segments is None else segments, MOST_SEGMENTS)
        is_outside = (bounds < 0) | (bounds.long() >= count)
        return IndexError(f"{op}: {name} must lie in [0, {count}), got {first(is_outside)}")
    if (bounds < 0).any():
        return RuntimeError(f"{op}: {name} must not be negative, got {first(bounds < 0)}")
    if form == "offsets":
        if falls.any():
            return RuntimeError(f"{op}: {name} must never decrease, but {first(falls)} is less than the one before")
        return RuntimeError(f"{op}: {name} must not exceed the {limit} rows, got {first(bounds.long() > limit)}")
    totals = [sum(lengths) for lengths in bounds.reshape(bounds.shape[:-1].numel(), bounds.size(-1)).tolist()]
    total = max(totals) if max(totals) > limit else min(totals)
    return RuntimeError(f"{op}: {name} must sum to the number of rows, {limit}, got {total}. {_ATEN_ON_SUMS}")
