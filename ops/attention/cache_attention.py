"""`cache_attention`, which attends to a KV cache's codes and to its newest floats in one pass."""

from typing import Any, NamedTuple

from torch import Tensor

from autotune import Bucket, size_bucket

from .._core import checks, symbols
from .._core.dtypes import FLOATS
from .._core.op import Arguments, Result, define
from .._torch_private.symbolic import holds
from .backends import MAX_DECODE_QUERIES, portable, portable_cache
from .backends.cache import CacheLayout, CacheOperands, CacheProblem, most_tokens
from .cache_buffers import buffers_of, choose_backend, declare_buffers, is_read_on_host, line_key
from .call import check_mask, check_softmax

_OP = "cache_attention"
_SCHEMA = (
    "cache_attention(Tensor query, Tensor key_codes, Tensor key_scales, Tensor value_codes, Tensor value_scales, "
    "Tensor recent, Tensor? mask, Tensor? length, SymInt end, SymInt span, SymInt mask_start, bool causal, "
    "float? scale, float? softcap, Tensor? sinks, str format, int group) -> Tensor"
)


class _Call(NamedTuple):
    args: Arguments
    layout: CacheLayout
    heads: int
    queries: int
    results: Result
    workload: str = _OP

    def __getattr__(self, name: str) -> Any:
        if name == "tokens":
            return most_tokens(self.args.end, self.args.span)
        return self.args.query.dtype if name == "query_dtype" else line_key(self, name)


def _declare(args: Arguments) -> _Call:
    query = args.query
    layout = declare_buffers(_OP, args, args.length)
    checks.dtype(_OP, "query", query, FLOATS)
    checks.same_device(_OP, "query", query, "the cache", args.recent)
    batch, kv_heads, _, _ = args.recent.shape
    if (
        query.ndim != 4
        or checks.differ((query.size(0), query.size(3)), (batch, layout.key_features))
        or holds(query.size(1) != 0 if holds(kv_heads == 0) else query.size(1) % kv_heads != 0)
    ):
        raise RuntimeError(
            f"{_OP}: query has shape {list(query.shape)}, expected "
            f"[{batch}, a multiple of {kv_heads}, queries, {layout.key_features}]"
        )
    _, heads, queries, _ = query.shape
    if holds(args.span < 0):
        raise RuntimeError(f"{_OP}: span is {args.span}, expected at least 0")
    if args.mask is not None:
        _check_columns(args)
        check_mask(_OP, args.mask, query, (batch, heads, queries, *(args.mask.shape[-1:] or (1,))))
    check_softmax(_OP, query, args.softcap, args.sinks)
    return _Call(args, layout, heads, queries, Result((batch, queries, heads, layout.value_features), query.dtype))


def _check_columns(args: Arguments) -> None:
    """That the mask has a column for each position that may be attended to, or one for all."""
    if not args.mask.ndim or holds(args.mask.size(-1) == 1):
        return
    first = args.end - most_tokens(args.end, args.span) if args.length is None else 0
    if holds(args.mask_start > first) or holds(args.mask_start + args.mask.size(-1) < args.end):
        raise RuntimeError(
            f"{_OP}: mask has shape {list(args.mask.shape)} and starts at position {args.mask_start}, expected a "
            f"column for each position from {first} to {args.end}"
        )


def _bucket(args: Arguments, problem: CacheProblem) -> Bucket:
    layout = problem.layout
    exact = {
        "dtype": problem.dtype,
        "features": layout.key_features,
        "rows": size_bucket(problem.rows),
        "format": layout.encoding,
        "block": layout.group,
        "zero_point": not layout.symmetric,
    }
    batch, kv_heads, _, _ = args.recent.shape
    sizes = {"sequences": size_bucket(batch * kv_heads), "tokens": size_bucket(most_tokens(args.end, args.span))}
    # A cache grows with each token, so tuning it once it is large would stall a generation in the middle.
    return Bucket(problem.device, exact, sizes, is_large=False)


def _plan(args: Arguments, call: _Call) -> Tensor:
    query = args.query
    buffers = buffers_of(args)
    length = args.length
    end = args.end
    if length is not None and is_read_on_host(length):
        end = symbols.read(int, length)
        length = None
        if not 0 <= end <= args.end:
            raise RuntimeError(f"{_OP}: length is {end}, expected 0 to {args.end}")
    is_for_kernel = 0 not in query.shape and call.queries <= MAX_DECODE_QUERIES and args.end > 0
    problem = CacheProblem(
        device=query.device,
        dtype=query.dtype,
        group=int(call.heads // max(args.recent.size(1), 1)),
        queries=int(call.queries),
        layout=call.layout,
        mask_dtype=None if args.mask is None else args.mask.dtype,
        causal=args.causal,
    )
    scale = portable.default_scale(call.layout.key_features) if args.scale is None else args.scale
    operands = CacheOperands(
        query, buffers, args.mask, length, end, args.span, args.mask_start, scale, args.softcap, args.sinks
    )
    chosen = choose_backend(call.layout, buffers, query) if is_for_kernel else portable_cache
    return chosen.plan_cache_attention(_bucket(args, problem), problem, operands)


cache_attention = define(_SCHEMA, declare=_declare, plan=_plan, sharding="CACHE_ATTENTION")
"""Attention of `query`, `[batch, heads, queries, features]`, to the last `span` tokens of a cache of `end`.

With `length`, a tensor without dimensions, that is the number of tokens, and `end` a bound on it. The first column of
`mask` is position `mask_start`. The other options are those of `quantized_attention`. The result is
`[batch, queries, heads, value features]`, as an output projection takes it, and has no gradient.
"""
