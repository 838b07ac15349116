"""The declaration of a call of attention, which its op and that of its backward share."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune.gpus import on_host

from .._core import checks
from .._core.backends import backend_for
from .._core.dtypes import FLOATS, INDICES
from .._core.op import Arguments, Result
from .._torch_private.symbolic import holds
from ..quantized import checks as quantized_checks
from ..quantized.formats import FORMATS
from .backends import MAX_DECODE_QUERIES, Cache, Layout

OP = "quantized_attention"
_MAX_CAPACITY = 4  # Tokens for each query, up to which torch's attention wastes little on those beyond a prompt.


class Operand(NamedTuple):
    """The keys or the values, under the names of a workload line."""

    format: str
    shape: tuple[int, ...]
    block_shape: tuple[int, ...]
    scale_dtype: torch.dtype
    zero_point_dtype: torch.dtype | None

    def layout(self) -> Layout:
        features = operator.index(self.shape[3])
        return Layout(FORMATS[self.format], features, self.block_shape, self.scale_dtype, self.zero_point_dtype)


class Call(NamedTuple):
    args: Arguments
    keys: Operand
    values: Operand
    heads: int
    queries: int
    dtype: torch.dtype

    @property
    def results(self) -> Result:
        return Result((*self.args.query.shape[:3], self.values.shape[3]), self.dtype)

    @property
    def workload(self) -> str | None:
        return OP if self.args.query.numel() and is_for_kernel(self.args) else None

    def __getattr__(self, name: str) -> Any:
        """A line states the keys, and the values only where they differ."""
        if name.startswith("values_") and self.values != self.keys:
            return getattr(self.values, name.removeprefix("values_"))
        return getattr(self.keys, name)


def keys_of(args: Arguments) -> Cache:
    return args.key_data, args.key_scale, args.key_zero_point


def values_of(args: Arguments) -> Cache:
    return args.value_data, args.value_scale, args.value_zero_point


def _declare_operand(cache: Cache, padding: int, format: str, block_shape: Any) -> Operand:
    data, scale, zero_point = cache
    shape = quantized_checks.layout(OP, data, scale, zero_point, padding, format, block_shape)
    return Operand(format, shape, tuple(block_shape), scale.dtype, None if zero_point is None else zero_point.dtype)


def declare(args: Arguments) -> Call:
    query = args.query
    checks.dtype(OP, "query", query, FLOATS)
    keys = _declare_operand(keys_of(args), args.key_padding, args.key_format, args.key_blocks)
    values = _declare_operand(values_of(args), args.value_padding, args.value_format, args.value_blocks)
    for name, shape in (("query", query.shape), ("keys", keys.shape), ("values", values.shape)):
        if len(shape) != 4:
            raise RuntimeError(f"{OP}: {name} has shape {list(shape)}, expected [batch, heads, tokens, features]")
    batch, heads, queries, features = query.shape
    _, kv_heads, tokens, _ = keys.shape
    has_stray_heads = heads != 0 if holds(kv_heads == 0) else heads % kv_heads != 0
    if checks.differ((keys.shape[0], keys.shape[3]), (batch, features)) or holds(has_stray_heads):
        raise RuntimeError(
            f"{OP}: keys has shape {list(keys.shape)}, expected a batch of {batch}, heads that divide {heads}, "
            f"and {features} features, as query has shape {list(query.shape)}"
        )
    if checks.differ(values.shape[:3], keys.shape[:3]):
        raise RuntimeError(
            f"{OP}: values has shape {list(values.shape)}, expected {list(keys.shape)} but for its features"
        )
    checks.same_device(OP, "keys", args.key_data, "query", query)
    checks.same_device(OP, "values", args.value_data, "query", query)
    if args.mask is not None:
        check_mask(OP, args.mask, query, (batch, heads, queries, tokens))
    if args.lengths is not None:
        checks.dtype(OP, "lengths", args.lengths, INDICES)
        checks.same_device(OP, "lengths", args.lengths, "query", query)
        if checks.differ(args.lengths.shape, (batch,)):
            raise RuntimeError(f"{OP}: lengths has shape {list(args.lengths.shape)}, expected {[batch]}")
    check_softmax(OP, query, args.softcap, args.sinks)
    return Call(args, keys, values, heads, queries, query.dtype)


def check_softmax(op: str, query: Tensor, softcap: float | None, sinks: Tensor | None) -> None:
    limits = torch.finfo(torch.float32)
    if softcap is not None and not limits.tiny <= softcap <= limits.max:
        raise RuntimeError(f"{op}: softcap is {softcap}, expected a positive number within the range of float32")
    if sinks is not None:
        checks.dtype(op, "sinks", sinks, FLOATS)
        checks.same_device(op, "sinks", sinks, "query", query)
        if checks.differ(sinks.shape, query.shape[1:2]):
            raise RuntimeError(f"{op}: sinks has shape {list(sinks.shape)}, expected {[query.size(1)]}, the heads")


def check_mask(op: str, mask: Tensor, query: Tensor, scores: tuple[int, ...]) -> None:
    sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.ndim > 4 or any(holds(size != full) and holds(size != 1) for size, full in sizes):
        raise RuntimeError(f"{op}: mask has shape {list(mask.shape)}, expected one that broadcasts to {list(scores)}")
    checks.dtype(op, "mask", mask, (torch.bool, *FLOATS))
    checks.same_device(op, "mask", mask, "query", query)


def is_for_kernel(args: Arguments) -> bool:
    """Decoding is, and so is a prefill in a far larger cache on a GPU: the host cannot trim that to its `lengths`."""
    queries = args.query.size(2)
    if queries <= MAX_DECODE_QUERIES:
        return True
    if args.lengths is None or on_host(args.query) or backend_for(args.query.device) != "triton":
        return False
    return args.key_data.size(2) > _MAX_CAPACITY * queries
