"""The layouts in which quantized models are published: which tensors make a weight, and how they are a `QTensor`."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.dtypes import E8M0, FLOATS
from ...quantized.backends.portable.codes import unpack
from ...quantized.dequantize import dequantize
from ...quantized.formats import FORMATS, WHOLE, padding_of, scale_shape, stored_shape
from ...quantized.qtensor import QTensor
from .files import OP, Lazy

_FLOAT8 = {torch.float8_e4m3fn: "float8_e4m3fn", torch.float8_e5m2: "float8_e5m2"}
_FLOAT4 = "float4_e2m1fn"
_MX_BLOCK = (1, 32)
_WORD_BITS = 32
# Activations and the KV cache stay floats, so these have no use.
_OF_ACTIVATIONS = re.compile(
    r"(activation_scale|\.qscale_act|\.(input|output)_(scale|zero_point)|\.(q|k|v|kv)_(scale|zero_point))$"
)
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)

Tensors = dict[str, Lazy]
Rows = range | None
Block = tuple[int, int]


class Coded(NamedTuple):
    """A weight of `[..., rows, columns]` that the files hold as codes.

    Attributes:
        name: That of the tensor of codes.
        frame: The weight on the meta device.
        read: Gives all of it, or a range of its first dimension if it is a stack of matrices.
        is_transposed: Whether its matrices are those of the float weight, transposed.
    """

    name: str
    frame: QTensor
    read: Callable[[Rows], QTensor]
    is_transposed: bool = False

    def floats(self) -> Lazy:
        def read(rows: Rows) -> Tensor:
            values = dequantize(self.read(None), torch.float32)
            values = values.mT.contiguous() if self.is_transposed else values
            return values if rows is None else values[rows.start : rows.stop].clone()

        *stack, height, width = self.frame.shape
        shape = (*stack, width, height) if self.is_transposed else (*stack, height, width)
        return Lazy(self.name, shape, torch.float32, read)


Layout = Callable[[Tensors], dict[str, Coded]]
"""It takes the tensors of quantized weights out, and gives those weights by the names that their floats would have."""


def layout_of(config: dict[str, Any]) -> Layout:
    """For a checkpoint's `quantization_config`. It refuses a scheme that it cannot keep."""
    method = config.get("quant_method", "bitsandbytes" if config.get("load_in_4bit") else None)
    method = getattr(method, "value", method)
    if method in ("fp8", "mxfp8"):
        default = _MX_BLOCK if method == "mxfp8" else (128, 128)
        height, width = config.get("weight_block_size", default) or (WHOLE, WHOLE)
        return lambda tensors: _block_fp8(tensors, (height, width))
    if method == "mxfp4":
        return _mxfp4
    if method == "compressed-tensors":
        groups = _compressed_groups(config)
        return lambda tensors: _compressed(tensors, groups)
    raise RuntimeError(f"{OP}: the checkpoint's quant_method is {method!r}, expected fp8, mxfp4 or compressed-tensors")


def is_of_activations(name: str) -> bool:
    return _OF_ACTIVATIONS.search(name) is not None


# What the layouts share


def _take(tensors: Tensors, name: str, beside: str) -> Lazy:
    if name not in tensors:
        raise RuntimeError(f"{OP}: the files hold {beside}, but no {name}")
    return tensors.pop(name)


def _expect(tensor: Lazy, dtypes: Sequence[torch.dtype], shape: Sequence[int] | None = None) -> None:
    if tensor.dtype not in dtypes:
        raise RuntimeError(f"{OP}: {tensor.name} has dtype {tensor.dtype}, expected {' or '.join(map(str, dtypes))}")
    if shape is not None and tensor.shape != tuple(shape):
        raise RuntimeError(f"{OP}: {tensor.name} has shape {list(tensor.shape)}, expected {list(shape)}")


def _codes_shape(codes: Lazy, packing: int) -> tuple[int, ...]:
    if len(codes.shape) < 2:
        raise RuntimeError(f"{OP}: {codes.name} has shape {list(codes.shape)}, expected rows and columns")
    return (*codes.shape[:-1], codes.shape[-1] * packing)


def _mapped(tensor: Lazy, function: Callable[[Tensor], Tensor]) -> Lazy:
    """`function` must work on any range of a stack of matrices."""
    result = function(tensor.meta())
    return Lazy(tensor.name, tuple(result.shape), result.dtype, lambda rows: function(tensor.read(rows)))


