"""The op behind `quantized_attention`, and that of its backward."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autotune import Bucket, size_bucket
from autotune.gpus import on_host

from .._core import checks as _checks
from .._core.backends import backend, backend_for
from .._core.define import Op
from .._core.dtypes import FLOATS, INDICES, autocast_dtype, wide
from .._core.jit_trace import traced_whole
from .._core.plans import Plan, unplanned, untracked
from .._torch_private.symbolic import holds
from .._torch_private.tensors import assert_on_device, is_batched, is_traced
from ..quantized import checks, dequantize
from ..quantized.arguments import as_qtensor, of_tensors
from ..quantized.formats import scale_shape
from ..quantized.parts import Parts, Scales
from ..quantized.qtensor import QTensor, plain_blocks
from .backends import portable

MOST_QUERIES = 16  # With more, a call is bound by arithmetic, and torch's attention is the better kernel.
_MOST_ROOM = 4  # Tokens for each query, up to which torch's attention wastes little on those beyond a prompt.

_OP = "quantized_attention"
_SIDES = ("key", "value")
_TENSORS = ", ".join(f"Tensor {side}_data, Tensor {side}_scale, Tensor? {side}_zero_point" for side in _SIDES)
_LAYOUTS = ", ".join(f"SymInt {side}padding, str {side}_format, int[] {side}_blocks" for side in _SIDES)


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

    Up to 16 queries attend straight from the codes. A query that sees no token gives zeros.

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
    op = "quantized_attention"
    if not isinstance(query, Tensor):
        raise _checks.wrong_type(op, "query", query, "a Tensor")
    keys = of_tensors(op, "keys", as_qtensor(op, "keys", keys))
    values = of_tensors(op, "values", as_qtensor(op, "values", values))
    _checks.flag(op, "causal", causal)
    if scale is not None and (isinstance(scale, bool) or not isinstance(scale, (numbers.Real, torch.SymFloat))):
        raise _checks.wrong_type(op, "scale", scale, "a float")
    if lengths is not None and not isinstance(lengths, Tensor):
        raise _checks.wrong_type(op, "lengths", lengths, "a Tensor")
    if mask is not None:
        mask = _full_mask(op, mask, query, keys)
    if (dtype := autocast_dtype(query)) is not None and query.dtype in FLOATS[:3]:
        query = query.to(dtype)
    return attend(
        *(query, keys.data, keys.scale, keys.zero_point, values.data, values.scale, values.zero_point),
        *(mask, lengths, int(causal), scale if scale is None or isinstance(scale, torch.SymFloat) else float(scale)),
        *(keys.padding, keys.format, plain_blocks(keys), values.padding, values.format, plain_blocks(values)),
    )


def _full_mask(op: str, mask: Any, query: Tensor, keys: QTensor) -> Tensor:
    """A view with one element for each score."""
    _checks.tensor(op, "mask", mask)
    if query.ndim != 4 or keys.ndim != 4:  # The op refuses them.
        return mask
    shape = (*query.shape[:3], keys.data.size(2))
    if mask.ndim > 4 or any(
        size != full and size != 1 for size, full in zip(mask.shape[::-1], shape[::-1], strict=False)
    ):
        raise RuntimeError(f"{op}: mask has shape {list(mask.shape)}, expected one that broadcasts to {list(shape)}")
    return mask.expand(shape)


def _caches(args: Sequence[Any]) -> tuple[Parts, Parts]:
    """The keys and the values among the op's arguments."""
    return (
        Parts(args[1], args[11], args[12], Scales(args[2], args[3], tuple(args[13]))),
        Parts(args[4], args[14], args[15], Scales(args[5], args[6], tuple(args[16]))),
    )


