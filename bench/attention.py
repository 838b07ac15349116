"""The two ops of a decoding step: writing a token into a quantized cache, and attending from its codes."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import ops
from ops.attention.backends import portable_cache
from ops.attention.backends.cache import BLOCK, RECENT, coded
from ops.attention.cache_attention import cache_attention
from ops.attention.cache_buffers import cache_layout, new_buffers
from ops.attention.cache_write import cache_write

from .case import Case, Contest, Implementation, Options, compiled

_HEADS = 32
_KV_HEADS = 8
_FEATURES = 128
_LENGTHS = 16
_ATTENTION = "One query attends to a quantized cache"
_CACHE_ATTENTION = "One query attends to the buffers of a `QuantizedCache`"
_WRITING = "Quantize keys to int8 per token"
_PER_TOKEN = (1, 1, 1, -1)
_SCHEMES: dict[str, dict[str, Any]] = {
    "int8 per token": {"format": "int8", "block_shape": _PER_TOKEN},
    "float8 per token": {"format": "float8_e4m3fn", "block_shape": _PER_TOKEN},
    "int4 per token": {"format": "int4", "block_shape": _PER_TOKEN},
    "int4 in asymmetric groups of 32": {"format": "int4", "block_shape": (1, 1, 1, 32), "symmetric": False},
}


def _shrinking(attend: Callable[..., Tensor], query: Tensor, keys: Any, values: Any) -> Implementation:
    """Each call has another length than the one before. The first, which is checked, has all tokens."""
    ends = range(keys.shape[2], keys.shape[2] - _LENGTHS, -1)
    views = [(query, keys[:, :, :end], values[:, :, :end]) for end in ends]
    return itertools.starmap(attend, itertools.cycle(views)).__next__


def _in_floats(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The heads that share a KV head are its queries, which is faster than `enable_gqa`."""
    by_kv_head = query.view(len(query), _KV_HEADS, -1, _FEATURES)
    return F.scaled_dot_product_attention(by_kv_head, keys, values).view(query.shape)


def _against_floats(ours: Implementation, query: Tensor, floats: list[Tensor], stored_bytes: int) -> Contest:
    """`floats` are the keys and values that the codes stand for."""
    expected = _in_floats(query.float(), *floats)

    def check(result: Tensor) -> None:
        error = float((result.view(expected.shape) - expected).abs().max())
        size = float(expected.abs().max())
        assert error <= (1e-4 if result.itemsize == 4 else 3e-2) * size, f"it is off by {error:.3g} in {size:.3g}"

    peers = {
        f"{name} attention": _shrinking(_in_floats, *(each.to(getattr(torch, name)) for each in (query, *floats)))
        for name in ("float32", "bfloat16")
    }
    return Contest(ours, peers, check, stored_bytes + query.nbytes, query.nbytes)


def _operands(options: Options, batch: int, tokens: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A query, and the keys with the values."""
    states = torch.randn(2, batch * options.scale, _KV_HEADS, tokens, _FEATURES, device=options.device)
    return torch.randn(states.size(1), _HEADS, 1, _FEATURES, device=options.device).to(dtype), states


def _attention(options: Options, scheme: str, batch: int, tokens: int, dtype: torch.dtype) -> Contest:
    query, states = _operands(options, batch, tokens, dtype)
    caches = [ops.quantize(each, **_SCHEMES[scheme]) for each in states]
    ours = _shrinking(ops.quantized_attention, query, *caches)
    return _against_floats(ours, query, [ops.dequantize(q) for q in caches], sum(q.nbytes for q in caches))


def _cache_attention(options: Options, format: str, batch: int, tokens: int, dtype: torch.dtype) -> Contest:
    query, states = _operands(options, batch, tokens, dtype)
    layout = cache_layout(format, None, True, _FEATURES, _FEATURES, dtype)
    buffers = new_buffers(layout, len(query), _KV_HEADS, coded(tokens) // BLOCK, RECENT, options.device)
    cache_write(*buffers, *states, None, None, tokens, format, layout.group)
    calls = [
        (query, *buffers, None, None, end, end, 0, True, None, None, None, format, layout.group)
        for end in range(tokens, tokens - _LENGTHS, -1)
    ]
    floats = list(portable_cache.read(layout, buffers, 0, tokens, tokens, torch.float32))
    read_bytes = sum(part.nbytes for part in buffers[:4]) + buffers.recent[:, :, : tokens - coded(tokens)].nbytes
    return _against_floats(
        itertools.starmap(cache_attention, itertools.cycle(calls)).__next__, query, floats, read_bytes
    )


def _plain_write(data: Tensor, scale: Tensor, x: Tensor, start: int) -> None:
    step = x.abs().amax(3, keepdim=True) / 127
    count = x.size(2)
    data[:, :, start : start + count] = (x / step).round().to(data.dtype)
    scale[:, :, start : start + count] = step


def _writing(options: Options, tokens: int) -> Contest:
    x = torch.randn(options.scale, _KV_HEADS, tokens, _FEATURES, device=options.device)

    def into_own_cache(write: Callable[[ops.QTensor], None]) -> Callable[[], ops.QTensor]:
        shape = (*x.shape[:2], tokens + _LENGTHS, _FEATURES)
        cache = ops.QTensor.zeros(shape, **_SCHEMES["int8 per token"], device=options.device)

        def run() -> ops.QTensor:
            write(cache)
            return cache

        return run

    def by_torch(write: Callable[..., None]) -> Callable[[], ops.QTensor]:
        return into_own_cache(lambda q: write(q.data, q.scale, x, _LENGTHS))

    expected = by_torch(_plain_write)()

    def check(result: ops.QTensor) -> None:  # Compiled code multiplies by a reciprocal, and so may round otherwise.
        torch.testing.assert_close(result.scale, expected.scale)
        torch.testing.assert_close(result.data, expected.data, rtol=0, atol=1)

    peers = {"eager": _plain_write} | ({} if options.quick else compiled(_plain_write, options.device))
    ours = into_own_cache(lambda q: ops.quantize_into(q, x, 2, _LENGTHS))
    written = x.numel() + x.nbytes // _FEATURES
    return Contest(ours, {name: by_torch(peer) for name, peer in peers.items()}, check, x.nbytes, written)


def _label(scheme: str, batch: int, tokens: int, dtype: torch.dtype) -> str:
    return f"{scheme}, {f'{batch} × ' * (batch > 1)}{tokens:,} tokens{', bfloat16' * (dtype == torch.bfloat16)}"


def _rows(schemes: Sequence[str], quick: bool) -> list[tuple[str, int, int, torch.dtype]]:
    rows = [(scheme, 1, 4096, torch.float32) for scheme in schemes]
    rows += [(schemes[0], 8, 2048, torch.float32), (schemes[0], 1, 256, torch.float32)]
    rows += [(scheme, 1, 32768, torch.bfloat16) for scheme in schemes]
    return rows[: 1 if quick else None]


def cases(options: Options) -> Iterator[Case]:
    for number, row in enumerate(_rows(list(_SCHEMES), options.quick)):
        build = functools.partial(_attention, options, *row)
        headline = "quantized_attention, int8" if number == 0 else None
        yield Case("quantized_attention", _ATTENTION, _label(*row), build, headline=headline)
    for row in _rows(("int8", "int4", "float8_e4m3fn"), options.quick):
        yield Case(
            "cache_attention", _CACHE_ATTENTION, _label(*row), functools.partial(_cache_attention, options, *row)
        )
    for label, tokens in (("one token", 1), ("4,096 tokens", 4096)):
        yield Case("quantize_into", _WRITING, label, functools.partial(_writing, options, tokens))