def _blocks(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    return (*[1] * (len(shape) - 2), *block)


def _per_block(tensor: Lazy, dtypes: Sequence[torch.dtype], codes: Lazy, shape: Sequence[int], block: Block) -> Lazy:
    """Scales or zero points for `codes` of `shape`. Files may leave out the dimensions that have one block."""
    _expect(tensor, dtypes)
    counts = scale_shape(shape, _blocks(shape, block))
    if [size for size in tensor.shape if size != 1] != [count for count in counts if count != 1]:
        raise RuntimeError(f"{OP}: {tensor.name} has shape {list(tensor.shape)}, but {codes.name} needs {list(counts)}")
    if tensor.shape == counts:
        return tensor
    return Lazy(tensor.name, counts, tensor.dtype, lambda rows: tensor.read(None).view(counts)[_as_slice(rows)])


def _as_slice(rows: Rows) -> slice:
    return slice(None) if rows is None else slice(rows.start, rows.stop)


def _coded(codes: Lazy, scale: Lazy, zero_point: Lazy | None, format: str, shape: Sequence[int], block: Block) -> Coded:
    """`codes` has the bytes of `format`, in rows that may be longer. Scales of uint8 are exponents."""
    known = FORMATS[format]
    width = stored_shape(shape, known.packing)[-1]
    codes = _mapped(codes, lambda data: data.view(known.stored_dtype)[..., :width])
    scale = _per_block(scale, (*FLOATS, E8M0, torch.uint8), codes, shape, block)
    is_centred = zero_point is None and known.centre > 0

    def assembled(get: Callable[[Lazy], Tensor]) -> QTensor:
        scales = get(scale)
        zero_points = None if zero_point is None else get(zero_point)
        if is_centred:
            zero_points = torch.full_like(scales, known.centre, dtype=known.dtype)
        scales = scales.view(E8M0) if scales.dtype == torch.uint8 else scales
        options = (format, _blocks(shape, block), padding_of(shape, known.packing), is_centred)
        return QTensor(get(codes), scales, zero_points, *options)

    def read(rows: Rows) -> QTensor:
        q = assembled(lambda part: part.read(rows))
        if not q.scale.float().isfinite().all():
            raise RuntimeError(f"{OP}: {scale.name} is damaged: it holds NaN or infinity")
        return q

    return Coded(codes.name, assembled(Lazy.meta), read)


# Block FP8, as DeepSeek and Qwen publish it


def _block_fp8(tensors: Tensors, block: Block) -> dict[str, Coded]:
    """Despite its name, `weight_scale_inv` multiplies. Codes of int8 are pairs of float4, with a scale for 32.

    Older checkpoints have one scale for each matrix, and do not say so in their config.
    """
    weights = {}
    for name, codes in list(tensors.items()):
        is_float4 = codes.dtype in (torch.int8, torch.float4_e2m1fn_x2)
        if not (is_float4 or codes.dtype in _FLOAT8):
            continue
        del tensors[name]
        layer = name.removesuffix("weight")
        names = (f"{name}_scale_inv", f"{name}_scale", f"{layer}scale", f"{layer}qscale_weight")
        scale = _take(tensors, next(filter(tensors.__contains__, names), names[0]), name)
        shape = _codes_shape(codes, 2 if is_float4 else 1)
        if is_float4:
            weights[name] = _coded(codes, scale, None, _FLOAT4, shape, _MX_BLOCK)
        else:
            own_block = block if len(scale.shape) >= 2 else (WHOLE, WHOLE)
            weights[name] = _coded(codes, scale, None, _FLOAT8[codes.dtype], shape, own_block)
    for name in tensors:
        if name.endswith("_scale_inv"):
            _expect(_take(tensors, name.removesuffix("_scale_inv"), name), list(_FLOAT8))
    return weights


# MXFP4, as gpt-oss is published


def _mxfp4(tensors: Tensors) -> dict[str, Coded]:
    """`_blocks` is `[experts, out, in / 32, 16]` bytes, where the float weight is `[experts, in, out]`."""
    weights = {}
    for found in list(tensors):
        if found in tensors and found.endswith(("proj_blocks", "proj_scales")):
            name = found.rpartition("_")[0]
            blocks = _take(tensors, f"{name}_blocks", found)
            scale = _take(tensors, f"{name}_scales", found)
            _expect(blocks, (torch.uint8,), (*(*blocks.shape, 1, 1, 1)[:3], _MX_BLOCK[1] // 2))
            _expect(scale, (torch.uint8, E8M0))
            codes = _mapped(blocks, lambda data: data.flatten(2))
            coded = _coded(codes, scale, None, _FLOAT4, _codes_shape(codes, 2), _MX_BLOCK)
            weights[name] = coded._replace(is_transposed=True)
    return weights


# compressed-tensors


class _Group(NamedTuple):
    """One of the `config_groups`."""

    targets: Sequence[str]
    bits: int
    is_float: bool
    symmetric: bool
    block: Block


def _compressed_groups(config: dict[str, Any]) -> list[_Group]:
    def refuse(feature: str) -> RuntimeError:
        return RuntimeError(f"{OP}: the checkpoint uses compressed-tensors' {feature}, which cannot be kept")

    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise refuse(f"sparsity {sparsity!r}")
    for transform in (config.get("transform_config") or {}).get("config_groups", {}).values():
        if any(not each["location"].startswith("weight") for each in transform.get("apply", ())):
            raise refuse(f"transform {transform.get('type')!r} of activations")
    groups = []
    for group in (config.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        format = group.get("format") or config.get("format")
        if format not in (*_COMPRESSED_FORMATS, "mixed-precision"):
            raise refuse(f"format {format!r}")
        if weights.get("actorder") in ("group", "dynamic", True):
            raise refuse("actorder 'group'")
        bits = weights.get("num_bits", 8)
        kind = weights.get("type", "int")
        if (kind, bits) not in {("int", 2), ("int", 4), ("int", 8), ("float", 4), ("float", 8)}:
            raise refuse(f"weights of {kind}{bits}")
        symmetric = weights.get("symmetric", True)
        if kind == "float" and not symmetric:
            raise refuse(f"asymmetric weights of {kind}{bits}")
        group_size = weights.get("group_size") or 0
        strategy = weights.get("strategy") or ("tensor", "group", "channel")[max(min(group_size, 1), -1)]
        blocks = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "group": (1, group_size)}
        block = weights.get("block_structure") if strategy == "block" else blocks.get(strategy)
        if not block or 0 in block:
            raise refuse(f"strategy {strategy!r}")
        groups.append(_Group(group["targets"], bits, kind == "float", symmetric, (block[0], block[1])))
    return groups


def _groups_for(layer: str, groups: Sequence[_Group]) -> Sequence[_Group]:
    """A target is a layer's name, a pattern of names, or else a class, and the first two go first."""

    def is_named(target: str) -> bool:
        return bool(re.match(target.removeprefix("re:"), layer)) if target.startswith("re:") else target == layer

    named = [group for group in groups if any(map(is_named, group.targets))]
    return named or [group for group in groups if any(map(str.isidentifier, group.targets))] or groups


def _compressed(tensors: Tensors, groups: Sequence[_Group]) -> dict[str, Coded]:
    weights = {}
    for found in list(tensors):
        if found not in tensors:
            continue
        part = re.fullmatch(r"(.*(?:weight|proj))_(packed|scale|shape|zero_point)", found)
        if part is None and tensors[found].dtype not in (torch.int8, *_FLOAT8):
            continue
        if is_of_activations(found):
            continue
        name = found if part is None else part[1]
        names = (name, *(f"{name}_{suffix}" for suffix in ("packed", "scale", "shape", "zero_point")))
        parts = {each: tensors.pop(each) for each in names if each in tensors}
        errors = []
        for group in _groups_for(name.removesuffix(".weight"), groups):
            try:
                weights[name] = _compressed_weight(dict(parts), name, found, group)
                break
            except RuntimeError as error:
                errors.append(error)
        else:
            raise errors[0] if errors else RuntimeError(f"{OP}: config.json has no scheme for {found}")
    return weights


def _compressed_weight(parts: Tensors, name: str, found: str, group: _Group) -> Coded:
    """Integers that are packed into int32 have half their range added, and so are unsigned codes."""
    bits = group.bits
    block = group.block
    is_packed = f"{name}_packed" in parts or f"{name}_shape" in parts or (bits < 8 and name not in parts)
    codes = _take(parts, f"{name}_packed" if is_packed else name, found)
    scale = _take(parts, f"{name}_scale", found)
    if group.is_float:
        _expect(codes, (torch.uint8,) if bits == 4 else list(_FLOAT8))
        format = _FLOAT4 if bits == 4 else _FLOAT8[codes.dtype]
        return _coded(codes, scale, None, format, _codes_shape(codes, 8 // bits), block)
    is_centred = group.symmetric and f"{name}_zero_point" not in parts  # Its makers use any that they find.
    zero_point = None if is_centred else _take(parts, f"{name}_zero_point", found)
    shape = _codes_shape(codes, 1)
    if not is_packed:
        _expect(codes, (torch.int8,))
        zero_point = None if zero_point is None else _per_block(zero_point, (torch.int8,), codes, shape, block)
        return _coded(codes, scale, zero_point, "int8", shape, block)
    sizes = _take(parts, f"{name}_shape", found)
    _expect(sizes, (torch.int64, torch.int32), (len(shape),))
    shape = tuple(sizes.read(None).tolist())
    _expect(codes, (torch.int32,), stored_shape(shape, _WORD_BITS // bits))
    if zero_point is not None:
        zero_point = _unsigned_zero_points(zero_point, codes, shape, group)
    return _coded(codes, scale, zero_point, f"uint{bits}", shape, block)


def _unsigned_zero_points(zero_point: Lazy, codes: Lazy, shape: Sequence[int], group: _Group) -> Lazy:
    """Those of channels and groups are packed as the codes are, but down the columns."""
    bits = group.bits
    if zero_point.dtype == torch.int8:
        signed = _per_block(zero_point, (torch.int8,), codes, shape, group.block)
        return _mapped(signed, lambda values: values.view(torch.uint8) + (1 << bits - 1))
    *stack, rows, columns = scale_shape(shape, _blocks(shape, group.block))
    _expect(zero_point, (torch.int32,), (*stack, -(-rows * bits // _WORD_BITS), columns))

    def unpacked(words: Tensor) -> Tensor:
        data = words.mT.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return unpack(data, 8 // bits, rows).mT

    return _mapped(zero_point, unpacked)
