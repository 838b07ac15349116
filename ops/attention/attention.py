"""`quantized_attention`."""

import torch
from torch import Tensor

from autotune import Bucket, size_bucket
from autotune.gpus import on_host

from .._core import checks
from .._core.dtypes import FLOATS, autocast_dtype
from .._core.jit_trace import traced_whole
from .._core.op import Arguments, define
from .._core.steps import in_order, step
from .._torch_private.tensors import assert_on_device
from ..quantized.qtensor import QTensor, as_qtensor
from .backends import MAX_DECODE_QUERIES, Backend, Operands, Problem, backend, portable
from .backward import derivative
from .call import OP, Call, declare, is_for_kernel, keys_of, values_of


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
    softcap: float | None = None,
    sinks: Tensor | None = None,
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
        softcap: A scaled score becomes `softcap * tanh(score / softcap)`, before the mask.
        sinks: Floats of `[heads]`: one more score for each head, which joins the softmax and has no value.

    Returns:
        `[batch, heads, queries, features of values]`, in the dtype of `query`.

    Raises:
        RuntimeError: The shapes do not fit, `softcap` is not positive and finite, or a length is out of range. On a GPU
            the last is a device-side assertion.
        NotImplementedError: From a second derivative.

    Example:
        >>> keys = ops.quantize(torch.ones(1, 1, 3, 2), block_shape=(1, 1, 1, -1))
        >>> values = ops.quantize(torch.tensor([2.0, 4.0, 9.0]).view(1, 1, 3, 1), block_shape=(1, 1, 1, -1))
        >>> ops.quantized_attention(torch.ones(1, 2, 1, 2), keys, values, lengths=torch.tensor([2])).flatten()
        tensor([3., 3.])
    """
    if not isinstance(query, Tensor):
        raise checks.wrong_type(OP, "query", query, "a Tensor")
    if not isinstance(keys, QTensor):
        keys = as_qtensor(OP, keys, "keys")
    if not isinstance(values, QTensor):
        values = as_qtensor(OP, values, "values")
    if not isinstance(causal, bool):
        raise checks.wrong_type(OP, "causal", causal, "a bool")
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
        scale if scale is None or type(scale) is float else checks.real(OP, "scale", scale),
        keys.padding,
        keys.format,
        keys.block_shape,
        values.padding,
        values.format,
        values.block_shape,
        softcap if softcap is None or type(softcap) is float else checks.real(OP, "softcap", softcap),
        sinks,
    )


_SCHEMA = (
    "quantized_attention(Tensor query, Tensor key_data, Tensor key_scale, Tensor? key_zero_point, Tensor value_data, "
    "Tensor value_scale, Tensor? value_zero_point, Tensor? mask, Tensor? lengths, int causal, float? scale, "
    "SymInt key_padding, str key_format, int[] key_blocks, SymInt value_padding, str value_format, int[] value_blocks, "
    "float? softcap=None, Tensor? sinks=None) -> Tensor"
)
_LABELS = {f"{side}_{part}": f"{side}s.{part}" for side in ("key", "value") for part in ("data", "scale", "zero_point")}


def _choose_backend(args: Arguments, problem: Problem) -> Backend:
    chosen = backend(problem.device)
    layouts = (problem.keys, problem.values)
    if not (all(map(chosen.supports, layouts)) and is_for_kernel(args)):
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


def _bucket(call: Call, problem: Problem) -> Bucket:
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
            raise RuntimeError(f"{OP}: lengths holds {length}, expected 0 to {tokens}, the number of tokens")


def _assert_lengths(lengths: Tensor, tokens: int) -> None:
    assert_on_device(((lengths >= 0) & (lengths <= tokens)).all(), f"{OP}: lengths must fit the tokens")


def _plan(args: Arguments, call: Call) -> Tensor:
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
    operands = Operands(query, keys_of(args), values_of(args), args.mask, args.lengths, scale, args.softcap, args.sinks)
    result = chosen.plan(_bucket(call, problem), problem, operands)
    if args.lengths is None or (chosen is not portable and not problem.on_host):  # The GPU's kernel asserts them.
        return result
    return in_order(step(_check_lengths if problem.on_host else _assert_lengths, args.lengths, tokens), result)


_attention = define(_SCHEMA, declare=declare, plan=_plan, backward=derivative, sharding="ATTENTION", labels=_LABELS)
