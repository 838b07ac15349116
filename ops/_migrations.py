"""All that exists only to open what a release stored.

Exported programs and AOTInductor packages name ops by their schemas, saved traces name functions, and pickles name
modules. Those that no call uses any more are defined here, in terms of today's.
"""

import dataclasses
import functools
import math
import sys
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ._core.dtypes import wide
from ._core.jit_trace import AS_RELEASED, TRACED
from ._core.op import LIBRARY
from ._torch_private import dispatcher

_fanout = torch.ops.fanout

# The segment ops took checked offsets, and had twins for a route's `order`.


def _reduce(data: Tensor, offsets: Tensor, order: Tensor | None, axis: int, reduce: str, initial: Any) -> Tensor:
    return _fanout.segment_reduce.v3(data, reduce, initial, None, axis, offsets, order)[0]


def _reduce_and_ties(data: Tensor, offsets: Tensor, order: Tensor | None, axis: int, reduce: str, initial: Any) -> Any:
    output, _, ties = _fanout.segment_reduce.v3(data, reduce, initial, None, axis, offsets, order, for_backward=True)
    return output, ties


def _reduce_backward(
    grad: Tensor,
    output: Any,
    data: Tensor,
    ties: Any,
    offsets: Tensor,
    order: Any,
    axis: int,
    reduce: str,
    initial: Any,
) -> Tensor:
    return _fanout.segment_reduce_backward.v3(grad, output, data, ties, reduce, initial, axis, offsets, order)[0]


def _expand(values: Tensor, offsets: Tensor, order: Tensor | None, axis: int, size: int | None, mean: bool) -> Tensor:
    return _fanout.segment_expand.v3(values, size, mean, axis, offsets, order)[0]


def _softmax(data: Tensor, offsets: Tensor, order: Tensor | None, axis: int, log: bool) -> Tensor:
    return (_fanout.segment_log_softmax.default if log else _fanout.segment_softmax.v3)(data, axis, offsets, order)[0]


def _logsumexp(data: Tensor, offsets: Tensor, order: Tensor | None, axis: int) -> Tensor:
    return _fanout.segment_logsumexp.v3(data, axis, offsets, order)[0]


def _without_order(function: Callable[..., Any], position: int) -> Callable[..., Any]:
    return lambda *args: function(*args[:position], None, *args[position:])


def _with_order_last(name: str, position: int) -> Callable[..., Any]:
    return lambda *args: getattr(_fanout, name).default(*args[:position], *args[position + 1 :], args[position])


# The copy ops each moved one plain tensor: codes, scales or zero points.

_FORMATS = {(1, getattr(torch, name)): name for name in ("int8", "uint8", "int32", "float8_e4m3fn", "float8_e5m2")}
_FORMATS |= {(2, torch.uint8): "uint4", (4, torch.uint8): "uint2"}


def _unit_scale(data: Tensor) -> Tensor:
    return data.new_ones([1] * data.ndim, dtype=torch.float32)


