"""What the decoding kernels share: split-K attention (flash decoding), with a second kernel that combines the splits.

The *rows* of a KV head are the queries of all heads that share it. A program owns a tile of rows and one *split* of the
tokens, so one sequence fills the device, and each code is read once. Its *state* is each row's maximum score, sum of
weights and weighted values. It leaves those in `partials`: first all weighted values, and behind them the two others.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launcher, any_stride
from ..numerics import dot, narrow, steps, widen
from .tiles import padded

_SPLITS_PER_STEP = 64

Softmax = tuple[float, float | None, Tensor | None]
"""The scale of the scores, any soft cap, and any contiguous sinks."""


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` spends three more instructions on subnormal results, which a softmax does not need."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _shift(maximum: tl.tensor) -> tl.tensor:
    """What to subtract from scores before `exp`. A fully masked row then gets zeros, and not NaN."""
    return tl.where(maximum == -float("inf"), 0, maximum)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0, where `1 - exp` would cancel, it is a polynomial. The interpreter has no libdevice."""
    square = x * x
    series = (-5.70498872745e-3 * square + 2.06390887954e-2) * square - 5.37397155531e-2
    series = ((series * square + 1.33314422036e-1) * square - 3.33332819422e-1) * square + 1
    decay = _exp(-2 * tl.abs(x))
    magnitude = (1 - decay) / (1 + decay)
    return tl.where(tl.abs(x) < 0.625, x * series, tl.where(x < 0, -magnitude, magnitude))


