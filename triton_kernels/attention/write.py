"""Appends tokens to a KV cache, with the bits that plain torch gives."""

import triton
import triton.language as tl

from ..launch import AnyAddress, Launcher, all_registers, any_stride, power_of_two
from ..numerics import divide, narrow, steps, widen
from ..quantized.quantize import ROUNDER, float8_bits
from .cache_layout import BLOCK, RECENT, Layout, coded, flip_signs

_COPIED = tl.constexpr(8)  # Tokens at a time.
_CHANNELS = tl.constexpr(64)  # Of a block's keys, at a time.


@triton.jit
def _load_new(
    new: tl.tuple, token: tl.tensor, feature: tl.tensor, in_bounds: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """`new` has the keys or values of one KV head, and their strides."""
    tokens, strides = new
    return narrow(widen(tl.load(tokens + (token * strides[2] + feature * strides[3]), in_bounds, 0)), dtype)


@triton.jit
def _copy(
    slot: tl.tensor, new: tl.tuple, token: tl.tensor, is_live: tl.tensor, dtype: tl.constexpr, SIDE: tl.constexpr
) -> None:
    feature = tl.arange(0, SIDE[1])[None, :]
    in_bounds = is_live & (feature < SIDE[0])
    tl.store(slot + feature, _load_new(new, token, feature, in_bounds, dtype), in_bounds)


@triton.jit
def _load_block(
    new: tl.tuple, ring: tl.tensor, token: tl.tensor, start: tl.tensor, feature: tl.tensor, limit: tl.tensor
) -> tl.tensor:
    """The features below `limit`, as float32. Tokens before `start` come from their rows in the `ring`."""
    is_new = token >= start
    old = tl.load(ring + feature, feature < tl.where(is_new, 0, limit), 0)
    fresh = _load_new(new, token - start, feature, feature < tl.where(is_new, limit, 0), old.dtype)
    return tl.where(is_new, widen(fresh), widen(old))


@triton.jit
def _range(x: tl.tensor, counts: tl.tensor) -> tl.tuple:
    """The minimum and the maximum of the elements of each row that count. A NaN makes both NaN."""
    low = tl.min(tl.where(counts, tl.where(x != x, -float("inf"), x), float("inf")), 1, keep_dims=True)
    high = tl.max(tl.where(counts, tl.where(x != x, float("inf"), x), -float("inf")), 1, keep_dims=True)
    has_nan = tl.max(tl.where(counts, (x != x).to(tl.int32), 0), 1, keep_dims=True) != 0
    is_empty = low > high
    return (
        tl.where(has_nan, float("nan"), tl.where(is_empty, 0, low)),
        tl.where(has_nan, float("nan"), tl.where(is_empty, 0, high)),
    )


@triton.jit
def _encode(x: tl.tensor, counts: tl.tensor, CODES: tl.constexpr, HAS_OFFSET: tl.constexpr) -> tl.tuple:
    """Rounds each row. Gives its codes, its scale and its offset."""
    MANTISSA: tl.constexpr = CODES[2]
    CENTRE: tl.constexpr = CODES[3]
    HIGHEST: tl.constexpr = CODES[4]
    LOWEST: tl.constexpr = -HIGHEST if MANTISSA else 0
    low, high = _range(x, counts)
    offset = (high + low) * 0.5 if MANTISSA else low
    if HAS_OFFSET:
        scale = divide(high - low, tl.full(low.shape, HIGHEST - LOWEST, tl.float32))
        x -= offset
    elif MANTISSA:
        scale = divide(tl.where(high > -low, high, -low), tl.full(low.shape, HIGHEST, tl.float32))
    else:
        scale = divide(tl.where(high > -low, high, low), tl.full(low.shape, -CENTRE, tl.float32))
    quotient = divide(x, tl.where(scale == 0, 1, scale))
    if not MANTISSA:
        quotient = quotient + ROUNDER - ROUNDER + (0 if HAS_OFFSET else CENTRE)
    quotient = tl.where(quotient != quotient, 0, tl.where(quotient < LOWEST, LOWEST, tl.minimum(quotient, HIGHEST)))
    return float8_bits(quotient, MANTISSA) if MANTISSA else quotient.to(tl.int32), scale, offset


@triton.jit
def _pack(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    PACKING: tl.constexpr = 8 // BITS
    fields = codes << tl.arange(0, codes.shape[1])[None, :] % PACKING * BITS
    return tl.sum(tl.reshape(fields, (codes.shape[0], codes.shape[1] // PACKING, PACKING)), 2)


@triton.jit(do_not_specialize=["kv_heads", "blocks", "slots", "start", "count", "limit"])
def _write_tokens(
    key_codes: tl.tensor,
    key_scales: tl.tensor,
    value_codes: tl.tensor,
    value_scales: tl.tensor,
    recent: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    live: tl.tensor,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    live_layout: tl.tuple,
    kv_heads: tl.tensor,
    blocks: tl.tensor,
    slots: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    CODES: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
) -> None:
    """Each KV head has `count // BLOCK + 1` programs. The first owns its ring of floats: it encodes the blocks that
    have older tokens, and only then copies the new tokens over those. Each of the others owns a block of new tokens.

    A tile stays in registers between its ranges and its codes. `live_layout` has two strides and the number of
    positions. If `start` points to a position at which the tokens do not fit, nothing is written.
    """
    BITS: tl.constexpr = CODES[1]
    WIDTH: tl.constexpr = KEYS[0] + VALUES[0]
    GROUP: tl.constexpr = VALUES[2]
    GROUPS: tl.constexpr = (VALUES[0] + GROUP - 1) // GROUP
    VALUE_BYTES: tl.constexpr = (VALUES[0] * BITS + 7) // 8
    CHANNELS: tl.constexpr = min(KEYS[1], _CHANNELS)
    dtype: tl.constexpr = recent.dtype.element_ty
    head = (tl.program_id(0) // (count // BLOCK + 1)).to(tl.int64)
    part = tl.program_id(0) % (count // BLOCK + 1)
    sequence = head // kv_heads
    if start.dtype.is_ptr():
        first_new = tl.load(start)
        fits = (first_new >= 0) & (first_new <= limit - count)
        tl.device_assert(fits, "cache_write: the cache is full")
        first_new = tl.where(fits, first_new, 0)
        end = tl.where(fits, first_new + count, 0)
    else:
        first_new = start.to(tl.int64)
        end = first_new + count
    new_keys = (keys + (sequence * key_strides[0] + head % kv_heads * key_strides[1]), key_strides)
    new_values = (values + (sequence * value_strides[0] + head % kv_heads * value_strides[1]), value_strides)
    recent += head * slots * WIDTH

    end_block = coded(end) // BLOCK
    first_block = tl.maximum(coded(first_new) // BLOCK, end_block - blocks)
    last_block = tl.cdiv(first_new, BLOCK) + part
    first_block = tl.where(part == 0, first_block, tl.maximum(first_block, last_block - 1))
    for block in steps(first_block, tl.minimum(last_block, end_block)):
        stored = head * blocks + block % blocks
        token = block * BLOCK + tl.arange(0, BLOCK)
        ring = recent + token % RECENT * WIDTH
        is_live = tl.load(live + (sequence * live_layout[0] + token * live_layout[1]), token < live_layout[2], 1) != 0
        for first_channel in steps(0, KEYS[0], CHANNELS):
            channel = first_channel + tl.arange(0, CHANNELS)[:, None]
            by_channel = _load_block(new_keys, ring[None, :], token[None, :], first_new, channel, KEYS[0])
            key_fields, factor, bias = _encode(by_channel, is_live[None, :], CODES, True)
            key_bytes = (stored * KEYS[0] + channel) * (BLOCK * BITS // 8) + tl.arange(0, BLOCK * BITS // 8)[None, :]
            tl.store(
                key_codes + key_bytes, _pack(flip_signs(key_fields, tl.arange(0, BLOCK), BITS), BITS), channel < KEYS[0]
            )
            tl.store(key_scales + (2 * stored * KEYS[0] + channel), factor, channel < KEYS[0])
            tl.store(key_scales + ((2 * stored + 1) * KEYS[0] + channel), bias, channel < KEYS[0])
        for group in steps(0, GROUPS):
            feature = group * GROUP + tl.arange(0, PADDED_GROUP)[None, :]
            last = tl.minimum(group * GROUP + GROUP, VALUES[0])
            by_token = _load_block(new_values, ring[:, None] + KEYS[0], token[:, None], first_new, feature, last)
            fields, scale, offset = _encode(by_token, feature < last, CODES, VALUES[3] == 2)
            row = tl.arange(0, BLOCK)[:, None]
            byte = group * (GROUP * BITS // 8) + tl.arange(0, PADDED_GROUP * BITS // 8)[None, :]
            packed = _pack(flip_signs(tl.where(feature < last, fields, 0), feature, BITS), BITS)
            tl.store(value_codes + ((stored * BLOCK + row) * VALUE_BYTES + byte), packed, byte < (last * BITS + 7) // 8)
            scales = value_scales + ((stored * VALUES[3] * GROUPS + group) * BLOCK + row)
            tl.store(scales, scale)
            if VALUES[3] == 2:
                tl.store(scales + GROUPS * BLOCK, offset)

    if part == 0:
        tl.debug_barrier()
        for first in steps(tl.maximum(first_new, end - RECENT), end, _COPIED):
            position = first + tl.arange(0, _COPIED)[:, None]
            slot = recent + position % RECENT * WIDTH
            _copy(slot, new_keys, position - first_new, position < end, dtype, KEYS)
            _copy(slot + KEYS[0], new_values, position - first_new, position < end, dtype, VALUES)


def _any_tokens(strides: tuple[int, ...]) -> tuple[int, ...]:
    """The outer strides of a prompt are not those of one token."""
    return *(any_stride(stride, is_aligned=True) for stride in strides[:3]), strides[3]


def _any_live(layout: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(any_stride, layout))


def prepare(layout: Layout, *, asserts_start: bool) -> Launcher:
    """The launcher of `_write_tokens`."""
    return Launcher(
        _write_tokens,
        {"live": AnyAddress, "key_strides": _any_tokens, "value_strides": _any_tokens, "live_layout": _any_live},
        PADDED_GROUP=max(power_of_two(layout.group), 8 // layout.bits),
        num_stages=1,
        **layout.constants(),
        **all_registers(),
        **({"debug": True, "sanitize_overflow": False} if asserts_start else {}),
    )
