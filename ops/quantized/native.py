"""Conversion from and to PyTorch's own quantized tensors, which exist in eager mode only."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import storage
from .._core.dtypes import E8M0
from .._torch_private.tensors import empty_per_channel_quantized, empty_per_tensor_quantized
from . import codes
from .formats import FORMATS, WHOLE, AnyQTensor

_DTYPES = {
    "uint8": torch.quint8,
    "int8": torch.qint8,
    "int32": torch.qint32,
    "uint4": torch.quint4x2,
    "uint2": torch.quint2x4,
}
_FORMATS = {dtype: FORMATS[name] for name, dtype in _DTYPES.items()}
_ADVICE = "convert with QTensor.from_torch first"
_FROM_TORCH = "QTensor.from_torch"


def described(value: Any) -> str:
    """For an error, what came instead of a quantized tensor. Those of torchao pass for floats."""
    if type(value) in (Tensor, torch.nn.Parameter):
        return f"a tensor of {value.dtype}"
    advice = "; give the codes and scales of another library's tensor to QTensor.from_codes"
    return type(value).__name__ + (advice if isinstance(value, Tensor) else "")


def rounds_otherwise(native: Tensor) -> bool:
    """Whether ATen's values are not those of our formula: it subtracts from 32-bit codes in other precisions."""
    return native.dtype == torch.qint32 and native.qscheme() != torch.per_channel_affine_float_qparams


# From PyTorch's tensors


