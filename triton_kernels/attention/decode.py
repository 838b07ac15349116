"""Split-K decoding attention (flash decoding) that reads the codes: one kernel for the splits, one to combine them.

A kernel's `LAYOUT` is a tuple of constants, which `_layout_constants` makes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import AnyAddress, Launcher, all_registers, any_stride, power_of_two
from ..numerics import dot, narrow, steps, widen
from ..quantized.dequantize import decode
from ..targets import LEAST_SIDE, Gpu, gpu_of

MAX_FEATURES = 256
_QUERY_BYTES = 8192  # Of a tile of rows with 128 features or more. With more, registers spill.
_MAX_SCALES = 64  # And zero points, of a token. More take half of those registers.
_SPLITS_PER_STEP = 64
_MAX_SCALAR_ROWS = 4
_SCALAR_PRODUCTS = 32  # That a thread holds at once, without tensor cores.


class Config(NamedTuple):
    tile: int  # Tokens, for 16 rows of 128 features in 16 bits.
    programs: int  # About so many, if there are tokens enough.
    num_warps: int


class Layout(NamedTuple):
    """How the keys or the values are stored."""

    format: str
    bits: int
    features: int
    block_shape: tuple[int, ...]  # Of positive sizes.
    scale_dtypes: tuple[torch.dtype, ...]  # Of the scales, and of any zero points.

    @property
    def padded_features(self) -> int:
        return max(power_of_two(self.features), 16)

    @property
    def group(self) -> int:
        """The features for which a scale is loaded once: the largest power of two that never spans two blocks."""
        block = self.block_shape[3]
        return self.padded_features if block >= self.features else block & -block


def _layout_constants(layout: Layout) -> tuple[Any, ...]:
    return layout.format, layout.bits, layout.features, layout.padded_features, layout.group, *layout.block_shape


@triton.jit
def _load_scales(
    scales: tl.tensor, strides: tl.tuple, index: tl.tuple, is_live: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """`[tokens, PADDED]` scales or zero points."""
    FEATURES: tl.constexpr = LAYOUT[2]
    PADDED: tl.constexpr = LAYOUT[3]
    GROUP: tl.constexpr = LAYOUT[4]
    SEQUENCE_BLOCK: tl.constexpr = LAYOUT[5]
    HEAD_BLOCK: tl.constexpr = LAYOUT[6]
    TOKEN_BLOCK: tl.constexpr = LAYOUT[7]
    FEATURE_BLOCK: tl.constexpr = LAYOUT[8]
    sequence, head, token = index
    scales += sequence // SEQUENCE_BLOCK * strides[0] + head // HEAD_BLOCK * strides[1]
    block = tl.minimum(tl.arange(0, PADDED // GROUP) * GROUP, FEATURES - 1) // FEATURE_BLOCK
    offsets = token[:, None] // TOKEN_BLOCK * strides[2] + block[None, :] * strides[3]
    loaded = tl.load(scales + offsets, is_live[:, None], 0)
    loaded = (widen(loaded) if loaded.dtype.is_floating() else loaded).to(tl.float32)
    repeated = tl.broadcast_to(loaded[:, :, None], (token.shape[0], PADDED // GROUP, GROUP))
    return tl.reshape(repeated, (token.shape[0], PADDED))


@triton.jit
def _load_tile(
    cache: tl.tuple, strides: tl.tuple, index: tl.tuple, is_live: tl.tensor, dtype: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    """`[tokens, PADDED]` dequantized values, with zeros for dead tokens and beyond the features."""
    FORMAT: tl.constexpr = LAYOUT[0]
    BITS: tl.constexpr = LAYOUT[1]
    FEATURES: tl.constexpr = LAYOUT[2]
    PADDED: tl.constexpr = LAYOUT[3]
    PACKING: tl.constexpr = 8 // BITS
    sequence, head, token = index
    codes = cache[0] + (sequence * strides[0][0] + head * strides[0][1])
    byte = tl.arange(0, PADDED // PACKING)[None, :]
    in_bounds = is_live[:, None] & (byte < (FEATURES + PACKING - 1) // PACKING)
    fields = tl.load(codes + (token[:, None] * strides[0][2] + byte), in_bounds, 0).to(tl.int32)
    if PACKING > 1:
        fields = tl.reshape(fields[:, :, None] >> tl.arange(0, PACKING)[None, None, :] * BITS, (token.shape[0], PADDED))
    values = decode(fields, FORMAT, BITS).to(tl.float32)
    if len(cache) > 2:
        values -= _load_scales(cache[2], strides[2], index, is_live, LAYOUT)
    values *= _load_scales(cache[1], strides[1], index, is_live, LAYOUT)
    if FEATURES < PADDED:
        values = tl.where(tl.arange(0, PADDED)[None, :] < FEATURES, values, 0)
    return narrow(values, dtype)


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
    decay = tl.exp(-2 * tl.abs(x))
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


@triton.jit(do_not_specialize=["tokens", "splits", "causal", "masked"])
def _attend_splits(
    query: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    mask: tl.tensor,
    lengths: tl.tensor,
    partials: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    mask_strides: tl.tuple,
    kv_heads: tl.tensor,
    queries: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    splits: tl.tensor,
    causal: tl.tensor,
    masked: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
    HUGE: tl.constexpr,
) -> None:
    """The rows of a KV head are the queries of all heads that share it. A program owns `ROWS` of them and one of
    `splits` equal ranges of the live tokens, so one sequence fills the device, and each code is read once.

    For each row it fills a slot of `partials` with the weighted values. Behind all slots lie their statistics: the
    maximum score and the sum of the weights. Whether it is `masked` is not compiled in, as a model with a sliding
    window begins to pass a mask in the middle of a generation.
    """
    KEY_FEATURES: tl.constexpr = KEYS[2]
    KEY_PADDED: tl.constexpr = KEYS[3]
    VALUE_FEATURES: tl.constexpr = VALUES[2]
    VALUE_PADDED: tl.constexpr = VALUES[3]
    program = tl.program_id(0)
    row_tiles = tl.cdiv(rows, ROWS)
    split = program // row_tiles % splits
    batch_head = (program // row_tiles // splits).to(tl.int64)
    sequence = batch_head // kv_heads
    kv_head = batch_head % kv_heads
    row = program % row_tiles * ROWS + tl.arange(0, ROWS)
    head = kv_head * (rows // queries) + row // queries
    position = row % queries

    length = tokens
    if lengths is not None:
        given = tl.load(lengths + sequence)
        tl.device_assert((given >= 0) & (given <= tokens), "quantized_attention: lengths must fit the tokens")
        length = tl.minimum(tl.maximum(given, 0), tokens).to(tokens.dtype)
    split_tokens = tl.cdiv(tl.cdiv(length, splits), TILE) * TILE
    first = tl.minimum(split * split_tokens, length)
    visible = length - causal * (queries - 1 - position)
    end = first + tl.minimum(split_tokens, length - first)

    feature = tl.arange(0, KEY_PADDED)[None, :]
    query_row = sequence * query_strides[0] + head * query_strides[1] + position * query_strides[2]
    query_tile = tl.load(
        query + (query_row[:, None] + feature * query_strides[3]), (row[:, None] < rows) & (feature < KEY_FEATURES), 0
    )
    maximum = tl.full((ROWS,), -float("inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    weighted = tl.zeros((ROWS, VALUE_PADDED), tl.float32)
    for start in steps(first, end, TILE):
        token = (start + tl.arange(0, TILE)).to(tl.int64 if HUGE else tl.int32)
        index = (sequence, kv_head, token)
        is_live = token < end
        key_tile = _load_tile(keys, key_strides, index, is_live, query_tile.dtype, KEYS)
        value_tile = _load_tile(values, value_strides, index, is_live, query_tile.dtype, VALUES)
        scores = _matmul(query_tile, tl.trans(key_tile), None, PRECISION) * scale
        if softcap is not None:
            scores = _tanh(scores / softcap) * softcap
        is_visible = token[None, :] < tl.where(row < rows, tl.minimum(visible, end), 0)[:, None]
        if masked:
            mask_row = sequence * mask_strides[0] + head * mask_strides[1] + position * mask_strides[2]
            mask_tile = tl.load(mask + (mask_row[:, None] + token[None, :] * mask_strides[3]), is_visible, 0)
            if mask_tile.dtype.is_floating():
                scores += widen(mask_tile).to(tl.float32)
            else:
                is_visible = mask_tile != 0
        scores = tl.where(is_visible, scores, -float("inf"))
        old_maximum = maximum
        maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights = tl.exp(scores - _shift(maximum)[:, None])
        correction = tl.exp(old_maximum - _shift(maximum))
        total = total * correction + tl.sum(weights, 1)
        weighted = _matmul(narrow(weights, query_tile.dtype), value_tile, weighted * correction[:, None], PRECISION)

    statistics = partials + (tl.num_programs(0) // row_tiles).to(tl.int64) * rows * VALUE_FEATURES
    slot = (batch_head * rows + row) * splits + split
    column = tl.arange(0, VALUE_PADDED)[None, :]
    tl.store(
        partials + (slot[:, None] * VALUE_FEATURES + column),
        weighted,
        (row[:, None] < rows) & (column < VALUE_FEATURES),
    )
    tl.store(statistics + 2 * slot, maximum, row < rows)
    tl.store(statistics + 2 * slot + 1, total, row < rows)


@triton.jit(do_not_specialize=["splits", "heads", "queries"])
def _combine_splits(
    result: tl.tensor,
    partials: tl.tensor,
    sinks: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    FEATURES: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """A program owns one row of the result. It reads `SPLITS` of the row's partial results at a time, always in the
    same order, so the bits are reproducible."""
    row = tl.program_id(0).to(tl.int64)
    statistics = partials + tl.num_programs(0).to(tl.int64) * splits * FEATURES
    column = tl.arange(0, PADDED)
    maximum = tl.full((), -float("inf"), tl.float32)
    total = tl.zeros((), tl.float32)
    if sinks is not None:
        maximum = widen(tl.load(sinks + row // queries % heads)).to(tl.float32)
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
        weights = tl.exp(maxima - _shift(maximum))
        correction = tl.exp(old_maximum - _shift(maximum))
        total = total * correction + tl.sum(totals * weights, 0)
        weighted = weighted * correction + tl.sum(partial * weights[:, None], 0)
    weighted /= tl.where(total == 0, 1, total)
    tl.store(result + (row * FEATURES + column), narrow(weighted, result.dtype.element_ty), column < FEATURES)


def _any_window(cache: tuple[Tensor, ...]) -> tuple[Any, ...]:
    """A sliding window moves by tokens. So codes stay aligned if a token's are, and scales do not."""
    codes, *scales = cache
    return codes if codes.stride(2) % 16 == 0 else AnyAddress(codes), *map(AnyAddress, scales)


