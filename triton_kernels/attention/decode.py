"""A few queries attend straight from the codes: parts of the tokens in parallel, and then their join."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..launch import AnyAddress, Launcher, all_registers, any_stride, ceil_div, power_of_two
from ..numerics import dot, narrow, steps, widen
from ..quantized.dequantize import decode
from ..quantized.tiling import assertions
from ..targets import LEAST_SIDE, Gpu, gpu_of

MOST_FEATURES = 256
_QUERY_BYTES = 8192  # Of a tile of rows, 128 features wide or more. With more, registers spill.
_MOST_SCALES = 64  # And zero points, of a token. More take half of those registers.
_JOINED_PARTS = 64
_MOST_SCALAR_ROWS = 4
_SCALAR_PRODUCTS = 32  # That a thread holds at once, without tensor cores.


class Config(NamedTuple):
    tile: int  # Tokens, for 16 rows of 128 features in 16 bits.
    programs: int  # About so many, if there are tokens enough.
    num_warps: int


class Side(NamedTuple):
    """The keys or the values."""

    data: torch.Tensor  # Integers, whose rows are adjacent.
    scales: tuple[torch.Tensor, ...]  # And any zero points.
    block_shape: tuple[int, ...]  # Of positive sizes.
    format: str
    bits: int
    features: int


@triton.jit
def _load_scales(
    scales: tl.tensor, strides: tl.tuple, place: tl.tuple, is_live: tl.tensor, SIDE: tl.constexpr
) -> tl.tensor:
    """One for each token and feature. It is loaded once for each `GRAIN` features, which lie in one block."""
    FEATURES: tl.constexpr = SIDE[2]
    WIDTH: tl.constexpr = SIDE[3]
    GRAIN: tl.constexpr = SIDE[4]
    sequence, head, token = place
    scales += sequence // SIDE[5] * strides[0] + head // SIDE[6] * strides[1]
    group = tl.minimum(tl.arange(0, WIDTH // GRAIN) * GRAIN, FEATURES - 1) // SIDE[8]
    some = tl.load(scales + (token[:, None] // SIDE[7] * strides[2] + group[None, :] * strides[3]), is_live[:, None], 0)
    some = (widen(some) if some.dtype.is_floating() else some).to(tl.float32)
    return tl.reshape(
        tl.broadcast_to(some[:, :, None], (token.shape[0], WIDTH // GRAIN, GRAIN)), (token.shape[0], WIDTH)
    )


@triton.jit
def _load_tile(
    parts: tl.tuple, strides: tl.tuple, place: tl.tuple, is_live: tl.tensor, dtype: tl.constexpr, SIDE: tl.constexpr
) -> tl.tensor:
    """`[tokens, WIDTH]` values, with zeros for dead tokens and beyond the features."""
    BITS: tl.constexpr = SIDE[1]
    FEATURES: tl.constexpr = SIDE[2]
    WIDTH: tl.constexpr = SIDE[3]
    PACKING: tl.constexpr = 8 // BITS
    sequence, head, token = place
    data, byte = parts[0] + (sequence * strides[0][0] + head * strides[0][1]), tl.arange(0, WIDTH // PACKING)[None, :]
    is_there = is_live[:, None] & (byte < (FEATURES + PACKING - 1) // PACKING)
    fields = tl.load(data + (token[:, None] * strides[0][2] + byte), is_there, 0).to(tl.int32)
    if PACKING > 1:
        fields = tl.reshape(fields[:, :, None] >> tl.arange(0, PACKING)[None, None, :] * BITS, (token.shape[0], WIDTH))
    values = decode(fields, SIDE[0], BITS).to(tl.float32)
    if len(parts) > 2:
        values -= _load_scales(parts[2], strides[2], place, is_live, SIDE)
    values *= _load_scales(parts[1], strides[1], place, is_live, SIDE)
    if FEATURES < WIDTH:
        values = tl.where(tl.arange(0, WIDTH)[None, :] < FEATURES, values, 0)
    return narrow(values, dtype)


@triton.jit
def _shift(greatest: tl.tensor) -> tl.tensor:
    return tl.where(greatest == -float("inf"), 0, greatest)


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """As `dot`. Without tensor cores that would hold whole rows and columns in each thread, and spill."""
    if PRECISION == "scalar":
        result = tl.sum(widen(left)[:, :, None] * widen(right)[None, :, :], 1)
        if total is not None:
            result += total
    else:
        result = dot(left, right, total, PRECISION)
    return result


@triton.jit(do_not_specialize=["tokens", "parts", "causal", "masked"])
def _attend_parts(
    query: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    mask: tl.tensor,
    lengths: tl.tensor,
    states: tl.tuple,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    mask_strides: tl.tuple,
    shared: tl.tensor,
    queries: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    parts: tl.tensor,
    causal: tl.tensor,
    masked: tl.tensor,
    factor: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
    HUGE: tl.constexpr,
) -> None:
    """The rows of a cached head are the queries of all heads that share it. A program owns `ROWS` of them and one of
    `parts` equal parts of the live tokens, so one sequence fills the device, and each code is read once.

    It leaves each row's greatest score, total weight and weighted values. Whether it is `masked` is not compiled in, as
    a model with a sliding window begins to pass a mask in the middle of a generation.
    """
    program, row_tiles = tl.program_id(0), tl.cdiv(rows, ROWS)
    part, pair = program // row_tiles % parts, (program // row_tiles // parts).to(tl.int64)
    sequence, head, row = pair // shared, pair % shared, program % row_tiles * ROWS + tl.arange(0, ROWS)
    member, turn, live = head * (rows // queries) + row // queries, row % queries, tokens
    if lengths is not None:
        given = tl.load(lengths + sequence)
        tl.device_assert((given >= 0) & (given <= tokens), "quantized_attention: lengths must fit the tokens")
        live = tl.minimum(tl.maximum(given, 0), tokens).to(tokens.dtype)
    span = tl.cdiv(tl.cdiv(live, parts), TILE) * TILE
    first, seen = tl.minimum(part * span, live), live - causal * (queries - 1 - turn)
    end, feature = first + tl.minimum(span, live - first), tl.arange(0, KEYS[3])[None, :]
    own = sequence * query_strides[0] + member * query_strides[1] + turn * query_strides[2]
    own = tl.load(query + (own[:, None] + feature * query_strides[3]), (row[:, None] < rows) & (feature < KEYS[2]), 0)
    greatest, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    weighted = tl.zeros((ROWS, VALUES[3]), tl.float32)
    for start in steps(first, end, TILE):
        token = (start + tl.arange(0, TILE)).to(tl.int64 if HUGE else tl.int32)
        place, is_live = (sequence, head, token), token < end
        key_tile = _load_tile(keys, key_strides, place, is_live, own.dtype, KEYS)
        value_tile = _load_tile(values, value_strides, place, is_live, own.dtype, VALUES)
        scores = _product(own, tl.trans(key_tile), None, PRECISION) * factor
        is_seen = token[None, :] < tl.where(row < rows, tl.minimum(seen, end), 0)[:, None]
        if masked:
            line = sequence * mask_strides[0] + member * mask_strides[1] + turn * mask_strides[2]
            given_mask = tl.load(mask + (line[:, None] + token[None, :] * mask_strides[3]), is_seen, 0)
            if given_mask.dtype.is_floating():
                scores += widen(given_mask).to(tl.float32)
            else:
                is_seen = given_mask != 0
        scores = tl.where(is_seen, scores, -float("inf"))
        earlier, greatest = greatest, tl.maximum(greatest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - _shift(greatest)[:, None]), tl.exp(earlier - _shift(greatest))
        total = total * decay + tl.sum(weights, 1)
        weighted = _product(narrow(weights, own.dtype), value_tile, weighted * decay[:, None], PRECISION)
    state, column = (pair * rows + row) * parts + part, tl.arange(0, VALUES[3])[None, :]
    tl.store(states[0] + (state[:, None] * VALUES[2] + column), weighted, (row[:, None] < rows) & (column < VALUES[2]))
    tl.store(states[1] + 2 * state, greatest, row < rows)
    tl.store(states[1] + 2 * state + 1, total, row < rows)


@triton.jit(do_not_specialize=["parts"])
def _join_parts(
    result: tl.tensor,
    states: tl.tuple,
    parts: tl.tensor,
    FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """A program owns one row, and joins `PARTS` of its states at a time, always in the same order."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    greatest, total, weighted = (
        tl.full((), -float("inf"), tl.float32),
        tl.zeros((), tl.float32),
        tl.zeros((WIDTH,), tl.float32),
    )
    for first in steps(0, parts, PARTS):
        part = first + tl.arange(0, PARTS)
        state, is_there = row * parts + part, (part[:, None] < parts) & (column[None, :] < FEATURES)
        some = tl.load(states[0] + (state[:, None] * FEATURES + column[None, :]), is_there, 0)
        maxima = tl.load(states[1] + 2 * state, part < parts, -float("inf"))
        totals = tl.load(states[1] + 2 * state + 1, part < parts, 0)
        earlier, greatest = greatest, tl.maximum(greatest, tl.max(maxima, 0))
        shares, decay = tl.exp(maxima - _shift(greatest)), tl.exp(earlier - _shift(greatest))
        total = total * decay + tl.sum(totals * shares, 0)
        weighted = weighted * decay + tl.sum(some * shares[:, None], 0)
    weighted /= tl.where(total == 0, 1, total)
    tl.store(result + (row * FEATURES + column), narrow(weighted, result.dtype.element_ty), column < FEATURES)