def _check(*args: Any) -> tuple[int, ...]:
    """Gives the shape of the result."""
    query, mask, lengths = args[0], args[7], args[8]
    _checks.tensor(_OP, "query", query, FLOATS)
    keys, values = (
        checks.layout(_OP, data, *scales[:2], padding, format, scales.block_shape)
        for data, padding, format, scales in _caches(args)
    )
    for name, shape in (("query", query.shape), ("keys", keys), ("values", values)):
        if len(shape) != 4:
            raise RuntimeError(f"{_OP}: {name} has shape {list(shape)}, expected [batch, heads, tokens, features]")
    batch, heads, queries, features = query.shape
    if _checks.differ(keys, (batch, *keys[1:3], features)) or holds(
        heads != 0 if holds(keys[1] == 0) else heads % keys[1] != 0
    ):
        raise RuntimeError(
            f"{_OP}: keys has shape {list(keys)}, expected a batch of {batch}, heads that divide {heads}, "
            f"and {features} features, as query has shape {list(query.shape)}"
        )
    if _checks.differ(values[:3], keys[:3]):
        raise RuntimeError(f"{_OP}: values has shape {list(values)}, expected {list(keys)} but for its features")
    for name, tensor, dtypes, shape in (
        ("keys", args[1], None, None),
        ("values", args[4], None, None),
        ("mask", mask, (torch.bool, *FLOATS), (batch, heads, queries, keys[2])),
        ("lengths", lengths, INDICES, (batch,)),
    ):
        if tensor is not None:
            _checks.tensor(_OP, name, tensor, dtypes)
            _checks.same_device(_OP, name, tensor, "query", query)
            if shape is not None and _checks.differ(tensor.shape, shape):
                raise RuntimeError(f"{_OP}: {name} has shape {list(tensor.shape)}, expected {list(shape)}")
    return batch, heads, queries, values[3]


def _check_lengths(lengths: Tensor, tokens: int) -> None:
    if not on_host(lengths):
        assert_on_device(((lengths >= 0) & (lengths <= tokens)).all(), f"{_OP}: lengths must fit the tokens")
    elif strays := [length for length in lengths.tolist() if not 0 <= length <= tokens]:
        raise RuntimeError(f"{_OP}: lengths holds {strays[0]}, expected 0 to {tokens}, the number of tokens")


def _by_torch(query: Tensor, keys: Parts, values: Parts, mask: Any, lengths: Any, *options: Any) -> Tensor:
    if lengths is not None:
        tokens, lengths = portable.trimmed(lengths, keys.data.size(2))
        keys, values = (portable.first_tokens(cache, tokens) for cache in (keys, values))
        mask = None if mask is None else mask[..., :tokens]
    attend = portable.in_chunks if query.size(2) <= MOST_QUERIES else portable.at_once
    return attend(query, keys, values, mask, lengths, *options)


def _suits_a_kernel(query: Tensor, tokens: int, lengths: Tensor | None) -> bool:
    """The host cannot cut a GPU's cache to its lengths, and torch's attention would work through all of its room."""
    if query.size(2) <= MOST_QUERIES:
        return True
    may_be_mostly_room = lengths is not None and tokens > _MOST_ROOM * query.size(2)
    return may_be_mostly_room and not on_host(query) and backend_for(query.device) == "triton"


def _has_short_rows(query: Tensor, mask: Tensor | None) -> bool:
    """The GPU's kernel finds a query's row of either with 32 bits."""
    return query.size(2) * max(query.stride(2), 0 if mask is None else mask.stride(2)) < 1 << 31


def _factor(query: Tensor, scale: float | None) -> float:
    return max(query.size(3), 1) ** -0.5 if scale is None else scale


