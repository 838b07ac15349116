"""What becomes of the scales and zero points when codes move: they grow only as far as the values require.

Those of a repeat, an interleave, a selection or a concatenation are contiguous, and share no memory with their source.
"""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core import sharding as _sharding
from .._core.dtypes import joined, wide
from .._torch_private.symbolic import holds
from . import copy
from .formats import WHOLE, block_count
from .parts import Scales, own_copy


def common_divisor(block: int, size: int) -> int:
    """`math.gcd` as an int. Of a traced `size` it asks only what divides it, so that other sizes reuse the trace."""
    if not torch.compiler.is_compiling():
        return math.gcd(block, size)
    common, factor = 1, 2
    while block > 1:
        if factor * factor > block:
            factor = block
        if block % factor:
            factor += 1
            continue
        block //= factor
        if holds(size % (common * factor) == 0):
            common *= factor
    return common


def refine(scales: Scales, dim: int, size: int, block: int) -> Scales:
    """The same values in blocks of `block` along `dim`. It divides the old block, unless there is just one."""
    old = scales.block_shape[dim]
    if block == old:
        return scales
    count = block_count(size, block)
    if scales.is_uniform(dim):
        sizes = [count if number == dim else -1 for number in range(scales.scale.ndim)]
        return scales.map(lambda part: part.expand(sizes)).with_block(dim, block)
    finer = scales.map(lambda part: copy.repeat_interleave(part, 1, 0, dim, old // block).narrow(dim, 0, count))
    return finer.with_block(dim, block)


def before_repeat(scales: Scales, shape: Sequence[int], repeats: Sequence[int]) -> tuple[Scales, list[bool]]:
    """The scales in the blocks of the result, and along which of the dimensions of `repeats` they are to be tiled."""
    new, is_tiled = len(repeats) - len(shape), [False] * len(repeats)
    for dim, size in enumerate(shape):
        if repeats[new + dim] == 1:
            continue
        if scales.is_uniform(dim):
            scales = scales.with_block(dim, WHOLE)
        else:  # Each copy must start a block.
            scales = refine(scales, dim, size, common_divisor(scales.block_shape[dim], size))
            is_tiled[new + dim] = True
    return scales, is_tiled


def repeat(scales: Scales, shape: Sequence[int], repeats: Sequence[int]) -> Scales:
    (scales, is_tiled), new = before_repeat(scales, shape, repeats), len(repeats) - len(shape)
    if any(is_tiled):
        tiles = [count if tiled else 1 for count, tiled in zip(repeats, is_tiled, strict=True)]
        scales = scales.map(lambda part: copy.repeat(part, 1, 0, tiles))
    else:
        scales = scales.map(lambda part: own_copy(part[(None,) * new] if new else part))
    return Scales(scales.scale, scales.zero_point, (WHOLE,) * new + scales.block_shape)


def interleave(scales: Scales, dim: int, repeats: int) -> Scales:
    return interleaved_blocks(scales, dim, repeats).map(own_copy)


def interleaved_blocks(scales: Scales, dim: int, repeats: int) -> Scales:
    """The same scales, in the blocks of the result."""
    if repeats == 1:
        return scales
    if scales.is_uniform(dim):
        return scales.with_block(dim, WHOLE)
    if repeats == 0:
        return scales.map(lambda part: part.narrow(dim, 0, 0))
    return scales.with_block(dim, scales.block_shape[dim] * operator.index(repeats))


def select(scales: Scales, dim: int, index: Tensor) -> Scales:
    if scales.is_uniform(dim):
        return scales.map(own_copy).with_block(dim, WHOLE)
    block = scales.block_shape[dim]
    blocks = index if block == 1 else index.long() // block
    return scales.map(lambda part: copy.index_select(part, 1, 0, dim, blocks)).with_block(dim, 1)


def unfold(scales: Scales, dim: int, length: int, size: int, step: int) -> tuple[Scales, bool]:
    """The windows' scales, and whether they are a view of the given ones."""
    block, windows = scales.block_shape[dim], (length - size) // step + 1
    if scales.is_uniform(dim):
        scales, across, within = scales.map(lambda part: part.unsqueeze(-1)), WHOLE, WHOLE
    elif size == 0:
        scales = scales.map(lambda part: part.sum(dim, keepdim=True, dtype=part.dtype).unsqueeze(-1)[..., :0])
        across, within = WHOLE, 1
    elif size <= step and block % step == 0:  # No window crosses into the next block.
        across, within = block // operator.index(step), WHOLE
        scales = scales.map(lambda part: part.narrow(dim, 0, block_count(windows, across)).unsqueeze(-1))
    else:  # Each window must start a block.
        across, within = 1, block if windows == 1 else common_divisor(block, step)
        stride = 1 if windows == 1 else step // within
        scales = refine(scales, dim, length, within)
        count = block_count(size, within)
        scales = scales.map(lambda part: _sharding.unfold(part, dim, count, stride).narrow(dim, 0, windows))
    block_shape = (*scales.with_block(dim, across).block_shape, within)
    return Scales(scales.scale, scales.zero_point, block_shape), within in (WHOLE, block)


def cat(parts: Sequence[Scales], shapes: Sequence[Sequence[int]], dim: int) -> Scales:
    first = parts[0]
    if all(_shares_scales(part, first, dim) for part in parts):
        return first.map(own_copy).with_block(dim, WHOLE)
    sizes = [shape[dim] for shape in shapes]
    filled = [number for number, size in enumerate(sizes) if not holds(size == 0)]
    for axis in range(len(first.block_shape)):
        if axis == dim:  # Each part must start a block.
            block = _common_block([parts[number] for number in filled], dim, [sizes[number] for number in filled[:-1]])
            if block == WHOLE:
                block = operator.index(sizes[filled[0]]) if filled else 1
        else:
            block = _common_block(parts, axis, [])
        parts = [refine(part, axis, shape[axis], block) for part, shape in zip(parts, shapes, strict=True)]
    scales = Scales(joined([part.scale for part in parts], dim), _cat_zero_points(parts, dim), parts[0].block_shape)
    return scales.map(lambda part: part.contiguous())


def _shares_scales(part: Scales, first: Scales, dim: int) -> bool:
    return (
        part.scale is first.scale
        and part.zero_point is first.zero_point
        and part.is_uniform(dim)
        and part.with_block(dim, WHOLE).block_shape == first.with_block(dim, WHOLE).block_shape
    )


def _common_block(parts: Sequence[Scales], dim: int, starts: Sequence[int]) -> int:
    """The largest block along `dim` that all parts can be refined to, and that divides `starts`."""
    blocks = [part.block_shape[dim] for part in parts]
    if not starts and len(set(blocks)) == 1:
        return blocks[0]
    # A part with one block fits any, but keeping a block that the others use keeps the layout of a growing cache.
    bounds = [block for part, block in zip(parts, blocks, strict=True) if block == 1 or not part.is_uniform(dim)]
    bounds += starts
    if not bounds:
        return WHOLE
    common = operator.index(bounds[0])
    for bound in bounds[1:]:
        common = common_divisor(common, bound)
    return common


def _cat_zero_points(parts: Sequence[Scales], dim: int) -> Tensor | None:
    dtypes = [part.zero_point.dtype for part in parts if part.zero_point is not None]
    if not dtypes:
        return None
    dtype = dtypes[0]
    if any(other != dtype for other in dtypes):
        dtype = wide(parts[0].scale.dtype) if any(other.is_floating_point for other in dtypes) else torch.int64
    zero_points = [
        torch.zeros_like(part.scale, dtype=dtype) if part.zero_point is None else part.zero_point.to(dtype)
        for part in parts
    ]
    return joined(zero_points, dim)