def _any_parts(parts: tuple[torch.Tensor, ...]) -> tuple[Any, ...]:
    """A window moves by whole tokens. So codes stay aligned if a token's are, and scales do not."""
    data, *scales = parts
    return data if data.stride(2) % 16 == 0 else AnyAddress(data), *map(AnyAddress, scales)


def _any_room(strides: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
    """The strides of sequences and heads are those of a token, times the room."""
    return tuple((*(any_stride(outer, each[2] % 16 == 0) for outer in each[:2]), *each[2:]) for each in strides)


def _any_mask(strides: tuple[int, ...]) -> tuple[int, ...]:
    return *map(any_stride, strides[:3]), strides[3]


_DRIFTING: dict[str, Callable[[Any], Any]] = {
    "keys": _any_parts,
    "values": _any_parts,
    "mask": AnyAddress,
    "key_strides": _any_room,
    "value_strides": _any_room,
    "mask_strides": _any_mask,
}
_start_parts = Launcher(_attend_parts, _DRIFTING)
# Fused into a sum's first step, a product would round otherwise in each of the threads that hold that sum.
_start_join = Launcher(_join_parts, enable_fp_fusion=False)


def _constants(side: Side) -> tuple[Any, ...]:
    """The `SIDE` of the kernel: format, bits, features, their width in a tile, grain, and the four block sizes."""
    width, block = max(power_of_two(side.features), 16), side.block_shape[3]
    grain = width if block >= side.features else block & -block
    return side.format, side.bits, side.features, width, grain, *side.block_shape


class _Tiles(NamedTuple):
    rows: int
    tokens: int
    precision: str
    num_stages: int


class _Tokens(NamedTuple):
    """What a tile needs for the key and the value of each token."""

    features: int  # Of the wider one.
    loaded_bytes: int  # Codes, and a scale and any zero point for each grain.
    scales: int

    @staticmethod
    def of(sides: tuple[Side, Side], constants: tuple[tuple[Any, ...], ...]) -> "_Tokens":
        loaded_bytes = scales = 0
        for side, (_, bits, _, width, grain, *_) in zip(sides, constants, strict=True):
            scales += width // grain * len(side.scales)
            loaded_bytes += width * bits // 8 + width // grain * sum([max(part.itemsize, 4) for part in side.scales])
        return _Tokens(max(sides[0].features, sides[1].features), loaded_bytes, scales)


@functools.lru_cache(maxsize=1024)
def _fit(config: Config, gpu: Gpu, itemsize: int, rows: int, cache: _Tokens, mask_bytes: int) -> _Tiles:
    """The largest tiles within `config` that `gpu` can hold, in its registers and in its shared memory."""
    width = max(power_of_two(cache.features), LEAST_SIDE)
    most_rows = _QUERY_BYTES // (max(width, 128) * itemsize)
    if cache.scales > _MOST_SCALES:
        most_rows //= 2
    if not gpu.has_tensor_cores or most_rows < LEAST_SIDE:
        rows = min(rows, _MOST_SCALAR_ROWS)
        tokens = _SCALAR_PRODUCTS * 32 * config.num_warps // (max(rows, 2) * width)
        return _Tiles(rows, min(max(tokens, 1), config.tile), "scalar", 1)
    # Three products of TensorFloat-32 are as exact as one of float32, and take each operand in two parts.
    precision = "tf32x3" if gpu.has_tf32 else "ieee"
    operand_bytes = 8 if itemsize == 4 and gpu.has_tf32 else itemsize
    rows = min(max(rows, LEAST_SIDE), most_rows)
    tokens = max(config.tile * most_rows // (2 * rows), LEAST_SIDE)
    if cache.features < width:  # Their masks take registers too.
        rows = LEAST_SIDE
    stages = 3 if gpu.has_tf32 else 2  # Triton's defaults, for NVIDIA and for AMD.

    def shared_bytes() -> int:
        operands = (rows * width + tokens * width + rows * tokens) * operand_bytes
        return operands + (stages - 1) * tokens * cache.loaded_bytes + rows * tokens * mask_bytes

    while shared_bytes() > gpu.shared_bytes and stages > 1:
        if tokens > LEAST_SIDE:
            tokens //= 2
        else:
            stages -= 1
    return _Tiles(rows, tokens, precision, stages)


def attend(
    config: Config, query: torch.Tensor, keys: Side, values: Side, mask: Any, lengths: Any, causal: bool, factor: float
) -> torch.Tensor:
    batch, heads, queries, _ = query.shape
    _, shared, tokens, _ = keys.data.shape
    rows = heads // shared * queries
    is_masked = mask is not None
    mask_strides = mask.stride() if is_masked else (0, 0, 0, 1)
    if not is_masked:
        mask = keys.data  # Bytes, as a boolean mask is. They are not read.
    elif mask.dtype == torch.bool:
        mask = mask.view(torch.uint8)

    constants = {"KEYS": _constants(keys), "VALUES": _constants(values)}
    cache = _Tokens.of((keys, values), (constants["KEYS"], constants["VALUES"]))
    tiles = _fit(config, gpu_of(query.device), query.itemsize, power_of_two(rows), cache, mask.itemsize)
    groups = batch * shared * ceil_div(rows, tiles.rows)
    # A part has many tokens for each row, which keeps the states small.
    parts = min(ceil_div(config.programs, groups), ceil_div(tokens, max(tiles.tokens, 32 * rows)))
    states = tuple(
        [query.new_empty(batch * heads * queries, parts, size, dtype=torch.float32) for size in (values.features, 2)]
    )
    sides = [(side.data, *side.scales) for side in (keys, values)]
    strides = [tuple([part.stride() for part in side]) for side in sides]
    reach = tokens * max(mask_strides[3], *[each[2] for side in strides for each in side])
    _start_parts(
        groups * parts,
        *(query, *sides, mask, lengths if lengths is None else lengths.contiguous(), states),
        *(query.stride(), *strides, mask_strides),
        *(shared, queries, rows, tokens, parts, int(causal), int(is_masked), factor),
        **constants,
        ROWS=tiles.rows,
        TILE=tiles.tokens,
        PRECISION=tiles.precision,
        HUGE=reach >= 1 << 30,
        num_warps=config.num_warps,
        num_stages=tiles.num_stages,
        **all_registers(),
        **assertions(lengths),
    )
    result = query.new_empty(batch, heads, queries, values.features)
    sizes = {"FEATURES": values.features, "WIDTH": constants["VALUES"][3], "PARTS": _JOINED_PARTS}
    _start_join(batch * heads * queries, result, states, parts, **sizes)
    return result
