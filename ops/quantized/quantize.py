"""The ops that round floats to codes: into a new tensor, or over a range of an old one.

They have no config, so tuning never runs a write.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autotune.gpus import on_host

from .._core import checks as _checks
from .._core.backends import backend, backend_for
from .._core.define import Op
from .._core.dtypes import FLOATS, INDICES, wide
from .._core.jit_trace import refuse, traced_whole
from .._core.plans import Plan, untracked
from .._torch_private.symbolic import holds
from . import checks, slices
from .arguments import of_tensors
from .backends.portable import quantize as portable
from .formats import WHOLE, Format, Scheme, code_shape, empty_parts, scale_shape
from .qtensor import QTensor, in_scheme, plain_blocks, static_blocks


@traced_whole
def quantize(
    x: Tensor,
    format: str = "int8",
    *,
    block_shape: Sequence[int] | None = None,
    symmetric: bool = True,
    scale_dtype: torch.dtype | None = None,
) -> QTensor:
    """Rounds `x` to the nearest codes, ties to even.

    A block with a NaN or an infinity dequantizes to NaN, and so does one whose scale is too large for `scale_dtype`.

    Args:
        x: Floats of any shape. No gradient reaches them.
        format: One of the formats of `QTensor`.
        block_shape: For each dimension, how many elements share a scale, or -1 for all. `None` is one scale in all.
        symmetric: Whether a block's largest magnitude gets the largest positive code. Otherwise its range, widened to
            hold 0, spans all codes.
        scale_dtype: By default float32, or float64 for float64. Scales are rounded up to it before they divide.

    Raises:
        RuntimeError: The format is unknown, `block_shape` does not fit `x`, or a float8 format is not symmetric.

    Example:
        >>> ops.quantize(torch.tensor([[7.0, -2.5], [0.5, 0.5]]), "int4", block_shape=(1, -1)).codes()
        tensor([[ 7, -2],
                [ 7,  7]], dtype=torch.int8)
    """
    op = "quantize"
    checks.known_format(op, format)
    _checks.tensor(op, "x", x, FLOATS)
    _checks.flag(op, "symmetric", symmetric)
    block_shape = (WHOLE,) * x.ndim if block_shape is None else static_blocks(op, block_shape)
    checks.blocks(op, block_shape, x.ndim)
    if scale_dtype is not None:
        checks.result_dtype(op, scale_dtype, "scale_dtype")
    arguments = (x.detach(), int(symmetric), format, block_shape)
    data, scale, zero_point = (
        _quantize(*arguments) if scale_dtype is None else _with_scale_dtype(*arguments, scale_dtype)
    )
    return in_scheme(data, scale, zero_point, format, block_shape, x.shape, symmetric)


def quantize_into(q: QTensor, x: Tensor, dim: int, start: int | Tensor) -> None:
    """Quantizes `x` in the scheme of `q`, and writes it over `q.narrow(dim, start, x.size(dim))`.

    The write shows in the views of `q`, and in the tensor that `q` is a view of. A write that is refused changes
    nothing, and none has a gradient.

    Args:
        q: Its format, blocks, dtype of scale and symmetry make the scheme.
        x: Floats in the shape of `q`, but along `dim`.
        dim: The dimension.
        start: An int, or an int32 or int64 tensor without dimensions, which is read on the device.

    Raises:
        IndexError: `dim` or `start` is out of range.
        RuntimeError: The range cuts a block or does not fit, or the other sizes differ. On a GPU, a fault in a tensor
            `start` is a device-side assertion. Or `q` cannot take a write: it is `read_only`, overlaps itself,
            needs a gradient, or has no room for the zero points of its scheme.

    Example:
        >>> cache = ops.QTensor.zeros((3, 2), "int8", block_shape=(1, -1))
        >>> ops.quantize_into(cache, torch.tensor([[127.0, -3.0]]), 0, 1)
        >>> ops.dequantize(cache).tolist()
        [[0.0, 0.0], [127.0, -3.0], [0.0, 0.0]]
    """
    refuse(op := "quantize_into", "the place of the write")
    if not isinstance(q, QTensor):
        raise _checks.wrong_type(op, "q", q, "a QTensor")
    of_tensors(op, "q", q)
    if not isinstance(x, Tensor):
        raise _checks.wrong_type(op, "x", x, "a Tensor")
    place = (start, 0) if isinstance(start, Tensor) else (None, _checks.integer(op, "start", start))
    dim, symmetric = operator.index(_checks.integer(op, "dim", dim)), int(q.zero_point is None or q.is_centred)
    x, block_shape = x.detach() if x.requires_grad else x, plain_blocks(q)
    if torch.is_grad_enabled() and (q.scale.requires_grad or (q.zero_point is not None and q.zero_point.requires_grad)):
        raise RuntimeError(f"{op}: the scales of q need a gradient, but a write has none; use torch.no_grad()")
    if q.read_only:
        raise RuntimeError(
            f"{op}: q is read-only, as it is windows, or a slice that cuts a block or starts inside a byte; write to "
            "q.clone(), or to the tensor that it came from"
        )
    into(q.data, q.scale, q.zero_point, x, *place, dim, q.padding, symmetric, q.format, block_shape)


def _scheme(x: Tensor, symmetric: int, format: str, block_shape: Sequence[int], scale_dtype: Any = None) -> Scheme:
    _checks.tensor("quantize", "x", x, FLOATS)
    scale_dtype = scale_dtype or wide(x.dtype)
    known = checks.scheme("quantize", x.ndim, symmetric, format, block_shape, scale_dtype)
    return Scheme(known, tuple(block_shape), bool(symmetric), scale_dtype)


def _plan(x: Tensor, *options: Any) -> Plan:
    scheme, launch = _scheme(x, *options), backend(__package__, x.device).quantize.quantize
    return untracked(lambda x, *options: launch(x, scheme))


def _fields(x: Tensor, scheme: Scheme) -> dict[str, Any]:
    fields = {"format": scheme.format.name, "block_shape": scheme.block_shape, "symmetric": scheme.symmetric}
    return fields | {"scale_dtype": scheme.scale_dtype, "dtype": x.dtype}


def _define(name: str, more: str = "") -> Op:
    return Op(
        f"{name}(Tensor x, int symmetric, str format, int[] block_shape{more}) -> (Tensor, Tensor, Tensor)",
        kind=lambda x, symmetric, format, block_shape, *dtype: (symmetric, format, *block_shape, *dtype),
        plan=_plan,
        fake=lambda x, *options: empty_parts(x, _scheme(x, *options)),
        sharding="QUANTIZE",
        line=lambda x, *options: {"op": "quantize", "shape": tuple(x.shape), **_fields(x, _scheme(x, *options))},
    )


_quantize, _with_scale_dtype = _define("quantize"), _define("quantize_with_scale_dtype", ", ScalarType scale_dtype")

# Writing in place

_OP = "quantize_into"


def _check(data: Tensor, scale: Tensor, zero_point: Tensor | None, x: Tensor, *args: Any) -> Scheme:
    place, start, dim, padding, symmetric, format, block_shape = args
    shape = checks.layout(_OP, data, scale, zero_point, padding, format, block_shape)
    _checks.tensor(_OP, "x", x, FLOATS)
    _checks.same_device(_OP, "x", x, "q", data)
    dim = _checks.dimension(_OP, "dim", dim, len(shape))
    if x.ndim != len(shape) or _checks.differ(x.shape, (*shape[:dim], x.size(dim), *shape[dim + 1 :])):
        raise RuntimeError(f"{_OP}: x has shape {list(x.shape)}, expected {list(shape)} but for dimension {dim}")
    if place is None:
        _start(dim, shape[dim], block_shape[dim], start, x.size(dim))
    else:
        _checks.tensor(_OP, "start", place, INDICES)
        _checks.same_device(_OP, "start", place, "q", data)
        if place.ndim:
            raise RuntimeError(f"{_OP}: start has shape {list(place.shape)}, expected no dimensions")
        slices.start_of(_OP, dim, shape[dim], 0, x.size(dim))
    known = checks.known_format(_OP, format)
    if zero_point is None and (known.centre or not symmetric):
        raise RuntimeError(f"{_OP}: q has no zero points, but quantizing to {format} makes them; see QTensor.zeros")
    symmetric = symmetric or known.dtype.is_floating_point
    if zero_point is not None and not symmetric and not _holds_codes(zero_point.dtype, known):
        raise RuntimeError(f"{_OP}: zero_point has dtype {zero_point.dtype}, expected one that holds any {format} code")
    return Scheme(known, tuple(block_shape), bool(symmetric), scale.dtype)


def _holds_codes(dtype: torch.dtype, format: Format) -> bool:
    if dtype.is_floating_point:
        return format.highest <= 2 / torch.finfo(dtype).eps
    return torch.iinfo(dtype).min <= format.lowest and format.highest <= torch.iinfo(dtype).max


def _start(dim: int, size: int, block: int, start: int, length: int) -> int:
    """Where a range starts that fits and cuts no block."""
    start = slices.start_of(_OP, dim, size, start, length)
    if block == 1 or holds(length == 0):
        return start
    for end in (start, start + length):
        if holds(end != size) and holds(end != 0 if block == WHOLE else end % block != 0):
            blocks = "one block" if block == WHOLE else f"blocks of {block}"
            raise RuntimeError(
                f"{_OP}: {length} elements from {start} cut a block, expected whole ones; dimension {dim} has "
                f"{size} elements in {blocks}"
            )
    return start


def _overlaps_itself(part: Tensor) -> bool:
    """As after `expand` or `unfold`."""
    reach = 0
    for stride, size in sorted(zip(part.stride(), part.shape, strict=True)):
        if size > 1 and stride <= reach:
            return bool(part.numel())
        reach += stride * (size - 1)
    return False


def _plan_into(data: Tensor, scale: Tensor, zero_point: Tensor | None, x: Tensor, *args: Any) -> Plan:
    scheme, chosen = _check(data, scale, zero_point, x, *args), backend(__package__, x.device).quantize
    dim, block_shape, packing = args[2] % x.ndim, scheme.block_shape, scheme.format.packing
    is_read_here = on_host(x) and backend_for(x.device) != "triton"
    is_one_pass = (
        chosen is not portable
        and dim < x.ndim - 1 < 4
        and set(block_shape[:-1]) == {1}
        and (zero_point is None or zero_point.dtype == scheme.format.zero_point_dtype)
        and chosen.rounds_rows(x, scheme)
    )

    def run(data: Tensor, scale: Tensor, zero_point: Any, x: Tensor, place: Any, start: int, *rest: Any) -> None:
        shape, sizes = code_shape(data, packing, rest[1]), [*x.shape]
        length, sizes[dim], blocks = sizes[dim], shape[dim], scale_shape(shape, block_shape)
        parts = (data, scale) if zero_point is None else (data, scale, zero_point)
        if (
            tuple(sizes) != shape
            or scale.shape != blocks
            or length > shape[dim]
            or (zero_point is not None and zero_point.shape != blocks)
        ):
            _check(data, scale, zero_point, x, place, start, *rest)
        if place is not None and is_read_here:
            place, start = None, int(place)
        if place is None:
            start = _start(dim, shape[dim], block_shape[dim], start, length)
        is_dense = all(map(Tensor.is_contiguous, parts))
        if not is_dense and any(map(_overlaps_itself, parts)):
            raise RuntimeError(f"{_OP}: several elements of q share one place in memory; write to q.clone()")
        if not x.numel():
            return
        given = start if place is None else place
        if is_one_pass and (is_dense or all(part.stride(-1) == 1 for part in parts)):
            chosen.write(parts, x, scheme, dim, given)
        else:
            portable.put(parts, shape, chosen.quantize(x, scheme), length, scheme, dim, given)
        torch.autograd.graph.increment_version(parts)

    return untracked(run)


def _kind(data: Tensor, scale: Tensor, zero_point: Any, x: Tensor, place: Any, start: int, *options: Any) -> Any:
    return x.size(-1), *options[:4], *options[4]


def _fake(*args: Any) -> None:
    _check(*args)


def _vmap(info: Any, dims: Sequence[Any], *args: Any) -> tuple[None, None]:
    if any(dim is None and part is not None for dim, part in zip(dims[:3], args, strict=False)):
        raise RuntimeError(f"{_OP}: under vmap all parts of q must be mapped, or several writes would meet in one")
    for index in range(info.batch_size):
        into(*(arg.select(dim, index) if isinstance(dim, int) else arg for arg, dim in zip(args, dims, strict=True)))
    return None, None


def _line(data: Tensor, scale: Tensor, zero_point: Any, x: Tensor, place: Any, *args: Any) -> dict[str, Any]:
    scheme, dim = _check(data, scale, zero_point, x, place, *args), args[1] % x.ndim
    fields = {"op": _OP, "shape": code_shape(data, scheme.format.packing, args[2]), **_fields(x, scheme)}
    return fields | {"dim": dim, "length": x.size(dim)}


into = Op(
    f"{_OP}(Tensor(a!) data, Tensor(b!) scale, Tensor(c!)? zero_point, Tensor x, Tensor? place, SymInt start, int dim, "
    "SymInt padding, int symmetric, str format, int[] block_shape) -> ()",
    kind=_kind,
    plan=_plan_into,
    fake=_fake,
    vmap=_vmap,
    sharding="QUANTIZE_INTO",
    line=_line,
)
"""The range starts at the tensor `place` if there is one, and otherwise at `start`."""
