"""Conversion from and to PyTorch's own quantized tensors, which exist in eager mode only."""

import math
from typing import Any

import torch
from torch import Tensor

from .._core import storage
from .._core.backends import backend
from .._torch_private.tensors import contiguous_strides, empty_per_channel_quantized, empty_per_tensor_quantized
from . import blocks, copy
from . import index_map as moves
from .formats import FORMATS, WHOLE, padding_of, stored_shape
from .parts import Scales

Quantized = Any  # A `QTensor`, whose module builds on this one.

_DTYPES = {
    "uint8": torch.quint8,
    "int8": torch.qint8,
    "int32": torch.qint32,
    "uint4": torch.quint4x2,
    "uint2": torch.quint2x4,
}
_FORMATS = {dtype: FORMATS[name] for name, dtype in _DTYPES.items()}
ADVICE = "convert with QTensor.from_torch first"


def is_native(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_quantized


def described(value: Any) -> str:
    """For an error, what came in place of a quantized tensor. Those of torchao pass for floats."""
    if type(value) in (Tensor, torch.nn.Parameter):
        return f"a tensor of {value.dtype}"
    advice = "; give the codes and scales of another library's tensor to QTensor.from_codes"
    return type(value).__name__ + (advice if isinstance(value, Tensor) else "")


def is_per_tensor(native: Tensor) -> bool:
    return native.qscheme() == torch.per_tensor_affine


def parts_of(native: Tensor) -> tuple[Any, ...]:
    """The data, scale, zero point, format, block shape and shape."""
    op = "QTensor.from_torch"
    if not is_native(native):
        raise TypeError(f"{op}: native must be a quantized tensor, got {described(native)}")
    block_shape, sizes = [WHOLE] * native.ndim, [1] * native.ndim
    if is_per_tensor(native):
        scale = torch.tensor(native.q_scale(), dtype=torch.float32, device=native.device)
        zero_point = torch.tensor(native.q_zero_point(), device=native.device)
    else:
        scale, zero_point = native.q_per_channel_scales(), native.q_per_channel_zero_points()
        axis = native.q_per_channel_axis()
        block_shape[axis], sizes[axis] = 1, scale.numel()
    name = _FORMATS[native.dtype].name
    return _data(op, native), scale.reshape(sizes), zero_point.reshape(sizes), name, block_shape, native.shape


def _data(op: str, native: Tensor) -> Tensor:
    format, shape = _FORMATS[native.dtype], tuple(native.shape)
    # `native.view(torch.uint8)` crashes, and `int_repr` copies.
    plain = torch.empty(0, dtype=format.stored_dtype, device=native.device)
    if format.packing == 1:
        storage.check(op, "the quantized tensor", native)  # `set_` would grow a freed storage, and fill in nothing.
        return plain.set_(native.untyped_storage(), native.storage_offset(), shape, native.stride())
    if not native.is_contiguous() or native.storage_offset() or not shape:
        raise RuntimeError(
            f"{op}: a {native.dtype} tensor must be contiguous, start its storage and have a dimension; "
            f"got shape {list(shape)}, strides {list(native.stride())} and offset {native.storage_offset()}"
        )
    count = native.numel()
    (size,) = stored_shape((count,), format.packing)
    storage.check(op, "the quantized tensor", native, size)
    flat = plain.set_(native.untyped_storage(), 0, (size,), (1,))
    if count and padding_of(shape, format.packing) and count > shape[-1]:  # PyTorch packs on across the ends of rows.
        flat = copy.unfold(flat, format.packing, padding_of((count,), format.packing), 0, shape[-1], shape[-1])
    return flat.view(stored_shape(shape, format.packing))


def to_torch(q: Quantized) -> Tensor:
    op = "QTensor.to_torch"
    if q.format not in _DTYPES:
        raise RuntimeError(f"{op}: PyTorch has no dtype for {q.format}; expected one of {', '.join(_DTYPES)}")
    blocked = [dim for dim, block in enumerate(q.block_shape) if block != WHOLE]
    zero_point = 0 if q.zero_point is None or q.scale.numel() != 1 else q.zero_point.item()
    format = FORMATS[q.format]
    is_code = isinstance(zero_point, int) and format.lowest <= zero_point <= format.highest
    is_channel = len(blocked) == 1 and q.block_shape[blocked[0]] == 1
    if q.scale.numel() == 1 and is_code and not is_channel:
        return _per_tensor(q, q.scale.item(), int(zero_point))
    return _per_channel(op, q, blocked[0] if blocked else 0, "keep it as a QTensor")


def restore(op: str, q: Quantized, like: Tensor, new_dims: int = 0) -> Tensor:
    """The result of `op` as the same kind of tensor as its argument `like`. It has `new_dims` more in front."""
    if is_per_tensor(like):  # A copy of `like` keeps its scale, and the double is what `q_scale` must give.
        return _per_tensor(q, like.q_scale(), like.q_zero_point())
    return _per_channel(op, q, like.q_per_channel_axis() + new_dims, ADVICE)


def rounds_otherwise(native: Tensor) -> bool:
    """Whether ATen's values are not those of our formula: it subtracts from 32-bit codes in other precisions."""
    return native.dtype == torch.qint32 and native.qscheme() != torch.per_channel_affine_float_qparams


def _per_tensor(q: Quantized, scale: float, zero_point: int) -> Tensor:
    options = {"dtype": _DTYPES[q.format], "device": q.device}
    return _holding(empty_per_tensor_quantized([0], scale=scale, zero_point=zero_point, **options), q)


def _per_channel(op: str, q: Quantized, default_axis: int, advice: str) -> Tensor:
    varying = [dim for dim, count in enumerate(q.scale.shape) if count != 1]
    if len(varying) > 1 or not q.shape:
        raise RuntimeError(
            f"{op}: the scales have shape {list(q.scale.shape)}, but PyTorch's quantized tensors hold one scale with a "
            f"zero point among the codes, or one for each channel along one dimension; {advice}"
        )
    axis = varying[0] if varying else default_axis
    zeros = torch.zeros_like(q.scale, dtype=torch.int64) if q.zero_point is None else q.zero_point
    channels = blocks.refine(Scales(q.scale, zeros, q.block_shape), axis, q.shape[axis], 1)
    scale, zero_point, _ = channels.map(lambda part: part.detach().flatten().contiguous())
    assert zero_point is not None
    format = FORMATS[q.format]
    # PyTorch dequantizes sub-byte channels, and zero points that are not codes, only with float32 parameters.
    are_codes = not zero_point.is_floating_point() and zero_point.long().equal(zero_point.to(format.dtype).long())
    if format.packing > 1 or not are_codes:
        if scale.dtype == torch.float64 and not scale.float().double().nan_to_num().equal(scale.nan_to_num()):
            raise RuntimeError(f"{op}: PyTorch would round these float64 scales to float32; {advice}")
        scale, zero_point = scale.float(), zero_point.float()
    options = {"dtype": _DTYPES[q.format], "device": q.device}
    return _holding(empty_per_channel_quantized([0], scales=scale, zero_points=zero_point, axis=axis, **options), q)


def _holding(empty: Tensor, q: Quantized) -> Tensor:
    """The quantized tensor `empty`, given the codes of `q`."""
    data, packing, shape = q.data, FORMATS[q.format].packing, tuple(q.shape)
    if packing == 1:
        data = data if is_per_tensor(empty) else data.contiguous()
        return empty.set_(data.untyped_storage(), data.storage_offset(), shape, data.stride())
    count = math.prod(shape)
    if count and q.padding:
        move = moves.reshape(shape, (count,))
        bucket = moves.bucket(move, 8 // packing, data.device, packing=packing)
        data = backend(__package__, data.device).bind_copy_packed(bucket)(data, move, None, packing)
    elif data.storage_offset() or not data.is_contiguous():
        data = data.clone(memory_format=torch.contiguous_format)
    return empty.set_(data.untyped_storage(), 0, shape, contiguous_strides(shape))
