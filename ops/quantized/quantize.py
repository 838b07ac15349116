"""`quantize` and `quantize_into`, which round floats to codes: into a new tensor, or over a range of an old one.

They have no config, so tuning never runs a write.
"""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor

from autotune.gpus import on_host

from .._core import checks as _checks
from .._core.backends import backend, backend_for
from .._core.dtypes import E8M0, FLOATS, INDICES, wide
from .._core.jit_trace import refuse, traced_whole
from .._core.op import Arguments, Result, define
from .._core.steps import in_order, step
from .._torch_private.inductor import allow_e8m0_writes
from .._torch_private.symbolic import holds
from .._torch_private.tensors import increment_versions
from . import checks, slices
from .backends.portable.quantize import Write
from .formats import FORMATS, WHOLE, Format, Scheme, scale_shape, stored_shape
from .qtensor import QTensor, in_scheme


class _Backend(Protocol):
    """The module `quantize` of a back end. Its functions take a plan's stand-ins, and give steps."""

    def plan_quantize(self, x: Tensor, scheme: Scheme, /) -> tuple[Tensor, ...]:
        """The data, scales and zero points."""

    def plan_write(self, write: Write, /) -> Any:
        """The step that writes."""


if TYPE_CHECKING:
    from .backends.cpu import quantize as _cpu
    from .backends.gpu import quantize as _gpu
    from .backends.portable import quantize as _portable

    _IMPLEMENTATIONS: tuple[_Backend, ...] = (_cpu, _gpu, _portable)


def _backend(device: torch.device) -> _Backend:
    return backend("ops.quantized", device).quantize