def _copy(name: str, by_torch: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Codes go through today's op with one scale. Scales and wide zero points go through `by_torch(part, *how)`."""

    def copy(data: Tensor, packing: int, padding: int, *how: Any) -> Tensor:
        format = _FORMATS.get((packing, data.dtype))
        if format is None:
            return by_torch(data.to(wide(data.dtype)), *how).to(data.dtype).contiguous()
        if name == "quantized_repeat_interleave":
            how = (*how, None)
        result_blocks = [-1] * (len(how[0]) if name == "quantized_repeat" else data.ndim)
        op = getattr(_fanout, name).v3
        return op(data, _unit_scale(data), None, padding, format, [-1] * data.ndim, *how, result_blocks)[-1]

    return copy


def _cat(parts: Sequence[Tensor], packing: int, paddings: Sequence[int], dim: int) -> Tensor:
    scales = [_unit_scale(parts[0])] * len(parts)
    blocks = [-1] * parts[0].ndim
    format = _FORMATS[packing, parts[0].dtype]
    return _fanout.quantized_cat.v3(parts, scales, [], [], paddings, format, blocks * len(parts), dim, blocks)[-1]


# `switch_linear` had twins for routes and for codes.

_FLOATS = (None, None, 0, None, None)  # No scale, zero point, padding, format or blocks.


def _linear_backward(results: int, grad: Tensor, operands: Sequence[object], wanted: int) -> tuple[Tensor, ...]:
    """Bits 0 to 5 of `wanted` are the output mask, and bit 6 is `transposed`. A missing gradient has shape [0]."""
    *mask, transposed = (bool(wanted >> bit & 1) for bit in range(7))
    grads = _fanout.switch_linear_backward.v3(grad, *operands, mask, transposed)
    return tuple(grad.new_empty(0) if each is None else each for each in grads[:results])


# Attention's backward took dequantized keys and values.


def _attention_backward(
    grad: Tensor,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Any,
    lengths: Any,
    causal: int,
    of_mask: bool,
    scale: Any,
) -> tuple[Tensor, ...]:
    """It took dequantized keys and values. They become the scales of codes that are all 1."""
    caches = [part for floats in (keys, values) for part in (torch.ones_like(floats, dtype=torch.int8), floats, None)]
    layouts = (0, "int8", [1, 1, 1, 1]) * 2
    needed = [True, True, False, True, False, of_mask, False]
    grads = _fanout.quantized_attention_backward.v3(
        grad, query, *caches, mask, lengths, causal, scale, *layouts, None, None, needed
    )
    return grads[0], grads[1], grads[3], grads[5] if of_mask else query.new_empty(*query.shape[:2], 0)


OPS: dict[str, Callable[..., Any]] = {
    "routed_segment_expand(Tensor values, Tensor offsets, Tensor order, int axis, SymInt size, bool mean) -> Tensor": (
        _expand
    ),
    "routed_segment_extremum(Tensor data, Tensor offsets, Tensor order, int axis, str reduce) -> (Tensor, Tensor)": (
        _with_order_last("segment_extremum", 2)
    ),
    "routed_segment_logsumexp(Tensor data, Tensor offsets, Tensor order, int axis) -> Tensor": _logsumexp,
    "routed_segment_logsumexp_backward(Tensor grad, Tensor data, Tensor offsets, Tensor order, int axis) -> Tensor": (
        _with_order_last("segment_logsumexp_backward", 3)
    ),
    "routed_segment_place(Tensor values, Tensor chosen, Tensor offsets, Tensor order, int axis, SymInt size) -> "
    "Tensor": _with_order_last("segment_place", 3),
    "routed_segment_reduce(Tensor data, Tensor offsets, Tensor order, int axis, str reduce, Scalar? initial) -> "
    "Tensor": _reduce,
    "routed_segment_reduce_and_ties(Tensor data, Tensor offsets, Tensor order, int axis, str reduce, Scalar? "
    "initial) -> (Tensor, Tensor)": _reduce_and_ties,
    "routed_segment_reduce_backward(Tensor grad, Tensor? output, Tensor data, Tensor? ties, Tensor offsets, Tensor "
    "order, int axis, str reduce, Scalar? initial) -> Tensor": _reduce_backward,
    "routed_segment_softmax(Tensor data, Tensor offsets, Tensor order, int axis, bool log) -> Tensor": _softmax,
    "routed_segment_softmax_backward(Tensor grad, Tensor output, Tensor offsets, Tensor order, int axis, bool log) "
    "-> Tensor": _with_order_last("segment_softmax_backward", 3),
    "segment_expand(Tensor values, Tensor offsets, int axis, SymInt? size, bool mean) -> Tensor": (
        _without_order(_expand, 2)
    ),
    "segment_logsumexp(Tensor data, Tensor offsets, int axis) -> Tensor": _without_order(_logsumexp, 2),
    "segment_reduce(Tensor data, Tensor offsets, int axis, str reduce, Scalar? initial) -> Tensor": (
        _without_order(_reduce, 2)
    ),
    "segment_reduce_and_ties(Tensor data, Tensor offsets, int axis, str reduce, Scalar? initial) -> (Tensor, "
    "Tensor)": _without_order(_reduce_and_ties, 2),
    "segment_reduce_backward(Tensor grad, Tensor? output, Tensor data, Tensor? ties, Tensor offsets, int axis, str "
    "reduce, Scalar? initial) -> Tensor": _without_order(_reduce_backward, 5),
    "segment_softmax(Tensor data, Tensor offsets, int axis, bool log) -> Tensor": _without_order(_softmax, 2),
    "gather_reduce(Tensor data, Tensor? weights, Tensor offsets, Tensor order, Tensor sources, "
    "Tensor back_offsets, Tensor back_order, Tensor targets, str reduce, Scalar empty) -> Tensor": (
        lambda *args: _fanout.gather_reduce.v3(*args)[0]
    ),
    "gather_reduce_and_ties(Tensor data, Tensor? weights, Tensor offsets, Tensor order, Tensor sources, "
    "Tensor back_offsets, Tensor back_order, Tensor targets, str reduce, Scalar empty) -> (Tensor, Tensor)": (
        lambda *args: _fanout.gather_reduce.v3(*args, True)
    ),
    "gather_extremum_backward(Tensor grad, Tensor data, Tensor? weights, Tensor output, Tensor ties, Tensor offsets, "
    "Tensor order, Tensor sources, Tensor back_offsets, Tensor back_order, Tensor targets, bool of_weights) "
    "-> Tensor": lambda grad, data, weights, *args: _fanout.gather_reduce_backward.default(
        grad, data, weights, None, *args[:-1], None, [not args[-1], args[-1], False]
    )[args[-1]],
    "quantized_repeat(Tensor data, int packing, SymInt padding, SymInt[] repeats) -> Tensor": _copy(
        "quantized_repeat", Tensor.repeat
    ),
    "quantized_repeat_interleave(Tensor data, int packing, SymInt padding, int dim, SymInt repeats) -> Tensor": (
        _copy("quantized_repeat_interleave", lambda part, dim, repeats: part.repeat_interleave(repeats, dim))
    ),
    "quantized_index_select(Tensor data, int packing, SymInt padding, int dim, Tensor index) -> Tensor": _copy(
        "quantized_index_select", torch.index_select
    ),
    "quantized_cat(Tensor[] parts, int packing, SymInt[] paddings, int dim) -> Tensor": _cat,
    "quantize_with_scale_dtype(Tensor x, int symmetric, str format, int[] block_shape, ScalarType scale_dtype) "
    "-> (Tensor, Tensor, Tensor)": lambda *args: _fanout.quantize.default(*args),
    "quantized_attention_backward(Tensor grad, Tensor query, Tensor keys, Tensor values, Tensor? mask, "
    "Tensor? lengths, int causal, bool of_mask, float? scale) "
    "-> (Tensor, Tensor, Tensor, Tensor)": _attention_backward,
    "routed_switch_linear(Tensor index, Tensor x, Tensor weight, Tensor? bias, Tensor? gates, Tensor? order, "
    "Tensor? inverse, Tensor? offsets) -> Tensor": lambda *args: _fanout.switch_linear.default(*args),
    "quantized_switch_linear(Tensor index, Tensor x, Tensor weight, Tensor? bias, Tensor? gates, Tensor? order, "
    "Tensor? inverse, Tensor? offsets, Tensor scale, Tensor? zero_point, SymInt padding, str format, "
    "int[] block_shape) -> Tensor": lambda *args: _fanout.switch_linear.default(*args),
    "switch_linear_backward(Tensor grad, Tensor index, Tensor x, Tensor weight, Tensor? bias, Tensor? gates, "
    "int wanted) -> (Tensor, Tensor, Tensor, Tensor)": (
        lambda grad, *args: _linear_backward(4, grad, (*args[:-1], None, None, None, *_FLOATS), args[-1])
    ),
    "routed_switch_linear_backward(Tensor grad, Tensor index, Tensor x, Tensor weight, Tensor? bias, "
    "Tensor? gates, Tensor? order, Tensor? inverse, Tensor? offsets, int wanted) "
    "-> (Tensor, Tensor, Tensor, Tensor)": (
        lambda grad, *args: _linear_backward(4, grad, (*args[:-1], *_FLOATS), args[-1])
    ),
    "quantized_switch_linear_backward(Tensor grad, Tensor index, Tensor x, Tensor weight, Tensor? bias, "
    "Tensor? gates, Tensor? order, Tensor? inverse, Tensor? offsets, Tensor scale, Tensor? zero_point, "
    "SymInt padding, str format, int[] block_shape, int wanted) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)": (
        lambda grad, *args: _linear_backward(6, grad, args[:-1], args[-1])
    ),
}
"""By their released schemas. As composite ops, they have the derivatives, fakes and rules of those that they call."""


def _define(schema: str, function: Callable[..., Any]) -> None:
    op = getattr(_fanout, LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])).default

    def call(*args: Any) -> Any:
        return function(*dispatcher.with_empty_lists(op, args))

    dispatcher.hide_from_dynamo(call)
    LIBRARY.impl(op, call if "[]" in schema else function, "CompositeImplicitAutograd")


