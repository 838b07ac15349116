"""`quantized_attention`."""

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autotune import Bucket, size_bucket
from autotune.gpus import on_host

from .._core import checks
from .._core.autograd import Gradients, saved_arguments
from .._core.backends import backend_for
from .._core.dtypes import FLOATS, INDICES, autocast_dtype, wide
from .._core.jit_trace import traced_whole
from .._core.op import Arguments, Result, define
from .._core.steps import in_order, step
from .._torch_private.symbolic import holds
from .._torch_private.tensors import assert_on_device, is_batched, is_traced
from ..quantized import checks as quantized_checks
from ..quantized import dequantize
from ..quantized.formats import FORMATS
from ..quantized.qtensor import QTensor, as_qtensor
from .backends import MAX_DECODE_QUERIES, Backend, Cache, Layout, Operands, Problem, backend, portable
from .backward import attention_backward

_OP = "quantized_attention"
_MAX_CAPACITY = 4  # Tokens for each query, up to which torch's attention wastes little on those beyond a prompt.


@traced_whole
def quantized_attention(
    query: Tensor,
    keys: QTensor,
    values: QTensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    lengths: Tensor | None = None,
) -> Tensor:
    """`F.scaled_dot_product_attention` on `dequantize(keys)` and `dequantize(values)`, with `enable_gqa=True`.

    Up to 16 queries attend straight from the codes. A fully masked query gives zeros.

    Args:
        query: Floats of `[batch, heads, queries, features]`.
        keys: `[batch, kv_heads, tokens, features]`, where `kv_heads` divides `heads`.
        values: The same, with any number of features.
        mask: Broadcasts to `[batch, heads, queries, tokens]`. Bools say which tokens a query sees; floats are added.
        causal: Whether the queries are the last live tokens, each of which sees no later one.
        scale: Of the scores, by default `features ** -0.5`.
        lengths: `[batch]`, int32 or int64: each sequence's number of live tokens. What lies beyond has no effect.

    Returns:
        `[batch, heads, queries, features of values]`, in the dtype of `query`.

    Raises:
        RuntimeError: The shapes do not fit, or a length is out of range. On a GPU that is a device-side assertion.
        NotImplementedError: From a second derivative.

    Example:
        >>> keys = ops.quantize(torch.ones(1, 1, 3, 2), block_shape=(1, 1, 1, -1))
        >>> values = ops.quantize(torch.tensor([2.0, 4.0, 9.0]).view(1, 1, 3, 1), block_shape=(1, 1, 1, -1))
        >>> ops.quantized_attention(torch.ones(1, 2, 1, 2), keys, values, lengths=torch.tensor([2])).flatten()
        tensor([3., 3.])
    """
    if not isinstance(query, Tensor):
        raise checks.wrong_type(_OP, "query", query, "a Tensor")
    if not isinstance(keys, QTensor):
        keys = as_qtensor(_OP, keys, "keys")
    if not isinstance(values, QTensor):
        values = as_qtensor(_OP, values, "values")
    if not isinstance(causal, bool):
        raise checks.wrong_type(_OP, "causal", causal, "a bool")
    cast = autocast_dtype(query)
    if cast is not None and query.dtype in FLOATS[:3]:
        query = query.to(cast)
    return _attention(
        query,
        keys.data,
        keys.scale,
        keys.zero_point,
        values.data,
        values.scale,
        values.zero_point,
        mask,
        lengths,
        int(causal),
        scale if scale is None or type(scale) is float else checks.real(_OP, "scale", scale),
        keys.padding,
        keys.format,
        keys.block_shape,
        values.padding,
        values.format,
        values.block_shape,
    )


_SCHEMA = (
    "quantized_attention(Tensor query, Tensor key_data, Tensor key_scale, Tensor? key_zero_point, Tensor value_data, "
    "Tensor value_scale, Tensor? value_zero_point, Tensor? mask, Tensor? lengths, int causal, float? scale, "
    "SymInt key_padding, str key_format, int[] key_blocks, SymInt value_padding, str value_format, int[] value_blocks) "
    "-> Tensor"
)
_LABELS = {f"{side}_{part}": f"{side}s.{part}" for side in ("key", "value") for part in ("data", "scale", "zero_point")}


class _Operand(NamedTuple):
    """The keys or the values, under the names of a workload line."""

    format: str
    shape: tuple[int, ...]
    block_shape: tuple[int, ...]
    scale_dtype: torch.dtype
    zero_point_dtype: torch.dtype | None

    def layout(self) -> Layout:
        features = operator.index(self.shape[3])
        return Layout(FORMATS[self.format], features, self.block_shape, self.scale_dtype, self.zero_point_dtype)