def _any_capacity(strides: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
    """The strides of sequences and heads are that of a token, times the cache's capacity."""
    return tuple((*(any_stride(outer, each[2] % 16 == 0) for outer in each[:2]), *each[2:]) for each in strides)


def _any_mask(strides: tuple[int, ...]) -> tuple[int, ...]:
    return *map(any_stride, strides[:3]), strides[3]


_DRIFTING: dict[str, Callable[[Any], Any]] = {
    "keys": _any_window,
    "values": _any_window,
    "mask": AnyAddress,
    "key_strides": _any_capacity,
    "value_strides": _any_capacity,
    "mask_strides": _any_mask,
}


class _Tiles(NamedTuple):
    rows: int
    tokens: int
    precision: str
    num_stages: int


def _fit(config: Config, gpu: Gpu, itemsize: int, rows: int, layouts: tuple[Layout, ...], mask_bytes: int) -> _Tiles:
    """The largest tiles within `config` that `gpu` can hold, in its registers and in its shared memory."""
    scales = 0
    token_bytes = 0
    for layout in layouts:
        groups = layout.padded_features // layout.group
        scales += groups * len(layout.scale_dtypes)
        token_bytes += layout.padded_features * layout.bits // 8
        token_bytes += groups * sum(max(dtype.itemsize, 4) for dtype in layout.scale_dtypes)
    features = max(layout.features for layout in layouts)
    padded = max(power_of_two(features), LEAST_SIDE)
    max_rows = _QUERY_BYTES // (max(padded, 128) * itemsize)
    if scales > _MAX_SCALES:
        max_rows //= 2
    if not gpu.has_tensor_cores or max_rows < LEAST_SIDE:
        rows = min(rows, _MAX_SCALAR_ROWS)
        tokens = _SCALAR_PRODUCTS * 32 * config.num_warps // (max(rows, 2) * padded)
        return _Tiles(rows, min(max(tokens, 1), config.tile), "scalar", 1)
    # Three products of TensorFloat-32 are as exact as one of float32, and take each operand in two halves.
    precision = "tf32x3" if gpu.has_tf32 else "ieee"
    operand_bytes = 8 if itemsize == 4 and gpu.has_tf32 else itemsize
    rows = min(max(rows, LEAST_SIDE), max_rows)
    tokens = max(config.tile * max_rows // (2 * rows), LEAST_SIDE)
    if features < padded:  # Their masks take registers too.
        rows = LEAST_SIDE
    stages = 3 if gpu.has_tf32 else 2  # Triton's defaults, for NVIDIA and for AMD.

    def shared_bytes() -> int:
        operands = (rows * padded + tokens * padded + rows * tokens) * operand_bytes
        return operands + (stages - 1) * tokens * token_bytes + rows * tokens * mask_bytes

    while shared_bytes() > gpu.shared_bytes and stages > 1:
        if tokens > LEAST_SIDE:
            tokens //= 2
        else:
            stages -= 1
    return _Tiles(rows, tokens, precision, stages)


class Attend(Protocol):
    def __call__(
        self,
        query: Tensor,
        tensors: tuple[tuple[Tensor, ...], tuple[Tensor, ...], Tensor, Tensor | None],
        strides: tuple[tuple[Any, ...], ...],
        sizes: tuple[int, ...],
        masked: int,
        softmax: tuple[float, float | None, Tensor | None],
        /,
    ) -> Tensor:
        """Gives `[batch, heads, queries, features of the values]`.

        Args:
            tensors: The keys and the values, each as integer codes with adjacent features, scales and any zero points.
                Then the mask, which is read only if `masked`, and contiguous lengths.
            strides: Of the query, the keys, the values and the mask.
            sizes: The batch, heads, queries, KV heads and tokens.
            softmax: The scale of the scores, any soft cap, and any contiguous sinks.
        """


def prepare(
    config: Config,
    *,
    device: torch.device,
    dtype: torch.dtype,
    rows: int,
    key_layout: Layout,
    value_layout: Layout,
    mask_dtype: torch.dtype | None,
    causal: bool,
    has_lengths: bool,
    is_huge: bool,
) -> Attend:
    """The launcher, with tiles for about `rows` queries on each KV head. If `is_huge`, token offsets take 64 bits."""
    mask_bytes = 1 if mask_dtype is None else mask_dtype.itemsize
    tiles = _fit(config, gpu_of(device), dtype.itemsize, power_of_two(rows), (key_layout, value_layout), mask_bytes)
    tile_rows, tile_tokens, _, _ = tiles
    features = value_layout.features
    programs = config.programs
    is_causal = int(causal)
    attend_splits = Launcher(
        _attend_splits,
        _DRIFTING,
        KEYS=_layout_constants(key_layout),
        VALUES=_layout_constants(value_layout),
        ROWS=tile_rows,
        TILE=tile_tokens,
        PRECISION=tiles.precision,
        HUGE=is_huge,
        num_warps=config.num_warps,
        num_stages=tiles.num_stages,
        **all_registers(),
        **({"debug": True, "sanitize_overflow": False} if has_lengths else {}),  # For the assertion.
    )
    combine_splits = Launcher(
        _combine_splits,
        FEATURES=features,
        PADDED=value_layout.padded_features,
        SPLITS=_SPLITS_PER_STEP,
        # Fused into a sum's first step, a product would round otherwise in each of the threads that hold that sum.
        enable_fp_fusion=False,
    )

    def launch(query: Tensor, tensors: Any, strides: Any, sizes: tuple[int, ...], masked: int, softmax: Any) -> Tensor:
        scale, softcap, sinks = softmax
        batch, heads, queries, kv_heads, tokens = sizes
        rows = heads // kv_heads * queries
        result_rows = batch * heads * queries
        row_tiles = batch * kv_heads * -(-rows // tile_rows)
        # A split has many tokens for each row, which keeps the partial results small.
        splits = min(-(-programs // row_tiles), -(-tokens // max(tile_tokens, 32 * rows)))
        partials = query.new_empty(result_rows * splits * (features + 2), dtype=torch.float32)
        scalars = (kv_heads, queries, rows, tokens, splits, is_causal, masked, scale, softcap)
        attend_splits(row_tiles * splits, query, *tensors, partials, *strides, *scalars)
        result = query.new_empty(batch, heads, queries, features)
        combine_splits(result_rows, result, partials, sinks, splits, heads, queries)
        return result

    return launch