for _schema, _function in OPS.items():
    _define(_schema, _function)

# Saved traces


def segment_call(
    function: str,
    data: Tensor,
    lengths: Tensor | None,
    offsets: Tensor | None,
    indices: Tensor | None,
    axis: int,
    unsafe: bool,
    num_segments: int | None,
    reduce: str | None,
    initial: Any,
    grad: Tensor | None,
    output: Tensor | None,
    route: Any = None,
    empty: Any = None,
) -> Tensor:
    """What traces call for a public segment `function`."""
    call = functools.partial(TRACED[function], lengths=lengths, offsets=offsets, axis=axis)
    if function == "segment_reduce_backward":
        return call(grad, output, data, reduce, initial=initial)
    options = {"reduce": reduce, "initial": initial, "empty": empty} if function == "segment_reduce" else {}
    return call(data, indices=indices, unsafe=unsafe, num_segments=num_segments, route=route, **options)


TRACED["segment_call"] = segment_call

# Copies of a `QTensor` merged blocks of 1, and a trace holds its results' blocks.


def _with_one_block(q: Any, dims: Sequence[int]) -> Any:
    """Along those of `dims` that have one scale."""
    blocks = list(q.block_shape)
    for dim in dims:
        if q.scale.size(dim) == 1:
            blocks[dim] = -1
    return dataclasses.replace(q, block_shape=tuple(blocks))


