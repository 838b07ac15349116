"""`cache_write`, which appends keys and values to a KV cache. It has no config, so tuning never repeats a write."""

from typing import Any, NamedTuple

import torch

from .._core import checks, symbols
from .._core.dtypes import FLOATS
from .._core.op import Arguments, define
from .._core.steps import in_order, step
from .._torch_private.symbolic import holds
from .._torch_private.tensors import increment_versions
from .backends.cache import Buffers, CacheLayout, CacheWrite
from .cache_buffers import buffers_of, choose_backend, declare_buffers, is_read_on_host, line_key

_OP = "cache_write"
_SCHEMA = (
    "cache_write(Tensor(a!) key_codes, Tensor(b!) key_scales, Tensor(c!) value_codes, Tensor(d!) value_scales, "
    "Tensor(e!) recent, Tensor keys, Tensor values, Tensor? live, Tensor? position, SymInt end, str format, int group) "
    "-> ()"
)


class _Call(NamedTuple):
    args: Arguments
    layout: CacheLayout
    new_tokens: int
    results: None = None
    workload: str = _OP

    def __getattr__(self, name: str) -> Any:
        return line_key(self, name)


def check_tokens(op: str, keys: Any, values: Any, layout: CacheLayout, recent: torch.Tensor) -> None:
    """That they fit a cache."""
    for name, tokens, features in (("keys", keys, layout.key_features), ("values", values, layout.value_features)):
        checks.dtype(op, name, tokens, FLOATS)
        checks.same_device(op, name, tokens, "the cache", recent)
        expected = (*recent.shape[:2], *keys.shape[2:3], features)
        if checks.differ(tokens.shape, expected):
            raise RuntimeError(f"{op}: {name} has shape {list(tokens.shape)}, expected {list(expected)}")


def full_cache(op: str, held: int, count: int, limit: int) -> RuntimeError:
    return RuntimeError(f"{op}: the cache is full: {held} tokens and {count} more exceed max_cache_len={limit}")


def _declare(args: Arguments) -> _Call:
    layout = declare_buffers(_OP, args, args.position)
    check_tokens(_OP, args.keys, args.values, layout, args.recent)
    count = args.keys.size(2)
    if holds(count > args.end):
        raise RuntimeError(f"{_OP}: got {count} tokens, expected at most {args.end}")
    if args.live is not None:
        checks.dtype(_OP, "live", args.live, (torch.bool,))
        checks.same_device(_OP, "live", args.live, "the cache", args.recent)
        if args.live.ndim != 2 or holds(args.live.size(0) != args.recent.size(0)):
            raise RuntimeError(f"{_OP}: live has shape {list(args.live.shape)}, expected [{args.recent.size(0)}, any]")
    return _Call(args, layout, count)


def _plan(args: Arguments, call: _Call) -> None:
    buffers = buffers_of(args)
    position = args.position
    start = args.end - call.new_tokens
    if position is not None and is_read_on_host(position):
        start = symbols.read(int, position)
        position = None
        if start < 0:
            raise RuntimeError(f"{_OP}: position is {start}, expected at least 0")
        if start + call.new_tokens > args.end:
            raise full_cache(_OP, start, call.new_tokens, args.end)
    if 0 in args.keys.shape:
        return None
    write = CacheWrite(buffers, args.keys, args.values, args.live, position, start, args.end)
    written = choose_backend(call.layout, buffers, args.keys, args.values).plan_cache_write(call.layout, write)
    return in_order(written, step(increment_versions, tuple(buffers)), None)


def _vmap(info: Any, dims: Arguments, args: Arguments) -> tuple[None, None]:
    if any(getattr(dims, name) is None for name in Buffers._fields):
        raise RuntimeError(f"{_OP}: under vmap all buffers must be mapped, or several writes would meet in one")
    for index in range(info.batch_size):
        cache_write(*(arg.select(dim, index) if type(dim) is int else arg for arg, dim in zip(args, dims, strict=True)))
    return None, None


cache_write = define(_SCHEMA, declare=_declare, plan=_plan, vmap=_vmap, sharding="CACHE_WRITE")
"""Appends `keys` and `values` of `[batch, kv_heads, tokens, features]`, and encodes the blocks that they complete.

The cache then has `end` tokens. With `position`, a tensor without dimensions, they are written from there and `end` is
a limit: a write beyond it changes nothing, and raises or on a GPU fails a device-side assertion. `live` has a bool for
each sequence and position. It keeps padding out of the ranges of the keys. There is no gradient.
"""
