"""The quantized ops against ATen's quantized op, and against the same op on plain codes and scales.

The plain peers copy packed bytes as they are, and unpack them only to move along the packed dimension.
"""

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import ops

from .case import Case, Contest, Implementation, Options, compiled, missing_compiler

Plain = Callable[[Tensor], Tensor]

CACHE = (8, 8, 2048, 128)  # Batch, heads, tokens, features.
PER_TOKEN = (1, 1, 1, -1)
PER_GROUP = (1, 1, 1, 32)
PER_CHANNEL = (1, 1, 32, 1)


@dataclass(frozen=True)
class Input:
    format: str
    shape: tuple[int, ...]
    block_shape: tuple[int, ...] | None = None

    def times(self, scale: int) -> "Input":
        """With `scale` times the first dimension, unless that is 1."""
        return self if self.shape[0] == 1 else replace(self, shape=(self.shape[0] * scale, *self.shape[1:]))

    def make(self, device: torch.device) -> ops.QTensor:
        blocks = self.block_shape or (-1,) * len(self.shape)
        counts = [1 if block < 0 else math.ceil(size / block) for size, block in zip(self.shape, blocks, strict=True)]
        stored = (*self.shape[:-1], math.ceil(self.shape[-1] / 2)) if self.format == "int4" else self.shape
        data = torch.empty(math.ceil(math.prod(stored) / 8), dtype=torch.int64, device=device).random_()
        data = data.view(torch.uint8 if self.format == "int4" else torch.int8)[: math.prod(stored)].view(stored)
        scale = torch.rand(counts, device=device) + 0.5
        return ops.QTensor.from_packed(data, scale, format=self.format, block_shape=blocks, shape=self.shape)


def _unpack(data: Tensor, length: int) -> Tensor:
    signed = data.view(torch.int8)
    return torch.stack([signed << 4 >> 4, signed >> 4], -1).flatten(-2)[..., :length]


def _pack(codes: Tensor) -> Tensor:
    even = F.pad(codes, (0, 1)) if codes.size(-1) % 2 else codes
    return (even[..., ::2] & 15 | even[..., 1::2] << 4).view(torch.uint8)


def _eager_and_compiled(function: Callable[..., Any], q: ops.QTensor, options: Options) -> dict[str, Implementation]:
    peers = {"eager": function} | ({} if options.quick else compiled(function, options.device))
    return {name: functools.partial(peer, q.data, q.scale) for name, peer in peers.items()}


