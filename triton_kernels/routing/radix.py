"""`route` for more branches than the counting sort has counters for: torch's radix sort between two launches."""

import torch
import triton
import triton.language as tl

from ..launch import Launcher, ceil_div, power_of_two

_BLOCK = tl.constexpr(512)


@triton.jit(do_not_specialize=["entries", "branches"])
def _clamp_keys(index: tl.tensor, keys: tl.tensor, entries: tl.int64, branches: tl.int64) -> None:
    """A program reads a block of the index and writes its sort keys, which are `branches` for entries of no branch."""
    entry = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    branch = tl.load(index + entry, mask=entry < entries, other=0).to(tl.int64)
    tl.store(keys + entry, tl.where((branch >= 0) & (branch < branches), branch, branches), mask=entry < entries)


@triton.jit(do_not_specialize=["entries", "branches", "stride"])
def _invert_order(
    sorted_keys: tl.tensor,
    order: tl.tensor,
    inverse: tl.tensor,
    offsets: tl.tensor,
    entries: tl.int64,
    branches: tl.int64,
    stride: tl.int64,
) -> None:
    """A program scatters a block of `order` into `inverse`, and writes a block of `offsets`.

    Each offset is a binary search in the keys, so a run of empty branches costs no more than others. `stride` is the
    search's first step, a power of two.
    """
    first = tl.program_id(0).to(tl.int64) * _BLOCK
    number = first + tl.arange(0, _BLOCK)
    entry = tl.load(order + number, mask=number < entries, other=0)
    tl.store(inverse + entry, number, mask=number < entries)

    found = tl.zeros_like(number)
    step = tl.where(first <= branches, stride, 0).to(tl.int64)
    while step > 0:
        key = tl.load(sorted_keys + (found + step - 1), mask=found + step <= entries, other=branches)
        found += tl.where(key < tl.minimum(number, branches), step, 0)
        step //= 2
    tl.store(offsets + number, found, mask=number <= branches)


_clamp = Launcher(_clamp_keys)
_invert = Launcher(_invert_order)


def route(index: torch.Tensor, branches: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`order`, `inverse` and `offsets` of a contiguous int32 or int64 index."""
    entries = index.numel()
    inverse = index.new_empty(entries, dtype=torch.int64)  # It holds the keys until they are sorted.
    offsets = inverse.new_empty(branches + 1)
    _clamp(ceil_div(entries, _BLOCK.value), index, inverse, entries, branches)
    keys, order = inverse.sort(stable=True)
    programs = ceil_div(max(entries, branches + 1), _BLOCK.value)
    _invert(programs, keys, order, inverse, offsets, entries, branches, power_of_two(entries + 1) // 2)
    return order, inverse, offsets
