"""The two ops of a decoding step: writing a token into a quantized cache, and attending from its codes."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import ops

from .case import Case, Contest, Implementation, Options, compiled

_HEADS = 32
_KV_HEADS = 8
_FEATURES = 128
_LENGTHS = 16
_ATTENTION = "One query attends to a quantized cache"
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


def _attention(options: Options, scheme: str, batch: int, tokens: int, dtype: torch.dtype) -> Contest:
    shape = (batch * options.scale, _KV_HEADS, tokens, _FEATURES)
    query = torch.randn(shape[0], _HEADS, 1, _FEATURES, device=options.device).to(dtype)
    caches = [ops.quantize(torch.randn(shape, device=options.device), **_SCHEMES[scheme]) for _ in range(2)]
    floats = [ops.dequantize(q) for q in caches]
    expected = _in_floats(query.float(), *floats)

    def check(result: Tensor) -> None:
        error = float((result - expected).abs().max())
        size = float(expected.abs().max())
        assert error <= (1e-4 if result.itemsize == 4 else 3e-2) * size, f"it is off by {error:.3g} in {size:.3g}"

    peers = {
        f"{name} attention": _shrinking(_in_floats, *(each.to(getattr(torch, name)) for each in (query, *floats)))
        for name in ("float32", "bfloat16")
    }
    ours = _shrinking(ops.quantized_attention, query, *caches)
    return Contest(ours, peers, check, sum(q.nbytes for q in caches) + query.nbytes, query.nbytes)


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


def cases(options: Options) -> Iterator[Case]:
    rows = [(scheme, 1, 4096, torch.float32) for scheme in _SCHEMES]
    rows += [("int8 per token", 8, 2048, torch.float32), ("int8 per token", 1, 256, torch.float32)]
    rows += [(scheme, 1, 32768, torch.bfloat16) for scheme in _SCHEMES]
    for number, (scheme, batch, tokens, dtype) in enumerate(rows[: 1 if options.quick else None]):
        label = f"{scheme}, {f'{batch} × ' * (batch > 1)}{tokens:,} tokens{', bfloat16' * (dtype == torch.bfloat16)}"
        build = functools.partial(_attention, options, scheme, batch, tokens, dtype)
        headline = "quantized_attention, int8" if number == 0 else None
        yield Case("quantized_attention", _ATTENTION, label, build, headline=headline)
    for label, tokens in (("one token", 1), ("4,096 tokens", 4096)):
        yield Case("quantize_into", _WRITING, label, functools.partial(_writing, options, tokens))
