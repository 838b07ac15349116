"""Decoding attention on keys and values that are quantized tensors, with any blocks and strides.

A kernel's `LAYOUT` is a tuple of constants, which `_layout_constants` makes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import AnyAddress, Launcher, any_stride
from ..numerics import narrow, steps, widen
from ..quantized.dequantize import widen_scale
from . import split_k
from .codes import dequantize, float_bits, load_fields
from .tiles import Config, Queries, fit, padded


class Layout(NamedTuple):
    """How the keys or the values are stored."""

    format: str
    bits: int
    features: int
    block_shape: tuple[int, ...]  # Of positive sizes.
    scale_dtypes: tuple[torch.dtype, ...]  # Of the scales, and of any zero points.
    is_aligned: bool  # Whether each token's codes start on a word.

    @property
    def padded_features(self) -> int:
        return padded(self.features)

    @property
    def group(self) -> int:
        """The features for which a scale is loaded once: the largest power of two that never spans two blocks."""
        block = self.block_shape[3]
        return self.padded_features if block >= self.features else block & -block


def _layout_constants(layout: Layout) -> tuple[Any, ...]:
    word = 32 if layout.is_aligned and layout.features * layout.bits % 32 == 0 else 8
    return layout.format, layout.bits, layout.features, layout.padded_features, layout.group, *layout.block_shape, word


@triton.jit
def _load_by_group(
    scales: tl.tensor, strides: tl.tuple, index: tl.tuple, is_live: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """`[tokens, groups]` scales or zero points, as they are stored."""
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
    return tl.load(scales + offsets, is_live[:, None], 0)


@triton.jit
def _load_tile(
    cache: tl.tuple,
    strides: tl.tuple,
    index: tl.tuple,
    is_live: tl.tensor,
    pattern: tl.tensor,
    dtype: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """`[tokens, PADDED]` dequantized values, with zeros for dead tokens and beyond the features."""
    FORMAT: tl.constexpr = LAYOUT[0]
    BITS: tl.constexpr = LAYOUT[1]
    FEATURES: tl.constexpr = LAYOUT[2]
    PADDED: tl.constexpr = LAYOUT[3]
    GROUP: tl.constexpr = LAYOUT[4]
    WORD: tl.constexpr = LAYOUT[9]
    sequence, head, token = index
    rows = cache[0] + (sequence * strides[0][0] + head * strides[0][1]) + token * strides[0][2]
    word = tl.arange(0, PADDED * BITS // WORD)
    fields = load_fields(rows, word, is_live[:, None] & (word < (FEATURES * BITS + WORD - 1) // WORD), BITS, WORD)
    fields = tl.reshape(fields, (token.shape[0], PADDED // GROUP, GROUP))
    factor = widen_scale(_load_by_group(cache[1], strides[1], index, is_live, LAYOUT)).to(tl.float32)[:, :, None]
    if len(cache) > 2:
        loaded = _load_by_group(cache[2], strides[2], index, is_live, LAYOUT)
        bias = -factor * (widen(loaded) if loaded.dtype.is_floating() else loaded).to(tl.float32)[:, :, None]
    else:
        bias = -0.0
    values = tl.reshape(dequantize(fields, factor, bias, pattern, FORMAT, BITS), (token.shape[0], PADDED))
    if FEATURES < PADDED:
        values = tl.where(tl.arange(0, PADDED)[None, :] < FEATURES, values, 0)
    return narrow(values, dtype)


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
    patterns: tl.tuple,
    scale: tl.tensor,
    softcap: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
    HUGE: tl.constexpr,
) -> None:
    """A program owns `ROWS` rows and one of `splits` equal ranges of the live tokens. It dequantizes `TILE` tokens at a
    time in registers, and leaves its state in `partials`."""
    kv_head, split, index = split_k.locate(kv_heads, queries, rows, splits, ROWS)
    sequence, head, position, is_row = index
    length = tokens
    if lengths is not None:
        given = tl.load(lengths + sequence)
        tl.device_assert((given >= 0) & (given <= tokens), "quantized_attention: lengths must fit the tokens")
        length = tl.minimum(tl.maximum(given, 0), tokens).to(tokens.dtype)
    split_tokens = tl.cdiv(tl.cdiv(length, splits), TILE) * TILE
    first = tl.minimum(split * split_tokens, length)
    end = first + tl.minimum(split_tokens, length - first)
    visible = tl.where(is_row, tl.minimum(length - causal * (queries - 1 - position), end), 0)[:, None]

    query_tile = split_k.load_queries(query, query_strides, index, KEYS[2], KEYS[3])
    masking = (masked, mask, mask_strides, index)
    state = split_k.empty_state(ROWS, VALUES[3])
    for start in steps(first, end, TILE):
        token = (start + tl.arange(0, TILE)).to(tl.int64 if HUGE else tl.int32)
        key_tile = _load_tile(
            keys, key_strides, (sequence, kv_head, token), token < end, patterns[0], query_tile.dtype, KEYS
        )
        value_tile = _load_tile(
            values, value_strides, (sequence, kv_head, token), token < end, patterns[1], query_tile.dtype, VALUES
        )
        tiles = (query_tile, tl.trans(key_tile), value_tile)
        state = split_k.attend_tile(state, tiles, token[None, :] < visible, masking, token, scale, softcap, PRECISION)
    slot = (sequence * kv_heads * rows + head * queries + position) * splits + split
    split_k.store_state(partials, state, slot, is_row, rows, VALUES[2])


def _any_window(cache: tuple[Tensor, ...]) -> tuple[Any, ...]:
    """A sliding window moves by tokens. So codes stay aligned if a token's are, and scales do not."""
    codes, *scales = cache
    return codes if codes.stride(2) % 16 == 0 else AnyAddress(codes), *map(AnyAddress, scales)


