"""numba kernels for the grouped matrix multiplies. `in_order.Layer` says what they compute.

A BLAS needs the rows gathered first, and its threads meet again after each branch. These kernels gather while they pack
a block for the cache, widen 16-bit floats on the way, and give each thread a share of all branches' work at once.
"""

from typing import Any

from ...._cpu import simd
from ...._cpu.generic import mapped
from ...._cpu.jit import inline, kernel, processor_has
from ...._cpu.pointer import allocate, release
from ...._cpu.threads import Team, parallel
from ...._cpu.vector import LANES
from .rows import CHAIN, LANE_CHAIN, gated, sum_lanes

# The rows and columns of a tile. Its sums fill 24 of the 32 registers of AVX-512, or 12 of the 16 of AVX2.
_TALL, _WIDE = 6, 64 if processor_has("avx512f") else 16
_PAIR = 2 * _TALL
_LONGEST_PIECE = 256 * _TALL  # Runs are cut so that threads can share one, at the price of packing its weight again.
_AHEAD = 4  # How many rows ahead a gather prefetches.
_COST_OF_BRANCH = 16  # Writing a weight's gradient takes as long as summing so many entries into it.


@inline
def _tile(left: Any, row_stride: int, step: int, panel: Any, depth: int, start: Any) -> tuple[Any, ...]:
    """`start` plus the product of `_TALL` rows of `left` and a `panel` of `depth` vectors. All the time goes here."""
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = start
    for inner in range(depth):
        vector, column = simd.load_lanes(panel + inner * _WIDE, _WIDE, _WIDE), left + inner * step
        sum0 = simd.multiply_add(vector, column[0], sum0)
        sum1 = simd.multiply_add(vector, column[row_stride], sum1)
        sum2 = simd.multiply_add(vector, column[2 * row_stride], sum2)
        sum3 = simd.multiply_add(vector, column[3 * row_stride], sum3)
        sum4 = simd.multiply_add(vector, column[4 * row_stride], sum4)
        sum5 = simd.multiply_add(vector, column[5 * row_stride], sum5)
    return sum0, sum1, sum2, sum3, sum4, sum5


@mapped
@inline
def _added(total: Any, part: Any) -> Any:
    return total + part


@inline
def _deep_tile(rows: Any, stride: int, panel: Any, depth: int, start: Any) -> tuple[Any, ...]:
    """`_tile` in chains of `CHAIN` products, whose sums are then added."""
    totals, zero = (start, start, start, start, start, start), _zeros(rows)
    for done in range(0, depth, CHAIN):
        totals = _added(totals, _tile(rows + done, stride, 1, panel + done * _WIDE, min(depth - done, CHAIN), zero))
    return totals


@inline
def _load(pointer: Any, count: int) -> Any:
    """With zeros beyond `count`: stray subnormals there would slow the arithmetic."""
    vector = simd.load(pointer, count)
    return vector if count >= LANES else simd.where(simd.lane_numbers(LANES) < count, vector, 0)


@inline
def _zeros(like: Any) -> Any:
    """A row of a tile."""
    return simd.cast(simd.lane_numbers(_WIDE) * 0, like)


@inline
def _ceil_div(size: int, block: int) -> int:
    return (size + block - 1) // block


@inline
def _my_share(first: int, last: int, before: int, cost: int, count: int) -> tuple[int, int]:
    """Of `count` jobs of equal `cost` that follow `before` units of work, those that begin in `range(first, last)`."""
    return min(_ceil_div(max(first - before, 0), cost), count), min(_ceil_div(max(last - before, 0), cost), count)