class _Call(NamedTuple):
    args: Arguments
    keys: _Operand
    values: _Operand
    heads: int
    queries: int
    dtype: torch.dtype

    @property
    def results(self) -> Result:
        return Result((*self.args.query.shape[:3], self.values.shape[3]), self.dtype)

    @property
    def workload(self) -> str | None:
        return _OP if self.args.query.numel() and _is_for_kernel(self.args) else None

    def __getattr__(self, name: str) -> Any:
        """A line states the keys, and the values only where they differ."""
        if name.startswith("values_") and self.values != self.keys:
            return getattr(self.values, name.removeprefix("values_"))
        return getattr(self.keys, name)


def _keys(args: Arguments) -> Cache:
    return args.key_data, args.key_scale, args.key_zero_point


def _values(args: Arguments) -> Cache:
    return args.value_data, args.value_scale, args.value_zero_point


def _declare_operand(cache: Cache, padding: int, format: str, block_shape: Any) -> _Operand:
    data, scale, zero_point = cache
    shape = quantized_checks.layout(_OP, data, scale, zero_point, padding, format, block_shape)
    return _Operand(format, shape, tuple(block_shape), scale.dtype, None if zero_point is None else zero_point.dtype)


def _declare(args: Arguments) -> _Call:
    query = args.query
    checks.dtype(_OP, "query", query, FLOATS)
    keys = _declare_operand(_keys(args), args.key_padding, args.key_format, args.key_blocks)
    values = _declare_operand(_values(args), args.value_padding, args.value_format, args.value_blocks)
    for name, shape in (("query", query.shape), ("keys", keys.shape), ("values", values.shape)):
        if len(shape) != 4:
            raise RuntimeError(f"{_OP}: {name} has shape {list(shape)}, expected [batch, heads, tokens, features]")
    batch, heads, queries, features = query.shape
    _, kv_heads, tokens, _ = keys.shape
    has_stray_heads = heads != 0 if holds(kv_heads == 0) else heads % kv_heads != 0
    if checks.differ((keys.shape[0], keys.shape[3]), (batch, features)) or holds(has_stray_heads):
        raise RuntimeError(
            f"{_OP}: keys has shape {list(keys.shape)}, expected a batch of {batch}, heads that divide {heads}, "
            f"and {features} features, as query has shape {list(query.shape)}"
        )
    if checks.differ(values.shape[:3], keys.shape[:3]):
        raise RuntimeError(
            f"{_OP}: values has shape {list(values.shape)}, expected {list(keys.shape)} but for its features"
        )
    checks.same_device(_OP, "keys", args.key_data, "query", query)
    checks.same_device(_OP, "values", args.value_data, "query", query)
    if args.mask is not None:
        _check_mask(args.mask, query, (batch, heads, queries, tokens))
    if args.lengths is not None:
        checks.dtype(_OP, "lengths", args.lengths, INDICES)
        checks.same_device(_OP, "lengths", args.lengths, "query", query)
        if checks.differ(args.lengths.shape, (batch,)):
            raise RuntimeError(f"{_OP}: lengths has shape {list(args.lengths.shape)}, expected {[batch]}")
    return _Call(args, keys, values, heads, queries, query.dtype)


def _check_mask(mask: Tensor, query: Tensor, scores: tuple[int, ...]) -> None:
    sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.ndim > 4 or any(holds(size != full) and holds(size != 1) for size, full in sizes):
        raise RuntimeError(f"{_OP}: mask has shape {list(mask.shape)}, expected one that broadcasts to {list(scores)}")
    checks.dtype(_OP, "mask", mask, (torch.bool, *FLOATS))
    checks.same_device(_OP, "mask", mask, "query", query)


def _is_for_kernel(args: Arguments) -> bool:
    """Decoding is, and so is a prefill in a far larger cache on a GPU: the host cannot trim that to its `lengths`."""
    queries = args.query.size(2)
    if queries <= MAX_DECODE_QUERIES:
        return True
    if args.lengths is None or on_host(args.query) or backend_for(args.query.device) != "triton":
        return False
    return args.key_data.size(2) > _MAX_CAPACITY * queries


def _choose_backend(args: Arguments, problem: Problem) -> Backend:
    chosen = backend(problem.device)
    layouts = (problem.keys, problem.values)
    if not (all(map(chosen.supports, layouts)) and _is_for_kernel(args)):
        return portable
    is_empty = 0 in (*args.query.shape, args.key_data.size(2), problem.values.features)
    is_double = torch.float64 in (problem.dtype, problem.keys.scale_dtype, problem.values.scale_dtype)
    if is_empty or is_double or args.key_data.stride(3) != 1 or args.value_data.stride(3) != 1:
        return portable
    if problem.queries > MAX_DECODE_QUERIES:  # The GPU's kernel finds a query's row in either with 32 bits.
        tensors = [tensor for tensor in (args.query, args.mask) if tensor is not None and tensor.ndim > 1]
        if any(tensor.size(-2) * tensor.stride(-2) >= 1 << 31 for tensor in tensors):
            return portable
    return chosen