def _copy(given: Input, ours: Callable[[Any], Any], plain: Plain, dim: int, options: Options) -> Contest:
    """`ours` and `plain` move along `dim` alone."""
    q = given.times(options.scale).make(options.device)
    unpacks = q.format == "int4" and dim == len(q.shape) - 1
    length = q.shape[-1]
    scales_move = q.scale.size(dim) > 1

    def on_parts(data: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        return _pack(plain(_unpack(data, length))) if unpacks else plain(data), plain(scale) if scales_move else scale

    codes, scale = on_parts(q.data, q.scale)

    def check(result: Any) -> None:
        result = ops.QTensor.from_torch(result) if isinstance(result, Tensor) else result
        if isinstance(result, ops.QTensor):  # Its blocks may have grown where the peers' scales have.
            result = result.data, result.scale.repeat_interleave(scale.size(dim) // result.scale.size(dim), dim)
        assert torch.equal(result[0], codes), "the codes differ"
        assert torch.equal(result[1], scale), "the scales differ"

    peers = _eager_and_compiled(on_parts, q, options)
    if q.format == "int8" and given.block_shape is None:  # ATen has no more than this.
        with warnings.catch_warnings(action="ignore"):  # Its quantized dtypes are deprecated.
            peers["ATen"] = functools.partial(plain, q.to_torch())
    return Contest(lambda: ours(q), peers, check, q.nbytes, ours(q).nbytes)


def _repeat(given: Input, count: int, dim: int, options: Options) -> Contest:
    repeats = [count if number == dim else 1 for number in range(len(given.shape))]
    return _copy(given, lambda q: ops.quantized_repeat(q, repeats), lambda x: x.repeat(repeats), dim, options)


def _interleave(given: Input, count: int, dim: int, options: Options) -> Contest:
    ours = functools.partial(ops.quantized_repeat_interleave, repeats=count, dim=dim)
    return _copy(given, ours, lambda x: x.repeat_interleave(count, dim), dim, options)


def _select(given: Input, count: int, dim: int, options: Options) -> Contest:
    scale = options.scale if dim == 0 else 1
    index = torch.randint(given.shape[dim] * scale, (count * scale,), device=options.device)
    ours = functools.partial(ops.quantized_index_select, dim=dim, index=index)
    contest = _copy(given, ours, lambda x: x.index_select(dim, index), dim, options)
    return replace(contest, read_bytes=contest.read_bytes * len(index.unique()) // (given.shape[dim] * scale))


def _dequantize(given: Input, dtype: torch.dtype, options: Options) -> Contest:
    q = given.times(options.scale).make(options.device)
    shape = q.shape
    is_packed = q.format == "int4"
    by_block = [part for size, count in zip(shape, q.scale.shape, strict=True) for part in (count, size // count)]
    of_block = [part for count in q.scale.shape for part in (count, 1)]

    def on_parts(data: Tensor, scale: Tensor) -> Tensor:
        codes = _unpack(data, shape[-1]) if is_packed else data
        return (codes.view(by_block) * scale.view(of_block)).view(shape).to(dtype).repeat_interleave(4, 1)

    expected = on_parts(q.data, q.scale)

    def check(result: Tensor) -> None:
        assert torch.equal(result, expected), "the values differ"

    return Contest(
        lambda: ops.dequantize_repeat_interleave(q, 4, 1, dtype=dtype),
        _eager_and_compiled(on_parts, q, options),
        check,
        q.data.nbytes + q.scale.nbytes,
        expected.nbytes,
    )


# The label, the input, how many times and along which dimension.
_LAYOUTS = [
    ("wide rows", Input("int8", CACHE), 4, 1),
    ("narrow rows", Input("int8", (1 << 20, 3)), 8, 1),
    ("per-channel", Input("int8", (4096, 4096), (1, -1)), 4, 0),
    ("int4 in groups", Input("int4", CACHE, PER_GROUP), 4, 1),
]
_HARDER = [
    ("int4 along odd rows", Input("int4", (16384, 1023), (1, -1)), 4, 1),
    ("one token", Input("int8", (1, 8, 1, 128), PER_TOKEN), 4, 1),
]
_GATHERS = [
    ("int8 beams", Input("int8", (16, 8, 2048, 128), PER_TOKEN), 16, 0),
    ("int4 tokens", Input("int4", CACHE, PER_GROUP), 1536, 2),
]
_CACHES = [
    ("int8 per token to float32", "int8", PER_TOKEN, torch.float32),
    ("int8 per token to bfloat16", "int8", PER_TOKEN, torch.bfloat16),
    ("int4 in groups to float16", "int4", PER_GROUP, torch.float16),
    ("int4 per channel to bfloat16", "int4", PER_CHANNEL, torch.bfloat16),
]


def cases(options: Options) -> Iterator[Case]:
    missing = missing_compiler(options.device)

    def case(op: str, table: str, name: str, group: str | None, build: Callable[..., Contest], *args: Any) -> Case:
        headline = {"four layouts": "quantized_repeat and _repeat_interleave", "caches": op}.get(group or "")
        return Case(op, table, name, functools.partial(build, *args, options), group, missing, headline, options.quick)

    for op, label, build in (
        ("quantized_repeat", "repeat", _repeat),
        ("quantized_repeat_interleave", "interleave", _interleave),
    ):
        rows = _LAYOUTS + _HARDER
        if options.quick:
            rows = _LAYOUTS[:2] if build is _repeat else _LAYOUTS[3:]
        for row in rows:
            group = "four layouts" if row in _LAYOUTS else None
            yield case(op, "Quantized copies", f"{label}, {row[0]}", group, build, *row[1:])
    for name, *arguments in () if options.quick else _GATHERS:
        yield case("quantized_index_select", "Quantized copies", f"index_select, {name}", None, _select, *arguments)
    for name, format, block_shape, dtype in _CACHES[: 1 if options.quick else None]:
        cache = Input(format, (2, *CACHE[1:]), block_shape)
        table = "Dequantize a KV cache and interleave its heads 4×"
        yield case("dequantize_repeat_interleave", table, name, "caches", _dequantize, cache, dtype)