@inline
def _pack_weight(panels: Any, matrix: Any, width: int, depth: int, width_stride: int, depth_stride: int) -> None:
    """Lays `width` rows of `matrix` out as `[panel, depth, _WIDE]`, reading along whichever side is contiguous."""
    if width % _WIDE:
        for inner in range(depth):
            simd.store(panels + (width // _WIDE * depth + inner) * _WIDE, _zeros(panels), _WIDE)
    if width_stride == 1:
        for inner in range(depth):
            for at in range(0, width, LANES):
                vector = _load(matrix + (inner * depth_stride + at), width - at)
                simd.store(panels + ((at & -_WIDE) * depth + inner * _WIDE + at % _WIDE), vector, LANES)
        return
    for at in range(0, width, LANES):
        source, target = matrix + at * width_stride, panels + ((at & -_WIDE) * depth + at % _WIDE)
        squares = depth & -LANES if depth_stride == 1 and at + LANES <= width else 0
        for inner in range(0, squares, LANES):
            simd.transpose(target + inner * _WIDE, _WIDE, source + inner, width_stride)
        for inner in range(squares, depth):
            for lane in range(min(width - at, LANES)):
                target[inner * _WIDE + lane] = source[lane * width_stride + inner * depth_stride]


@inline
def _gathered(source: Any, order: Any, place: int, count: int, k: int, stride: int) -> tuple[Any, Any]:
    """The row of a place, and one to prefetch."""
    return source + order[place] // k * stride, source + order[min(place + _AHEAD, count - 1)] // k * stride


@inline
def _pack_rows(rows: Any, stride: int, source: Any, order: Any, count: int, k: int, depth: int) -> None:
    """Gathers `count` rows, and repeats the last to fill its tile."""
    for place in range(_ceil_div(count, _TALL) * _TALL):
        row, upcoming = _gathered(source, order, min(place, count - 1), count, k, depth)
        for at in range(0, depth, LANES):
            simd.prefetch(upcoming + at)
            simd.store(rows + (place * stride + at), simd.load(row + at, depth - at), LANES)


@inline
def _bias(bias: Any, position: int, count: int, like: Any) -> Any:
    return _zeros(like) if bias is None else simd.load_lanes(bias + position, count, _WIDE)


@inline
def _four_dots(row: Any, weights: tuple[Any, ...], start: int, end: int) -> tuple[Any, ...]:
    """The products of `row[start:end]` with four rows of a weight, each summed lane by lane."""
    sum0 = sum1 = sum2 = sum3 = simd.cast(0, row)
    for at in range(start, end, LANES):
        vector = _load(row + at, end - at)
        sum0 = simd.multiply_add(vector, _load(weights[0] + at, end - at), sum0)
        sum1 = simd.multiply_add(vector, _load(weights[1] + at, end - at), sum1)
        sum2 = simd.multiply_add(vector, _load(weights[2] + at, end - at), sum2)
        sum3 = simd.multiply_add(vector, _load(weights[3] + at, end - at), sum3)
    return sum0, sum1, sum2, sum3


@inline
def _multiply_few(out: Any, rows: Any, stride: int, count: int, matrix: Any, width_stride: int, span: Any) -> None:
    """Dot products with the weight where it lies, for a run too short to repay transposing it."""
    bias, bias_start, left, right, width, depth = span
    zero = simd.cast(0, rows)
    for column in range(left, right, 4):
        last, top = min(right - 1 - column, 3), matrix + column * width_stride
        weights = top, top + min(1, last) * width_stride, top + min(2, last) * width_stride, top + last * width_stride
        for place in range(count):
            sums = zero, zero, zero, zero
            for done in range(0, depth, LANE_CHAIN):
                sums = _added(sums, _four_dots(rows + place * stride, weights, done, min(done + LANE_CHAIN, depth)))
            totals = sum_lanes(sums[0]), sum_lanes(sums[1]), sum_lanes(sums[2]), sum_lanes(sums[3])
            for step in range(last + 1):
                start = simd.lane(_bias(bias, bias_start + column + step, 1, rows), 0)
                out[place * width + column + step] = totals[step] + start


@inline
def _multiply(
    first: int, last: int, source: Any, weight: Any, bias: Any, order: Any, offsets: Any, out: Any, sizes: Any
) -> None:
    """A job is one panel of columns for one piece of a run, and costs the piece's length."""
    branches, width, depth, k, branch_stride, width_stride, depth_stride, block_rows, block_width, few = sizes
    across, stride = _ceil_div(width, _WIDE), (_ceil_div(depth, LANES) | 1) * LANES  # Odd: rows use other cache sets.
    zero = simd.lane(simd.cast(0, source), 0)
    panels = allocate(block_width * depth + block_rows * stride, zero)
    rows = panels + block_width * depth
    for branch in range(branches):
        matrix = weight + branch * branch_stride
        for start in range(offsets[branch], offsets[branch + 1], _LONGEST_PIECE):
            end = min(start + _LONGEST_PIECE, offsets[branch + 1])
            first_panel, last_panel = _my_share(first, last, start * across, end - start, across)
            for left in range(first_panel * _WIDE, last_panel * _WIDE, block_width):
                right = min(left + block_width, last_panel * _WIDE, width)
                if depth_stride == 1 and end - start <= min(few, block_rows):
                    _pack_rows(rows, stride, source, order + start, end - start, k, depth)
                    span = (bias, branch * width, left, right, width, depth)
                    _multiply_few(out + start * width, rows, stride, end - start, matrix, width_stride, span)
                    continue
                _pack_weight(panels, matrix + left * width_stride, right - left, depth, width_stride, depth_stride)
                for top in range(start, end, block_rows):
                    count = min(block_rows, end - top)
                    _pack_rows(rows, stride, source, order + top, count, k, depth)
                    for at in range(left, right, _WIDE):
                        initial = _bias(bias, branch * width + at, right - at, source)
                        for row in range(0, count, _TALL):
                            sums = _deep_tile(rows + row * stride, stride, panels + (at - left) * depth, depth, initial)
                            for step in range(min(_TALL, count - row)):
                                simd.store(out + ((top + row + step) * width + at), sums[step], right - at)
    release(panels)


@inline
def _pack_pairs(panels: Any, source: Any, gates: Any, order: Any, count: int, k: int, stride: int, width: int) -> None:
    """Lays `width` columns of `count` gathered rows out as `[panel, count, LANES]`, with `_PAIR` to a panel."""
    for place in range(count):
        target, (row, upcoming) = panels + place * LANES, _gathered(source, order, place, count, k, stride)
        for at in range(0, width, _PAIR):
            simd.prefetch(upcoming + at)
            simd.store(target, gated(_load(row + at, width - at), gates, order[place]), LANES)
            target = target + count * LANES


@inline
def _pack_panels(panels: Any, source: Any, order: Any, count: int, k: int, stride: int, width: int) -> None:
    """The same as `[panel, count, _WIDE]`."""
    for place in range(count):
        row, upcoming = _gathered(source, order, place, count, k, stride)
        for at in range(0, _ceil_div(width, _WIDE) * _WIDE, LANES):
            simd.prefetch(upcoming + at)
            vector = _load(row + at, width - at) if at < width else simd.cast(0, source)
            simd.store(panels + ((at & -_WIDE) * count + place * _WIDE + at % _WIDE), vector, LANES)


@inline
def _outer(
    first: int, last: int, left: Any, right: Any, gates: Any, order: Any, offsets: Any, out: Any, sizes: Any
) -> None:
    """A job is `_PAIR` rows of one branch's result. A run is summed in blocks, so that a long sum does not stall."""
    branches, height, width, left_k, right_k, block_entries, block_height, block_width = sizes
    down, zero = _ceil_div(height, _PAIR), _zeros(left)
    left_size = block_height // _PAIR * LANES * block_entries
    lefts = allocate(left_size + block_width * (block_entries + block_height), simd.lane(zero, 0))
    rights, totals = lefts + left_size, lefts + (left_size + block_width * block_entries)
    for branch in range(branches):
        start, end = offsets[branch], offsets[branch + 1]
        before = (start + branch * _COST_OF_BRANCH) * down
        first_pair, last_pair = _my_share(first, last, before, end - start + _COST_OF_BRANCH, down)
        for top in range(first_pair * _PAIR, last_pair * _PAIR, block_height):
            tall = min(top + block_height, last_pair * _PAIR, height) - top
            for side in range(0, width, block_width):
                wide, corner = min(block_width, width - side), out + ((branch * height + top) * width + side)
                for place in range(start, max(end, start + 1), block_entries):  # An empty run writes zeros.
                    count, total = min(block_entries, end - place), totals
                    _pack_pairs(lefts, left + top, gates, order + place, count, left_k, height, tall)
                    _pack_panels(rights, right + side, order + place, count, right_k, width, wide)
                    for row in range(0, tall, _TALL):
                        columns = lefts + (row // _PAIR * count * LANES + row % _PAIR)
                        for at in range(0, wide, _WIDE):
                            sums = _tile(columns, 1, LANES, rights + at * count, count, zero)
                            for step in range(min(_TALL, tall - row)):
                                vector = (
                                    sums[step] if place == start else sums[step] + simd.load_lanes(total, _WIDE, _WIDE)
                                )
                                if place + count < end:
                                    simd.store(total, vector, _WIDE)
                                else:
                                    simd.store(corner + ((row + step) * width + at), vector, wide - at)
                                total = total + _WIDE
    release(lefts)


_run_multiply, _run_outer = parallel(_multiply), parallel(_outer)


@kernel
def multiply(team: Team, source: Any, weight: Any, bias: Any, order: Any, offsets: Any, out: Any, sizes: Any) -> None:
    work = offsets[sizes[0]] * _ceil_div(sizes[1], _WIDE)
    _run_multiply(team, work, (source, weight, bias, order, offsets, out, sizes))


@kernel
def outer(team: Team, left: Any, right: Any, gates: Any, order: Any, offsets: Any, out: Any, sizes: Any) -> None:
    work = (offsets[sizes[0]] + sizes[0] * _COST_OF_BRANCH) * _ceil_div(sizes[1], _PAIR)
    _run_outer(team, work, (left, right, gates, order, offsets, out, sizes))


def whole_tiles(rows: int, columns: int) -> tuple[int, int]:
    """The sides of a block, rounded up to what the kernels need."""
    return max(-(-rows // _PAIR), 1) * _PAIR, max(-(-columns // _WIDE), 1) * _WIDE