def _bucket(query: Tensor, keys: Parts, values: Parts) -> Bucket:
    (batch, heads, queries, features), (_, shared, tokens, _) = query.shape, keys.shape
    kind = {"dtype": query.dtype, "features": features, "rows": size_bucket(heads // shared * queries)}
    kind |= {"format": keys.format, "block": keys.scales.block_shape[3], "zero_point": keys.scales[1] is not None}
    sizes = {"sequences": size_bucket(batch * shared), "tokens": size_bucket(tokens)}
    # A cache grows with each token, so tuning it once it is large would stall a generation in the middle.
    return Bucket(query.device, kind, sizes, is_large=False)


def _kind(*args: Any) -> Any:
    (batch, *sizes), (_, shared, tokens, width) = args[0].shape, args[1].shape
    layouts = (*args[11:13], *args[13], *args[14:16], *args[16])
    is_roomy_prompt = len(sizes) == 3 and sizes[1] > MOST_QUERIES and tokens > _MOST_ROOM * sizes[1]
    return size_bucket(batch), *sizes, shared, size_bucket(tokens), is_roomy_prompt, width, args[4].size(3), *layouts


def _plan(*args: Any) -> Plan:
    (*_, features), query, caches = _check(*args), args[0], _caches(args)
    chosen, dtypes = backend(__package__, query.device), {query.dtype, *(each.scales.scale.dtype for each in caches)}
    is_prompt = query.size(2) > MOST_QUERIES
    room = caches[0].data.size(2)
    is_decoded = 0 not in (*query.shape, room, features) and _suits_a_kernel(query, room, args[8])
    is_decoded = is_decoded and torch.float64 not in dtypes and backend_for(query.device) != "portable"
    has_kernel = is_decoded and all(map(chosen.attends_to, caches))
    launch = chosen.bind_attention(_bucket(query, *caches)) if has_kernel else _by_torch
    asserts_lengths = has_kernel and backend_for(query.device) == "triton" and not on_host(query)
    widths = [each.shape[3] for each in caches]

    def run(*args: Any) -> Tensor:
        query, mask, lengths, caches = args[0], args[7], args[8], _caches(args)
        batch, shared, tokens, _ = args[1].shape
        fits = query.size(0) == batch and args[4].shape[:3] == (batch, shared, tokens)
        for (_, _, _, (scale, zero_point, block_shape)), width in zip(caches, widths, strict=True):
            blocks = scale_shape((batch, shared, tokens, width), block_shape)
            fits = fits and scale.shape == blocks and (zero_point is None or zero_point.shape == blocks)
        fits = fits and (mask is None or mask.shape == (*query.shape[:3], tokens))
        if not fits or (lengths is not None and lengths.size(0) != batch):
            _check(*args)
        is_dense = args[1].stride(3) == args[4].stride(3) == 1  # As the kernels need a token's codes.
        if is_prompt:
            is_dense = is_dense and _has_short_rows(query, mask)
        if lengths is not None and not (asserts_lengths and is_dense):
            _check_lengths(lengths, tokens)
        return (launch if is_dense else _by_torch)(
            query, *caches, mask, lengths, bool(args[9]), _factor(query, args[10])
        )

    return untracked(run)


def _derivative(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    args, needed = (*ctx.saved_tensors, *ctx.options), ctx.needs_input_grad
    query, mask, lengths, caches = args[0], args[7], args[8], _caches(args)
    is_cut = lengths is not None and all(map(_is_plain, (lengths, args[1], args[4])))
    if is_cut:
        tokens, lengths = portable.trimmed(lengths, args[1].size(2))
        caches = portable.first_tokens(caches[0], tokens), portable.first_tokens(caches[1], tokens)
        mask = None if mask is None else mask[..., :tokens]
    floats = [
        dequantize.repeat(data, *scales[:2], padding, format, scales[2], wide(scales.scale.dtype), [1] * 4)
        for data, padding, format, scales in caches
    ]
    query_grad, *grads, mask_grad = backward(grad, query, *floats, mask, lengths, args[9], needed[7], args[10])
    key_grads, value_grads = (
        dequantize.scale_gradients(grads[side], caches[side], needed[2 + 3 * side : 4 + 3 * side], skips_zeros=True)
        for side in (0, 1)
    )
    results = (query_grad, None, *key_grads, None, *value_grads, mask_grad if needed[7] else None)
    return tuple(map(_padded_like, results, args)) if is_cut else results


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not (tensor.is_meta or is_traced(tensor) or is_batched(tensor))


def _padded_like(grad: Tensor | None, given: Any) -> Tensor | None:
    """With zeros for the tokens that were cut off."""
    if grad is None or grad.shape == given.shape:
        return grad
    return F.pad(grad, (0, given.size(3) - grad.size(3), 0, given.size(2) - grad.size(2)))


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:9])
    ctx.options = inputs[9:]


def _cache_fields(cache: Parts) -> dict[str, Any]:
    scale, zero_point, block_shape = cache.scales
    fields = {"format": cache.format, "shape": cache.shape, "block_shape": block_shape, "scale_dtype": scale.dtype}
    return fields | {"zero_point_dtype": None if zero_point is None else zero_point.dtype}


def _line(*args: Any) -> dict[str, Any] | None:
    query = args[0]
    of_keys, of_values = map(_cache_fields, _caches(args))
    fields: dict[str, Any] = {"op": _OP} | of_keys
    if of_values != of_keys:
        fields |= {f"values_{name}": value for name, value in of_values.items()}
    fields |= {"heads": query.size(1), "queries": query.size(2), "dtype": query.dtype}
    return fields if query.numel() and _suits_a_kernel(query, args[1].size(2), args[8]) else None


attend = Op(
    f"{_OP}(Tensor query, {_TENSORS}, Tensor? mask, Tensor? lengths, int causal, float? scale, {_LAYOUTS}) -> Tensor",
    kind=_kind,
    plan=_plan,
    fake=lambda *args: args[0].new_empty(_check(*args)),
    save=_save,
    backward=_derivative,
    sharding="ATTENTION",
    line=_line,
)
"""The mask has all four dimensions at their full sizes."""


def _check_backward(grad: Tensor, query: Tensor, keys: Tensor, values: Tensor, mask: Any, *args: Any) -> None:
    """Torch's own ops find any other mismatch."""
    for name, tensor in (("grad", grad), ("query", query), ("keys", keys), ("values", values)):
        if tensor.ndim != 4:
            raise RuntimeError(f"{_OP}_backward: {name} has shape {list(tensor.shape)}, expected 4 dimensions")
    if args[2] and mask is None:
        raise RuntimeError(f"{_OP}_backward: there is no mask to give a gradient of")


def _fake_backward(grad: Tensor, query: Tensor, keys: Tensor, values: Tensor, mask: Any, *args: Any) -> Any:
    _check_backward(grad, query, keys, values, mask, *args)
    mask_grad = mask.new_empty(mask.shape) if args[2] else query.new_empty(*query.shape[:2], 0)
    return *(tensor.new_empty(tensor.shape) for tensor in (query, keys, values)), mask_grad


def _backward(grad: Tensor, query: Tensor, keys: Tensor, values: Tensor, mask: Any, lengths: Any, *args: Any) -> Any:
    _check_backward(grad, query, keys, values, mask, lengths, *args)
    causal, of_mask, scale = args
    options = (causal, _factor(query, scale), of_mask)
    *grads, mask_grad = portable.backward(grad, query, keys, values, mask, lengths, *options)
    return *grads, mask_grad if of_mask else query.new_empty(*query.shape[:2], 0)


def _no_second_derivative(ctx: Any, *grads: Tensor) -> Any:
    raise NotImplementedError(f"{_OP}: it has no second derivative")


backward = Op(
    f"{_OP}_backward(Tensor grad, Tensor query, Tensor keys, Tensor values, Tensor? mask, Tensor? lengths, int causal, "
    "bool of_mask, float? scale) -> (Tensor, Tensor, Tensor, Tensor)",
    plan=unplanned(_backward),
    fake=_fake_backward,
    backward=_no_second_derivative,
    sharding="ATTENTION_BACKWARD",
)
"""On dequantized keys and values. It gives their gradients, between those of the query and of the mask."""
