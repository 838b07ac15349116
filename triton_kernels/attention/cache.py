"""Decoding attention on a KV cache: its blocks of codes and its newest floats, in one launch."""

from typing import Any, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import AnyAddress, Launcher
from ..numerics import narrow, steps, widen
from ..targets import LEAST_SIDE
from . import split_k
from .cache_layout import BLOCK, RECENT, Layout, coded, flip_signs
from .codes import dequantize, float_bits, load_fields
from .tiles import Config, Queries, fit, padded


@triton.jit
def _wrapped(slot: tl.tensor, size: tl.tensor) -> tl.tensor:
    """`slot % size`, below twice the size."""
    return tl.where(slot < size, slot, slot - size)


@triton.jit
def _load_codes(
    rows: tl.tensor, word: tl.tensor, in_bounds: tl.tensor, BITS: tl.constexpr, WORD: tl.constexpr
) -> tl.tensor:
    index = word[:, None] * (WORD // BITS) + tl.arange(0, WORD // BITS)[None, :]
    return flip_signs(load_fields(rows, word, in_bounds, BITS, WORD), index, BITS)


@triton.jit
def _load_keys(
    buffers: tl.tuple,
    block: tl.tensor,
    is_live: tl.tensor,
    first: tl.tensor,
    CODES: tl.constexpr,
    KEYS: tl.constexpr,
    RUN: tl.constexpr,
    WORD: tl.constexpr,
) -> tl.tensor:
    """`[channels, tokens]`, with `RUN` tokens of each block from its `first` on. A thread's codes have one scale."""
    BITS: tl.constexpr = CODES[1]
    FEATURES: tl.constexpr = KEYS[0]
    codes, scales, pattern = buffers
    channel = tl.arange(0, KEYS[1])[:, None]
    in_bounds = is_live[None, :] & (channel < FEATURES)
    word = tl.arange(0, RUN * BITS // WORD)
    if RUN < BLOCK:
        word += first * BITS // WORD
    rows = codes + (block[None, :] * FEATURES + channel) * (BLOCK * BITS // 8)
    fields = tl.reshape(_load_codes(rows, word, in_bounds[:, :, None], BITS, WORD), (KEYS[1], block.shape[0], RUN))
    scales += block[None, :] * (2 * FEATURES) + channel
    factor = tl.load(scales, in_bounds, 0)[:, :, None]
    bias = tl.load(scales + FEATURES, in_bounds, 0)[:, :, None]
    return tl.reshape(dequantize(fields, factor, bias, pattern, CODES[0], BITS), (KEYS[1], block.shape[0] * RUN))


@triton.jit
def _load_values(
    buffers: tl.tuple,
    slot: tl.tensor,
    is_live: tl.tensor,
    CODES: tl.constexpr,
    VALUES: tl.constexpr,
    WORD: tl.constexpr,
) -> tl.tensor:
    """`[tokens, features]`, with zeros for dead tokens. A scale is loaded for each `RUN` of features."""
    BITS: tl.constexpr = CODES[1]
    FEATURES: tl.constexpr = VALUES[0]
    PADDED: tl.constexpr = VALUES[1]
    GROUP: tl.constexpr = VALUES[2]
    ARRAYS: tl.constexpr = VALUES[3]
    GROUPS: tl.constexpr = (FEATURES + GROUP - 1) // GROUP
    RUN: tl.constexpr = PADDED if GROUPS == 1 else GROUP & -GROUP
    WORDS: tl.constexpr = (FEATURES * BITS + WORD - 1) // WORD
    codes, scales, pattern = buffers
    word = tl.arange(0, PADDED * BITS // WORD)
    fields = _load_codes(codes + slot * (WORDS * WORD // 8), word, is_live[:, None] & (word < WORDS), BITS, WORD)
    fields = tl.reshape(fields, (slot.shape[0], PADDED // RUN, RUN))
    group = tl.minimum(tl.arange(0, PADDED // RUN) * RUN // GROUP, GROUPS - 1)[None, :]
    scales += (slot // BLOCK * (ARRAYS * GROUPS * BLOCK) + slot % BLOCK)[:, None] + group * BLOCK
    factor = tl.load(scales, is_live[:, None], 0)[:, :, None]
    bias = tl.load(scales + GROUPS * BLOCK, is_live[:, None], 0)[:, :, None] if ARRAYS == 2 else factor * -CODES[3]
    return tl.reshape(dequantize(fields, factor, bias, pattern, CODES[0], BITS), (slot.shape[0], PADDED))


@triton.jit
def _load_floats(rows: tl.tensor, is_live: tl.tensor, dtype: tl.constexpr, SIDE: tl.constexpr) -> tl.tensor:
    feature = tl.arange(0, SIDE[1])[None, :]
    return narrow(widen(tl.load(rows[:, None] + feature, is_live[:, None] & (feature < SIDE[0]), 0)), dtype)


@triton.jit(do_not_specialize=["length", "blocks", "slots", "end", "span", "mask_start", "masked", "splits", "causal"])
def _attend_cache(
    query: tl.tensor,
    partials: tl.tensor,
    key_codes: tl.tensor,
    key_scales: tl.tensor,
    value_codes: tl.tensor,
    value_scales: tl.tensor,
    recent: tl.tensor,
    mask: tl.tensor,
    length: tl.tensor,
    query_strides: tl.tuple,
    mask_strides: tl.tuple,
    blocks: tl.tensor,
    slots: tl.tensor,
    end: tl.tensor,
    span: tl.tensor,
    mask_start: tl.tensor,
    masked: tl.tensor,
    kv_heads: tl.tensor,
    queries: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    causal: tl.tensor,
    pattern: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    CODES: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    FLOAT_TILE: tl.constexpr,
    PRECISION: tl.constexpr,
    WORD: tl.constexpr,
    HUGE: tl.constexpr,
) -> None:
    """A program owns `ROWS` rows and one split, and leaves its state in `partials`. The last split has the floats.

    The others have equal ranges of the codes, which they dequantize `TILE` tokens at a time in registers. A tile is
    several blocks, or a part of one. The ranges follow from `length` if there is one, so the grid need not.
    """
    BITS: tl.constexpr = CODES[1]
    RUN: tl.constexpr = min(TILE, BLOCK)
    GROUPS: tl.constexpr = (VALUES[0] + VALUES[2] - 1) // VALUES[2]
    index_dtype: tl.constexpr = tl.int64 if HUGE else tl.int32
    dtype: tl.constexpr = query.dtype.element_ty
    kv_head, split, index = split_k.locate(kv_heads, queries, rows, splits, ROWS)
    sequence, head, position, is_row = index
    batch_head = sequence * kv_heads + kv_head
    if length is not None:
        end = tl.minimum(tl.maximum(tl.load(length), 0), end)
    tokens = end.to(index_dtype)
    boundary = coded(tokens)
    oldest = tokens - tl.minimum(span, tokens).to(index_dtype)
    visible = tl.where(is_row, tokens - causal * (queries - 1 - position), 0)[:, None]
    query_tile = split_k.load_queries(query, query_strides, index, KEYS[0], KEYS[1])
    masking = (masked, mask + -mask_start.to(tl.int64) * mask_strides[3], mask_strides, index)
    state = split_k.empty_state(ROWS, VALUES[1])

    if split == splits - 1:
        first_float = tl.maximum(oldest, boundary)
        for start in steps(first_float, tokens, FLOAT_TILE, num_stages=1):
            token = start + tl.arange(0, FLOAT_TILE)
            floats = recent + (batch_head * slots + token % RECENT) * (KEYS[0] + VALUES[0])
            float_keys = _load_floats(floats, token < tokens, dtype, KEYS)
            float_values = _load_floats(floats + KEYS[0], token < tokens, dtype, VALUES)
            tiles = (query_tile, tl.trans(float_keys), float_values)
            state = split_k.attend_tile(
                state, tiles, token[None, :] < visible, masking, token, scale, softcap, PRECISION
            )
    else:
        oldest = tl.minimum(tl.maximum(oldest, boundary - blocks.to(index_dtype) * BLOCK), boundary)
        aligned = oldest // RUN * RUN
        split_tokens = tl.cdiv(tl.cdiv(boundary - aligned, splits - 1), TILE) * TILE
        first = tl.minimum(aligned + split * split_tokens, boundary)
        last = tl.minimum(first + split_tokens, boundary)
        visible = tl.minimum(visible, last)
        laps = first // BLOCK - first // BLOCK % tl.maximum(blocks, 1)  # The blocks before this lap of the ring.
        earlier = batch_head * blocks
        keys = (key_codes + earlier * (KEYS[0] * BLOCK * BITS // 8), key_scales + earlier * (2 * KEYS[0]), pattern)
        values = (
            value_codes + earlier * (BLOCK * ((VALUES[0] * BITS + 7) // 8)),
            value_scales + earlier * (VALUES[3] * GROUPS * BLOCK),
            pattern,
        )
        for start in steps(first, last, TILE):
            run = start + tl.arange(0, TILE // RUN) * RUN
            block = _wrapped(run // BLOCK - laps, blocks)
            first_of_block = start - start // BLOCK * BLOCK
            key_tile = narrow(_load_keys(keys, block, run < last, first_of_block, CODES, KEYS, RUN, WORD), dtype)
            token = start + tl.arange(0, TILE)
            slot = _wrapped(token - laps * BLOCK, blocks.to(index_dtype) * BLOCK)
            is_live = (token >= oldest) & (token < last)
            value_tile = narrow(_load_values(values, slot, is_live, CODES, VALUES, WORD), dtype)
            is_visible = (token[None, :] >= oldest) & (token[None, :] < visible)
            tiles = (query_tile, key_tile, value_tile)
            state = split_k.attend_tile(state, tiles, is_visible, masking, token, scale, softcap, PRECISION)
    result_row = (sequence * queries + position) * kv_heads * (rows // queries) + head
    split_k.store_state(partials, state, result_row * splits + split, is_row, rows, VALUES[0])


class Attend(Protocol):
    def __call__(
        self,
        query: Tensor,
        operands: tuple[Any, ...],
        ranges: tuple[int, ...],
        sizes: tuple[int, ...],
        softmax: split_k.Softmax,
        /,
    ) -> Tensor:
        """Gives `[batch, queries, heads, features of the values]`.

        Args:
            operands: The five buffers, the mask, any length, and the strides of the query and of the mask.
            ranges: The kernel's arguments from `blocks` to `masked`.
            sizes: The batch, heads, queries, KV heads, and the most tokens that are attended to.
        """


def prepare(config: Config, problem: Queries, layout: Layout, *, is_aligned: bool, is_huge: bool) -> Attend:
    """The launcher. If `is_aligned`, the codes start on 4 bytes. If `is_huge`, offsets in a KV head take 64 bits."""
    features = layout.value_features
    widths = (padded(layout.key_features), padded(features))
    runs = 1 if layout.group >= features else widths[1] // (layout.group & -layout.group)
    scales = 2 * widths[0] // BLOCK.value + (1 if layout.symmetric else 2) * runs
    token_bytes = sum(widths) * layout.bits // 8 + 4 * scales
    tiles = fit(config, problem, max(layout.key_features, features), scales, token_bytes)
    fills_words = features * layout.bits % 32 == 0 and tiles.tokens * layout.bits >= 32
    causal = int(problem.causal)
    pattern = float_bits(layout.format, layout.bits)
    attend_cache = Launcher(
        _attend_cache,
        {"mask": AnyAddress, "mask_strides": split_k.any_mask},
        FLOAT_TILE=min(tiles.tokens, LEAST_SIDE),
        WORD=32 if is_aligned and fills_words else 8,
        HUGE=is_huge,
        **layout.constants(),
        **tiles.constants(),
    )
    combine_splits = split_k.prepare_combine(features)

    def launch(query: Tensor, operands: Any, ranges: tuple[int, ...], sizes: tuple[int, ...], softmax: Any) -> Tensor:
        scale, softcap, sinks = softmax
        batch, heads, queries, kv_heads, tokens = sizes
        rows = heads // kv_heads * queries
        result_rows = batch * heads * queries
        row_tiles = batch * kv_heads * -(-rows // tiles.rows)
        splits = split_k.count_splits(config.programs, row_tiles, rows, tokens, tiles.tokens) + 1
        partials = query.new_empty(result_rows * splits * (features + 2), dtype=torch.float32)
        scalars = (kv_heads, queries, rows, splits, causal, pattern, scale, softcap)
        attend_cache(row_tiles * splits, query, partials, *operands, *ranges, *scalars)
        result = query.new_empty(batch, queries, heads, features)
        combine_splits(result_rows, result, partials, sinks, splits, heads, 1)
        return result

    return launch