def _bucket(call: _Call, problem: Problem) -> Bucket:
    batch, kv_heads, tokens, _ = call.keys.shape
    exact = {
        "dtype": problem.dtype,
        "features": problem.keys.features,
        "rows": size_bucket(problem.group * call.queries),
        "format": call.keys.format,
        "block": call.keys.block_shape[3],
        "zero_point": call.keys.zero_point_dtype is not None,
    }
    sizes = {"sequences": size_bucket(batch * kv_heads), "tokens": size_bucket(tokens)}
    # A cache grows with each token, so tuning it once it is large would stall a generation in the middle.
    return Bucket(problem.device, exact, sizes, is_large=False)


def _check_lengths(lengths: Tensor, tokens: int) -> None:
    for length in lengths.tolist():
        if not 0 <= length <= tokens:
            raise RuntimeError(f"{_OP}: lengths holds {length}, expected 0 to {tokens}, the number of tokens")


def _assert_lengths(lengths: Tensor, tokens: int) -> None:
    assert_on_device(((lengths >= 0) & (lengths <= tokens)).all(), f"{_OP}: lengths must fit the tokens")


def _plan(args: Arguments, call: _Call) -> Tensor:
    query = args.query
    _, kv_heads, tokens, _ = call.keys.shape
    problem = Problem(
        device=query.device,
        on_host=on_host(query),
        dtype=query.dtype,
        group=int(call.heads // max(kv_heads, 1)),
        queries=int(call.queries) if call.queries <= MAX_DECODE_QUERIES else size_bucket(call.queries),
        keys=call.keys.layout(),
        values=call.values.layout(),
        mask_dtype=None if args.mask is None else args.mask.dtype,
        causal=bool(args.causal),
    )
    chosen = _choose_backend(args, problem)
    scale = portable.default_scale(problem.keys.features) if args.scale is None else args.scale
    operands = Operands(query, _keys(args), _values(args), args.mask, args.lengths, scale)
    result = chosen.plan(_bucket(call, problem), problem, operands)
    if args.lengths is None or (chosen is not portable and not problem.on_host):  # The GPU's kernel asserts them.
        return result
    return in_order(step(_check_lengths if problem.on_host else _assert_lengths, args.lengths, tokens), result)


def _backward(ctx: Any, needs: Arguments, grad: Tensor) -> Gradients:
    """It dequantizes the live tokens, and takes the gradients of their floats to the scales and zero points."""
    args = saved_arguments(ctx)
    tokens = args.key_data.size(2)
    lengths = args.lengths
    mask = None if args.mask is None else args.mask.expand(*args.query.shape[:3], tokens)
    keys = _keys(args)
    values = _values(args)
    is_trimmed = lengths is not None and all(map(_is_plain, (lengths, args.key_data, args.value_data)))
    if is_trimmed and on_host(lengths):
        tokens, lengths = portable.live_tokens(lengths, tokens)
        keys = portable.first_tokens(keys, args.key_blocks[2], tokens)
        values = portable.first_tokens(values, args.value_blocks[2], tokens)
        mask = None if mask is None else mask[..., :tokens]
    key_parts = (*keys, args.key_padding, args.key_format, args.key_blocks)
    value_parts = (*values, args.value_padding, args.value_format, args.value_blocks)
    floats = [dequantize.dequantize_op(*parts, wide(parts[1].dtype)) for parts in (key_parts, value_parts)]
    query_grad, key_grad, value_grad, mask_grad = attention_backward(
        grad, args.query, *floats, mask, lengths, args.causal, needs.mask, args.scale
    )
    grads: dict[str, Tensor | None] = {}
    grads["key_scale"], grads["key_zero_point"] = dequantize.scale_gradients(
        key_grad, key_parts, (needs.key_scale, needs.key_zero_point), skips_zeros=True
    )
    grads["value_scale"], grads["value_zero_point"] = dequantize.scale_gradients(
        value_grad, value_parts, (needs.value_scale, needs.value_zero_point), skips_zeros=True
    )
    if is_trimmed:  # The tokens that were cut off get zeros.
        for name, live in grads.items():
            if live is not None and live.size(2) != getattr(args, name).size(2):
                grads[name] = F.pad(live, (0, 0, 0, getattr(args, name).size(2) - live.size(2)))
    if needs.mask:
        if is_trimmed:
            mask_grad = F.pad(mask_grad, (0, args.key_data.size(2) - tokens))
        grads["mask"] = mask_grad.sum_to_size(args.mask.shape)
    return grads | {"query": query_grad}


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not (tensor.is_meta or is_traced(tensor) or is_batched(tensor))


_attention = define(_SCHEMA, declare=_declare, plan=_plan, backward=_backward, sharding="ATTENTION", labels=_LABELS)