def _any_capacity(strides: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
    """The strides of sequences and heads are that of a token, times the cache's capacity."""
    return tuple((*(any_stride(outer, each[2] % 16 == 0) for outer in each[:2]), *each[2:]) for each in strides)


_DRIFTING: dict[str, Callable[[Any], Any]] = {
    "keys": _any_window,
    "values": _any_window,
    "mask": AnyAddress,
    "key_strides": _any_capacity,
    "value_strides": _any_capacity,
    "mask_strides": split_k.any_mask,
}


class Attend(Protocol):
    def __call__(
        self,
        query: Tensor,
        tensors: tuple[tuple[Tensor, ...], tuple[Tensor, ...], Tensor, Tensor | None],
        strides: tuple[tuple[Any, ...], ...],
        sizes: tuple[int, ...],
        masked: int,
        softmax: split_k.Softmax,
        /,
    ) -> Tensor:
        """Gives `[batch, heads, queries, features of the values]`.

        Args:
            tensors: The keys and the values, each as integer codes with adjacent features, scales and any zero points.
                Then the mask, which is read only if `masked`, and contiguous lengths.
            strides: Of the query, the keys, the values and the mask.
            sizes: The batch, heads, queries, KV heads and tokens.
        """


def prepare(
    config: Config, problem: Queries, key_layout: Layout, value_layout: Layout, *, has_lengths: bool, is_huge: bool
) -> Attend:
    """The launcher. If `is_huge`, token offsets take 64 bits."""
    scales = 0
    token_bytes = 0
    for layout in (key_layout, value_layout):
        groups = layout.padded_features // layout.group
        scales += groups * len(layout.scale_dtypes)
        token_bytes += layout.padded_features * layout.bits // 8
        token_bytes += groups * sum(max(dtype.itemsize, 4) for dtype in layout.scale_dtypes)
    features = value_layout.features
    tiles = fit(config, problem, max(key_layout.features, features), scales, token_bytes)
    causal = int(problem.causal)
    patterns = tuple(float_bits(layout.format, layout.bits) for layout in (key_layout, value_layout))
    attend_splits = Launcher(
        _attend_splits,
        _DRIFTING,
        KEYS=_layout_constants(key_layout),
        VALUES=_layout_constants(value_layout),
        HUGE=is_huge,
        **tiles.constants(),
        **({"debug": True, "sanitize_overflow": False} if has_lengths else {}),  # For the assertion.
    )
    combine_splits = split_k.prepare_combine(features)

    def launch(query: Tensor, tensors: Any, strides: Any, sizes: tuple[int, ...], masked: int, softmax: Any) -> Tensor:
        scale, softcap, sinks = softmax
        batch, heads, queries, kv_heads, tokens = sizes
        rows = heads // kv_heads * queries
        result_rows = batch * heads * queries
        row_tiles = batch * kv_heads * -(-rows // tiles.rows)
        splits = split_k.count_splits(config.programs, row_tiles, rows, tokens, tiles.tokens)
        partials = query.new_empty(result_rows * splits * (features + 2), dtype=torch.float32)
        scalars = (kv_heads, queries, rows, tokens, splits, causal, masked, patterns, scale, softcap)
        attend_splits(row_tiles * splits, query, *tensors, partials, *strides, *scalars)
        result = query.new_empty(batch, heads, queries, features)
        combine_splits(result_rows, result, partials, sinks, splits, heads, queries)
        return result

    return launch