class _Call(NamedTuple):
    """Of either op, with the keys of its workload line. `shape` is that of the quantized tensor."""

    workload: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    format: str
    block_shape: tuple[int, ...]
    symmetric: bool
    scale_dtype: torch.dtype
    dim: int = 0
    length: int = 0
    results: tuple[Result, ...] | None = None

    @property
    def scheme(self) -> Scheme:
        return Scheme(FORMATS[self.format], self.block_shape, self.symmetric, self.scale_dtype)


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
        scale_dtype: By default float32, or float64 for float64. Scales are rounded up to it before they divide, so
            those of `torch.float8_e8m0fnu` are powers of two.

    Raises:
        RuntimeError: The format is unknown, `block_shape` does not fit `x`, or a float format is not symmetric.

    Example:
        >>> ops.quantize(torch.tensor([[7.0, -2.5], [0.5, 0.5]]), "int4", block_shape=(1, -1)).codes()
        tensor([[ 7, -2],
                [ 7,  7]], dtype=torch.int8)
    """
    if not isinstance(x, Tensor):
        raise _checks.wrong_type("quantize", "x", x, "a Tensor")
    if not isinstance(symmetric, bool):
        raise _checks.wrong_type("quantize", "symmetric", symmetric, "a bool")
    if block_shape is None:
        block_shape = (WHOLE,) * x.ndim
    data, scale, zero_point = _quantize(x.detach(), int(symmetric), format, block_shape, scale_dtype)
    block_shape = tuple([operator.index(block) for block in block_shape])
    return in_scheme(data, scale, zero_point, format, block_shape, x.shape, symmetric)


def _declare_quantize(args: Arguments) -> _Call:
    x = args.x
    _checks.dtype("quantize", "x", x, FLOATS)
    scale_dtype = args.scale_dtype or wide(x.dtype)
    format = checks.scheme("quantize", x.ndim, args.symmetric, args.format, args.block_shape, scale_dtype)
    blocks = scale_shape(x.shape, args.block_shape)
    results = (
        Result(stored_shape(x.shape, format.packing), format.stored_dtype),
        Result(blocks, scale_dtype),
        Result(blocks, format.zero_point_dtype),
    )
    scheme = (args.format, tuple(args.block_shape), bool(args.symmetric), scale_dtype)
    return _Call("quantize", tuple(x.shape), x.dtype, *scheme, results=results)


_quantize = define(
    "quantize(Tensor x, int symmetric, str format, int[] block_shape, ScalarType? scale_dtype=None) "
    "-> (Tensor, Tensor, Tensor)",
    declare=_declare_quantize,
    plan=lambda args, call: _backend(args.x.device).plan_quantize(args.x, call.scheme),
    sharding="QUANTIZE",
)

_INTO = "quantize_into"


def quantize_into(q: QTensor, x: Tensor, dim: int, start: int | Tensor) -> None:
    """Quantizes `x` in the scheme of `q`, and writes it over `q.narrow(dim, start, x.size(dim))`.

    The write shows in the views of `q`, and in the tensor that `q` is a view of. A write that is refused changes
    nothing.

    Args:
        q: Its format, blocks, dtype of scale and symmetry make the scheme.
        x: Floats in the shape of `q`, but along `dim`. As in `quantize`, no gradient reaches them.
        dim: The dimension.
        start: An int, or an int32 or int64 tensor without dimensions, which is read on the device.

    Raises:
        IndexError: `dim` or `start` is out of range.
        RuntimeError: The range cuts a block or does not fit, or the other sizes differ. On a GPU, a fault in a tensor
            `start` is a device-side assertion. Or `q` cannot take a write: it is `read_only`, overlaps itself,
            needs a gradient, or has no tensor for the zero points of its scheme.

    Example:
        >>> cache = ops.QTensor.zeros((3, 2), "int8", block_shape=(1, -1))
        >>> ops.quantize_into(cache, torch.tensor([[127.0, -3.0]]), 0, 1)
        >>> ops.dequantize(cache).tolist()
        [[0.0, 0.0], [127.0, -3.0], [0.0, 0.0]]
    """
    refuse(_INTO, "the place of the write")
    if not isinstance(q, QTensor):
        raise _checks.wrong_type(_INTO, "q", q, "a QTensor")
    if not isinstance(x, Tensor):
        raise _checks.wrong_type(_INTO, "x", x, "a Tensor")
    scale = q.scale
    zero_point = q.zero_point
    needs_gradient = getattr(scale, "requires_grad", False) or getattr(zero_point, "requires_grad", False)
    if needs_gradient and torch.is_grad_enabled():
        raise RuntimeError(f"{_INTO}: the scales of q need a gradient, but a write has none; use torch.no_grad()")
    if q.read_only:
        raise RuntimeError(
            f"{_INTO}: q is read-only, as it is windows, or a slice that cuts a block or starts inside a byte; write "
            "to q.clone(), or to the tensor that it came from"
        )
    is_on_device = type(start) is not int and isinstance(start, Tensor)  # The second test alone is slow for an int.
    _quantize_into(
        q.data,
        scale,
        zero_point,
        x.detach() if x.requires_grad else x,
        start if is_on_device else None,
        0 if is_on_device else start,
        dim,
        q.padding,
        int(zero_point is None or q.is_centred),
        q.format,
        q.block_shape,
    )


def _declare_into(args: Arguments) -> _Call:
    x = args.x
    zero_point = args.zero_point
    shape = checks.layout(_INTO, args.data, args.scale, zero_point, args.padding, args.format, args.block_shape)
    _checks.dtype(_INTO, "x", x, FLOATS)
    _checks.same_device(_INTO, "x", x, "q", args.data)
    dim = _checks.dimension(_INTO, "dim", args.dim, len(shape))
    if x.ndim != len(shape) or _checks.differ((*x.shape[:dim], *x.shape[dim + 1 :]), (*shape[:dim], *shape[dim + 1 :])):
        raise RuntimeError(f"{_INTO}: x has shape {list(x.shape)}, expected {list(shape)} but for dimension {dim}")
    length = x.size(dim)
    if args.place is None:
        _checked_start(args.start, dim, shape[dim], args.block_shape[dim], length)
    else:
        _checks.dtype(_INTO, "start", args.place, INDICES)
        _checks.same_device(_INTO, "start", args.place, "q", args.data)
        if args.place.ndim:
            raise RuntimeError(f"{_INTO}: start has shape {list(args.place.shape)}, expected no dimensions")
        slices.start_of(_INTO, dim, shape[dim], 0, length)
    format = FORMATS[args.format]
    if zero_point is None and (format.centre or not args.symmetric):
        raise RuntimeError(
            f"{_INTO}: q has no zero points, but quantizing to {format.name} makes them; see QTensor.zeros"
        )
    symmetric = bool(args.symmetric) or format.mantissa > 0
    if zero_point is not None and not symmetric and not _holds_codes(zero_point.dtype, format):
        raise RuntimeError(
            f"{_INTO}: zero_point has dtype {zero_point.dtype}, expected one that holds any {format.name} code"
        )
    if args.scale.dtype == E8M0:
        allow_e8m0_writes()
    return _Call(_INTO, shape, x.dtype, format.name, tuple(args.block_shape), symmetric, args.scale.dtype, dim, length)


def _holds_codes(dtype: torch.dtype, format: Format) -> bool:
    if dtype.is_floating_point:
        return format.highest <= 2 / torch.finfo(dtype).eps
    return torch.iinfo(dtype).min <= format.lowest and format.highest <= torch.iinfo(dtype).max


def _checked_start(start: int, dim: int, size: int, block: int, length: int) -> int:
    """Where a range starts that fits and cuts no block."""
    start = slices.start_of(_INTO, dim, size, start, length)
    if block == 1 or holds(length == 0):
        return start
    for end in (start, start + length):
        if holds((end != size) & (end != 0 if block == WHOLE else end % block != 0)):
            blocks = "one block" if block == WHOLE else f"blocks of {block}"
            raise RuntimeError(
                f"{_INTO}: {length} elements from {start} cut a block, expected whole ones; dimension {dim} has "
                f"{size} elements in {blocks}"
            )
    return start


def _overlaps_itself(part: Tensor) -> bool:
    """As after `expand` or `unfold`."""
    if part.is_contiguous():
        return False
    reach = 0
    for stride, size in sorted(zip(part.stride(), part.shape, strict=True)):
        if size > 1 and stride <= reach:
            return bool(part.numel())
        reach += stride * (size - 1)
    return False


def _plan_into(args: Arguments, call: _Call) -> None:
    x = args.x
    parts = (args.data, args.scale) if args.zero_point is None else (args.data, args.scale, args.zero_point)
    if any(map(_overlaps_itself, parts)):
        raise RuntimeError(f"{_INTO}: several elements of q share one place in memory; write to q.clone()")
    extent = (call.dim, call.shape[call.dim], call.block_shape[call.dim], call.length)
    start: Any = args.place
    is_on_device = start is not None and not (on_host(x) and backend_for(x.device) != "triton")
    if start is None:
        start = _checked_start(args.start, *extent)
    elif not is_on_device:
        start = step(_checked_start, step(int, start), *extent)
    if 0 in x.shape:
        return in_order(start, None)
    write = _backend(x.device).plan_write(Write(parts, call.shape, x, call.scheme, call.dim, start, is_on_device))
    return in_order(start, write, step(increment_versions, parts), None)


def _vmap_into(info: Any, dims: Arguments, args: Arguments) -> tuple[None, None]:
    if dims.data is None or dims.scale is None or (dims.zero_point is None and args.zero_point is not None):
        raise RuntimeError(f"{_INTO}: under vmap all parts of q must be mapped, or several writes would meet in one")
    for index in range(info.batch_size):
        _quantize_into(
            *(arg.select(dim, index) if isinstance(dim, int) else arg for arg, dim in zip(args, dims, strict=True))
        )
    return None, None


_quantize_into = define(
    "quantize_into(Tensor(a!) data, Tensor(b!) scale, Tensor(c!)? zero_point, Tensor x, Tensor? place, SymInt start, "
    "int dim, SymInt padding, int symmetric, str format, int[] block_shape) -> ()",
    declare=_declare_into,
    plan=_plan_into,
    vmap=_vmap_into,
    sharding="QUANTIZE_INTO",
    labels={"data": "q.data", "scale": "q.scale", "zero_point": "q.zero_point", "place": "start"},
)
"""The range starts at the tensor `place` if there is one, and otherwise at `start`."""