def fields_of(native: Tensor) -> tuple[Any, ...]:
    """Those of a `QTensor` for reading only: it may share the codes of `native`, and not its scale."""
    format = _FORMATS[native.dtype]
    shape = native.shape
    block_shape = [WHOLE] * len(shape)
    counts = [1] * len(shape)
    if native.qscheme() == torch.per_tensor_affine:
        scale = torch.tensor(native.q_scale(), dtype=torch.float32, device=native.device)
        zero_point = torch.tensor(native.q_zero_point(), device=native.device)
    else:
        scale = native.q_per_channel_scales()
        zero_point = native.q_per_channel_zero_points()
        block_shape[native.q_per_channel_axis()] = 1
        counts[native.q_per_channel_axis()] = scale.numel()
    # `native.view(torch.uint8)` crashes, and `int_repr` copies. `set_` would grow a freed storage, and fill in nothing.
    data = torch.empty(0, dtype=format.stored_dtype, device=native.device)
    packing = format.packing
    padding = 0
    if packing == 1:
        storage.check(_FROM_TORCH, "the quantized tensor", native)
        data.set_(native.untyped_storage(), native.storage_offset(), shape, native.stride())
    elif not native.is_contiguous() or native.storage_offset() or not shape:
        raise RuntimeError(
            f"{_FROM_TORCH}: a {native.dtype} tensor must be contiguous, start its storage and have a dimension; "
            f"got shape {list(shape)}, strides {list(native.stride())} and offset {native.storage_offset()}"
        )
    else:
        count = native.numel()
        length = shape[-1]
        padding = -length % packing
        size = -(-count // packing)
        if native.untyped_storage().nbytes() < size:
            storage.check(_FROM_TORCH, "the quantized tensor", native, size)
        data.set_(native.untyped_storage(), 0, (size,), (1,))
        if padding and count > length:  # PyTorch packs on across the ends of rows.
            data = codes.unfold(data, packing, -count % packing, 0, length, length)
        data = data.view(*shape[:-1], (length + padding) // packing)
    return data, scale.reshape(counts), zero_point.reshape(counts), format.name, tuple(block_shape), padding


def for_cat(op: str, natives: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    """Their fields, with the first's very scales where they are equal, so that the result does not repeat them."""
    first = natives[0]
    parts = [*map(fields_of, natives)]
    _, scale, zero_point, *_ = parts[0]
    for number, (each, (data, own_scale, own_zero_point, *options)) in enumerate(zip(natives, parts, strict=True)):
        if each.qscheme() != first.qscheme() or (
            first.qscheme() == torch.per_tensor_affine
            and (each.q_scale(), each.q_zero_point()) != (first.q_scale(), first.q_zero_point())
        ):
            raise RuntimeError(f"{op}: qs[{number}] has another quantizer than qs[0], expected the same; {_ADVICE}")
        if each.device == first.device and own_scale.equal(scale) and own_zero_point.equal(zero_point):
            parts[number] = (data, scale, zero_point, *options)
    return parts


# To PyTorch's tensors


def to_torch(q: AnyQTensor) -> Tensor:
    """It shares the codes of `q`."""
    op = "QTensor.to_torch"
    if q.format not in _DTYPES:
        raise RuntimeError(f"{op}: PyTorch has no dtype for {q.format}; expected one of {', '.join(_DTYPES)}")
    blocked = [dim for dim, block in enumerate(q.block_shape) if block != WHOLE]
    zero_point = 0 if q.zero_point is None or q.scale.numel() != 1 else q.zero_point.item()
    format = FORMATS[q.format]
    is_code = isinstance(zero_point, int) and format.lowest <= zero_point <= format.highest
    is_channel = len(blocked) == 1 and q.block_shape[blocked[0]] == 1
    if q.scale.numel() == 1 and is_code and not is_channel:
        return _converted(op, q, (q.scale.item(), int(zero_point)))
    return _converted(op, q, blocked[0] if blocked else 0, "keep it as a QTensor")


def restore(op: str, q: AnyQTensor, like: Any, new_dims: int = 0) -> Any:
    """The result of `op` with a quantizer like that of its argument `like`. It has `new_dims` more in front."""
    if like.qscheme() == torch.per_tensor_affine:  # A copy keeps its scale, and the double is what `q_scale` must give.
        return _converted(op, q, (like.q_scale(), like.q_zero_point()))
    return _converted(op, q, like.q_per_channel_axis() + new_dims)


def _converted(op: str, q: AnyQTensor, quantizer: tuple[float, int] | int, advice: str = _ADVICE) -> Tensor:
    """`quantizer` is the one scale and zero point, or else the axis of the channels if the scales do not tell it."""
    data = q.data
    shape = q.shape
    packing = FORMATS[q.format].packing
    options = {"dtype": _DTYPES[q.format], "device": data.device}
    if isinstance(quantizer, tuple):
        native = empty_per_tensor_quantized([0], scale=quantizer[0], zero_point=quantizer[1], **options)
    else:
        scale, zero_point, axis = _channels(op, q, shape, quantizer, advice)
        native = empty_per_channel_quantized([0], scales=scale, zero_points=zero_point, axis=axis, **options)
        data = data.contiguous()
    if packing == 1:
        return native.set_(data.untyped_storage(), data.storage_offset(), shape, data.stride())
    if q.padding:
        data = codes.flatten(data, packing, q.padding)
    elif data.storage_offset() or not data.is_contiguous():
        data = data.clone(memory_format=torch.contiguous_format)
    return native.set_(data.untyped_storage(), 0, shape, torch.empty(shape, device="meta").stride())


def _without_copies(*parts: Tensor) -> Sequence[Tensor]:
    """Scales and zero points that lie along several dimensions, less those along which they are all alike."""
    for dim, count in enumerate(parts[0].shape):
        if count > 1 and parts[0].numel() > count:
            firsts = tuple(part.narrow(dim, 0, 1) for part in parts)
            if all(part.equal(first.expand_as(part)) for part, first in zip(parts, firsts, strict=True)):
                parts = firsts
    return parts


def _channels(op: str, q: AnyQTensor, shape: Sequence[int], axis: int, advice: str) -> tuple[Tensor, Tensor, int]:
    """A scale and a zero point for each channel, and the channels' axis."""
    zero_point = torch.zeros_like(q.scale, dtype=torch.int64) if q.zero_point is None else q.zero_point
    scale = q.scale.float() if q.scale.dtype == E8M0 else q.scale
    if scale.ndim - scale.shape.count(1) > 1:
        scale, zero_point = _without_copies(scale, zero_point)
    counts = scale.shape
    if len(counts) - counts.count(1) > 1 or not shape:
        raise RuntimeError(
            f"{op}: the scales have shape {list(q.scale.shape)}, but PyTorch's quantized tensors hold one scale with a "
            f"zero point among the codes, or one for each channel along one dimension; {advice}"
        )
    if scale.numel() != 1:
        axis = counts.index(scale.numel())
    block = shape[axis] if q.block_shape[axis] == WHOLE else min(q.block_shape[axis], shape[axis])
    scale = scale.detach().flatten().repeat_interleave(block)[: shape[axis]]
    zero_point = zero_point.detach().flatten().repeat_interleave(block)[: shape[axis]]
    format = FORMATS[q.format]
    # PyTorch dequantizes sub-byte channels, and zero points that are not codes, only with float32 parameters.
    are_codes = not zero_point.is_floating_point() and zero_point.long().equal(zero_point.to(format.dtype).long())
    if format.packing == 1 and are_codes:
        return scale, zero_point, axis
    if scale.dtype == torch.float64 and not scale.float().double().nan_to_num().equal(scale.nan_to_num()):
        raise RuntimeError(f"{op}: PyTorch would round these float64 scales to float32; {advice}")
    return scale.float(), zero_point.float(), axis