@triton.jit
def _matmul(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """As `dot`. Without tensor cores that would hold entire rows and columns in each thread, and spill."""
    if PRECISION == "scalar":
        result = tl.sum(widen(left)[:, :, None] * widen(right)[None, :, :], 1)
        if total is not None:
            result += total
    else:
        result = dot(left, right, total, PRECISION)
    return result


@triton.jit
def locate(kv_heads: tl.tensor, queries: tl.tensor, rows: tl.tensor, splits: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """The program's KV head and split. Then its sequence, and for each row the head, the query, and if there is one."""
    program = tl.program_id(0)
    row_tiles = tl.cdiv(rows, ROWS)
    batch_head = program // row_tiles // splits
    kv_head = (batch_head % kv_heads).to(tl.int64)
    row = program % row_tiles * ROWS + tl.arange(0, ROWS)
    index = (
        (batch_head // kv_heads).to(tl.int64),
        kv_head * (rows // queries) + row // queries,
        row % queries,
        row < rows,
    )
    return kv_head, program // row_tiles % splits, index


@triton.jit
def row_offsets(index: tl.tuple, strides: tl.tuple) -> tl.tensor:
    return (index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2])[:, None]


@triton.jit
def load_queries(
    query: tl.tensor, strides: tl.tuple, index: tl.tuple, FEATURES: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    feature = tl.arange(0, PADDED)[None, :]
    return tl.load(
        query + (row_offsets(index, strides) + feature * strides[3]), index[3][:, None] & (feature < FEATURES), 0
    )


@triton.jit
def empty_state(ROWS: tl.constexpr, PADDED: tl.constexpr) -> tl.tuple:
    return (
        tl.full((ROWS,), -float("inf"), tl.float32),
        tl.zeros((ROWS,), tl.float32),
        tl.zeros((ROWS, PADDED), tl.float32),
    )


@triton.jit
def attend_tile(
    state: tl.tuple,
    tiles: tl.tuple,
    is_visible: tl.tensor,
    masking: tl.tuple,
    column: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """The state after one more tile of tokens. `tiles` has the queries, the transposed keys, and the values.

    `masking` has whether there is a mask, the mask, its strides and the index of the rows. That is not compiled in, as
    a model with a sliding window begins to pass a mask in the middle of a generation.
    """
    old_maximum, total, weighted = state
    query_tile, key_tile, value_tile = tiles
    masked, mask, strides, index = masking
    scores = _matmul(query_tile, key_tile, None, PRECISION) * scale
    if softcap is not None:
        scores = _tanh(scores / softcap) * softcap
    if masked:
        mask_tile = tl.load(mask + (row_offsets(index, strides) + column[None, :] * strides[3]), is_visible, 0)
        if mask_tile.dtype.is_floating():
            scores += widen(mask_tile).to(tl.float32)
        else:
            is_visible = mask_tile != 0
    scores = tl.where(is_visible, scores, -float("inf"))
    maximum = tl.maximum(old_maximum, tl.max(scores, 1))
    weights = _exp(scores - _shift(maximum)[:, None])
    correction = _exp(old_maximum - _shift(maximum))
    weighted = _matmul(narrow(weights, query_tile.dtype), value_tile, weighted * correction[:, None], PRECISION)
    return maximum, total * correction + tl.sum(weights, 1), weighted


@triton.jit
def store_state(
    partials: tl.tensor, state: tl.tuple, slot: tl.tensor, is_row: tl.tensor, rows: tl.tensor, FEATURES: tl.constexpr
) -> None:
    """A row's `slot` is its number in the result, times the splits, plus its split."""
    maximum, total, weighted = state
    statistics = partials + (tl.num_programs(0) // tl.cdiv(rows, slot.shape[0])).to(tl.int64) * rows * FEATURES
    column = tl.arange(0, weighted.shape[1])[None, :]
    tl.store(partials + (slot[:, None] * FEATURES + column), weighted, is_row[:, None] & (column < FEATURES))
    tl.store(statistics + 2 * slot, maximum, is_row)
    tl.store(statistics + 2 * slot + 1, total, is_row)


@triton.jit(do_not_specialize=["splits", "heads", "head_rows"])
def _combine_splits(
    result: tl.tensor,
    partials: tl.tensor,
    sinks: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    head_rows: tl.tensor,
    FEATURES: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """A program owns one row of the result. It reads `SPLITS` of the row's partial results at a time, always in the
    same order, so the bits are reproducible. Each `head_rows` rows in turn have the sink of the next head."""
    row = tl.program_id(0).to(tl.int64)
    statistics = partials + tl.num_programs(0).to(tl.int64) * splits * FEATURES
    column = tl.arange(0, PADDED)
    maximum = tl.full((), -float("inf"), tl.float32)
    total = tl.zeros((), tl.float32)
    if sinks is not None:
        maximum = widen(tl.load(sinks + row // head_rows % heads)).to(tl.float32)
        total += 1
    weighted = tl.zeros((PADDED,), tl.float32)
    for first in steps(0, splits, SPLITS):
        split = first + tl.arange(0, SPLITS)
        slot = row * splits + split
        in_bounds = (split[:, None] < splits) & (column[None, :] < FEATURES)
        partial = tl.load(partials + (slot[:, None] * FEATURES + column[None, :]), in_bounds, 0)
        maxima = tl.load(statistics + 2 * slot, split < splits, -float("inf"))
        totals = tl.load(statistics + 2 * slot + 1, split < splits, 0)
        old_maximum = maximum
        maximum = tl.maximum(maximum, tl.max(maxima, 0))
        weights = _exp(maxima - _shift(maximum))
        correction = _exp(old_maximum - _shift(maximum))
        total = total * correction + tl.sum(totals * weights, 0)
        weighted = weighted * correction + tl.sum(partial * weights[:, None], 0)
    weighted /= tl.where(total == 0, 1, total)
    tl.store(result + (row * FEATURES + column), narrow(weighted, result.dtype.element_ty), column < FEATURES)


def prepare_combine(features: int) -> Launcher:
    # Fused into a sum's first step, a product would round otherwise in each of the threads that hold that sum.
    return Launcher(
        _combine_splits, FEATURES=features, PADDED=padded(features), SPLITS=_SPLITS_PER_STEP, enable_fp_fusion=False
    )


def any_mask(strides: tuple[int, ...]) -> tuple[int, ...]:
    return *map(any_stride, strides[:3]), strides[3]


def count_splits(programs: int, row_tiles: int, rows: int, tokens: int, tile: int) -> int:
    """For about so many programs. A split has many tokens for each row, which keeps the partial results small."""
    return min(-(-programs // row_tiles), -(-tokens // max(tile, 32 * rows)))