def _merged(q: Any, dim: int, block: int) -> Any:
    """For blocks of 1 along `dim` whose scales are copies within each `block`."""
    blocks = list(q.block_shape)
    blocks[dim] = block
    firsts = (*[slice(None)] * (dim % q.ndim), slice(1) if block == -1 else slice(None, None, block))
    zero_point = None if q.zero_point is None else q.zero_point[firsts].contiguous()
    return dataclasses.replace(q, scale=q.scale[firsts].contiguous(), zero_point=zero_point, block_shape=tuple(blocks))


def _merging_repeat(q: Any, *repeats: Any) -> Any:
    counts = repeats[0] if isinstance(repeats[0], (tuple, list)) else repeats
    moved = [dim for dim in range(-q.ndim, 0) if counts[dim] != 1]
    result = TRACED["quantized_repeat"](_with_one_block(q, moved), counts)
    for dim in range(len(counts) - q.ndim):
        result = _merged(result, dim, -1)
    return result


def _merging_interleave(q: Any, repeats: Any, dim: int, **options: Any) -> Any:
    is_tensor = isinstance(repeats, Tensor)
    q = _with_one_block(q, [dim] if is_tensor or repeats != 1 else [])
    result = TRACED["quantized_repeat_interleave"](q, repeats, dim, **options)
    return result if is_tensor or q.block_shape[dim] != 1 else _merged(result, dim, max(repeats, 1))


def _merging_select(q: Any, dim: int, index: Tensor) -> Any:
    return TRACED["quantized_index_select"](_with_one_block(q, [dim]), dim, index)


def _merging_cat(qs: Sequence[Any], dim: int) -> Any:
    have_one_scale = all(q.scale is qs[0].scale and q.zero_point is qs[0].zero_point for q in qs)
    return TRACED["quantized_cat"]([_with_one_block(q, [dim] * have_one_scale) for q in qs], dim)


AS_RELEASED["quantized_repeat"] = _merging_repeat
AS_RELEASED["quantized_repeat_interleave"] = _merging_interleave
AS_RELEASED["quantized_index_select"] = _merging_select
AS_RELEASED["quantized_cat"] = _merging_cat


# Pickles


class _Moved(ModuleType):
    """A module that pickles name. Its public names are those of `ops`."""

    def __getattr__(self, name: str) -> Any:
        if name not in sys.modules["ops"].__all__:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(sys.modules["ops"], name)


for _name in (
    "ops.segments.api",
    "ops.routing.api",
    "ops.experts.api",
    "ops.quantized.api",
    "ops.branching.api",
):
    sys.modules[_name] = _Moved(_name)

# Files and exported programs from before `QTensor` had the fields `is_centred` and `read_only`.


class Unstated:
    """A field that a stored program says nothing of. The program takes tensors with any value there."""

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return hash(False)

    def __repr__(self) -> str:
        return "any"


# For the storage of each loaded part, those of all parts of the first tensor that it was loaded in.
_FAMILIES = WeakIdKeyDictionary()


def needs_own_memory(parts: Sequence[Tensor], shape: Sequence[int], block_shape: Sequence[int]) -> bool:
    """Whether a write to a tensor that has just been loaded, or to another of its file, could spoil the other's values.

    Such a file may hold copies that share only scales with their source, and slices that cut a block, with no mark.
    """
    if any(type(part) is not Tensor or part.requires_grad or part.is_meta for part in parts):
        return False
    if _may_cut_a_block(parts[0], parts[1], shape, block_shape):
        return True
    storages = [part.untyped_storage() for part in parts]
    family = [weakref.ref(storage) for storage in storages]
    if any(_FAMILIES.get(storage, family) != family for storage in storages):
        return True
    for storage in storages:
        _FAMILIES[storage] = family
    return False


def _may_cut_a_block(data: Tensor, scale: Tensor, shape: Sequence[int], block_shape: Sequence[int]) -> bool:
    """A view of whole blocks holds the same fraction of its source's codes as of its scales."""
    rooms = [part.untyped_storage().nbytes() for part in (data, scale)]
    if [data.nbytes, scale.nbytes] == rooms or not math.prod(shape):
        return False
    is_ragged = any(block > 0 and size % block for size, block in zip(shape, block_shape, strict=True))
    return is_ragged or data.nbytes * rooms[1] != scale.nbytes * rooms[0]
