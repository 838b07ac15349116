"""`dequantize`, and the ops that repeat or gather while they dequantize."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import checks as _checks
from .._core.autograd import Backward, Gradients, saved_arguments
from .._core.dtypes import E8M0, wide
from .._core.jit_trace import traced_whole
from .._core.op import Arguments, Result, define
from .._core.steps import in_order, step
from .._torch_private.symbolic import holds
from . import checks, copy, gradients, index_map, native
from .backends import backend
from .backends.source import Scales, Source
from .counts import index_of_counts
from .formats import FORMATS, code_shape
from .qtensor import QTensor, as_qtensor

Parts = tuple[Tensor, Tensor, Tensor | None, int, str, Sequence[int]]
"""The ops' leading arguments: `data`, `scale`, `zero_point`, `padding`, `format` and `block_shape`."""

_INTERLEAVE = "dequantize_repeat_interleave"


@traced_whole
def dequantize(q: QTensor | Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`(code - zero_point) * scale`, computed in float32, or float64 for a float64 scale, and rounded to `dtype`.

    `dtype` defaults to that of the scale, and to float32 for `float8_e8m0fnu` and PyTorch's quantized tensors.

    Raises:
        RuntimeError: `dtype` is not float16, bfloat16, float32 or float64.

    Example:
        >>> ops.dequantize(ops.quantize(torch.tensor([127.0, 0.4, -3.0])))
        tensor([127.,   0.,  -3.])
    """
    q, dtype = _operands("dequantize", q, dtype)
    return dequantize_op(q.data, q.scale, q.zero_point, q.padding, q.format, q.block_shape, dtype)


@traced_whole
def dequantize_repeat(q: QTensor | Tensor, *repeats: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """`dequantize(q, dtype).repeat(*repeats)` in one pass. It raises what those two do.

    Example:
        >>> ops.dequantize_repeat(ops.quantize(torch.tensor([127.0, -3.0])), 2)
        tensor([127.,  -3., 127.,  -3.])
    """
    q, dtype = _operands("dequantize_repeat", q, dtype)
    counts = repeats[0] if len(repeats) == 1 and isinstance(repeats[0], (tuple, list)) else repeats
    return _repeat(q.data, q.scale, q.zero_point, q.padding, q.format, q.block_shape, dtype, counts)


@traced_whole
def dequantize_repeat_interleave(
    q: QTensor | Tensor,
    repeats: int | Tensor,
    dim: int,
    *,
    dtype: torch.dtype | None = None,
    output_size: int | None = None,
) -> Tensor:
    """`dequantize(q, dtype).repeat_interleave(repeats, dim)` in one pass, as grouped-query attention needs it.

    It takes and raises what `quantized_repeat_interleave` and `dequantize` do.

    Example:
        >>> keys = ops.quantize(torch.randn(1, 2, 10, 64), block_shape=(1, 1, 1, -1))
        >>> ops.dequantize_repeat_interleave(keys, 4, dim=1, dtype=torch.bfloat16).shape
        torch.Size([1, 8, 10, 64])
    """
    q, dtype = _operands(_INTERLEAVE, q, dtype)
    parts = (q.data, q.scale, q.zero_point, q.padding, q.format, q.block_shape)
    if not isinstance(repeats, Tensor):
        return _interleave(*parts, dtype, dim, repeats, output_size)
    checks.result_dtype(_INTERLEAVE, dtype)  # Before the index is made, which may be large.
    return _select(*parts, dtype, *index_of_counts(_INTERLEAVE, q, repeats, dim, output_size))


def _operands(op: str, given: Any, dtype: torch.dtype | None) -> tuple[QTensor, torch.dtype]:
    """With the default dtype. Where ATen's values are not those of our formula, they become the scales of ones."""
    q = as_qtensor(op, given)
    if q is given:
        if dtype is None:
            dtype = torch.float32 if q.scale.dtype == E8M0 else q.scale.dtype
        return q, dtype
    if native.rounds_otherwise(given):
        q = QTensor(q.data.new_ones(q.data.shape, dtype=torch.int8), given.dequantize(), None, "int8", (1,) * q.ndim)
    return q, torch.float32 if dtype is None else dtype


class _Call(copy.Call):
    @property
    def results(self) -> Result:
        for loop in self.codes.loops:
            if not loop.step:  # Asked only whether a product is 0, torch would blame its other factor, and raise.
                holds(loop.size == 0)
        return Result(self.codes.result, self.args.dtype)


def _shape(op: str, args: Arguments) -> tuple[int, ...]:
    checks.result_dtype(op, args.dtype)
    return copy.source_shape(op, args)


def _declare(args: Arguments) -> _Call:
    return _Call("dequantize", args, index_map.identity(_shape("dequantize", args)))


def _declare_repeat(args: Arguments) -> _Call:
    op = "dequantize_repeat"
    shape = _shape(op, args)
    checks.repeats(op, args.repeats, len(shape))
    return _Call(op, args, index_map.repeat(shape, args.repeats))


def _declare_interleave(args: Arguments) -> _Call:
    shape = _shape(_INTERLEAVE, args)
    dim = _checks.dimension(_INTERLEAVE, "dim", args.dim, len(shape))
    checks.interleaving(_INTERLEAVE, shape[dim], args.repeats, args.output_size)
    return _Call(_INTERLEAVE, args, index_map.interleave(shape, {dim: args.repeats}), dim)


def _declare_select(args: Arguments) -> _Call:
    op = "dequantize_index_select"
    shape = _shape(op, args)
    checks.index_vector(op, "index", args.index, args.data)
    dim = _checks.dimension(op, "dim", args.dim, len(shape))
    return _Call(op, args, index_map.select(shape, dim, args.index.numel()), dim)


def _plan(args: Arguments, call: _Call) -> Tensor:
    moves = call.codes
    dim = moves.indexed_dim
    index = None if dim is None else copy.plan_index(call.op, args.index, dim, moves.source[dim])
    if copy.is_empty(call.op, moves.result):
        return in_order(index, step(Tensor.new_empty, args.data, moves.result, dtype=args.dtype))
    device = args.data.device
    bucket = index_map.bucket(moves, 8 * args.dtype.itemsize, device, format=args.format, dtype=args.dtype)
    scales = Scales(args.scale, args.zero_point, args.block_shape)
    format = FORMATS[args.format]
    return backend(device).plan_dequantize(Source.of(args.data), scales, format, moves, index, args.dtype, bucket)


def scale_gradients(grad: Tensor, parts: Parts, needed: Sequence[bool]) -> tuple[Tensor | None, Tensor | None]:
    """Those of the scales and zero points, from that of the values."""
    data, scale, zero_point, padding, format, block_shape = parts
    scale_grad = None
    zero_point_grad = None
    if needed[0]:
        checks.has_gradient("dequantize", scale.dtype)
        ones = torch.ones_like(scale, dtype=grad.dtype)
        products = grad * dequantize_op(data, ones, zero_point, padding, format, block_shape, grad.dtype)
        scale_grad = gradients.block_sum(products, block_shape).to(scale.dtype)
    if zero_point is not None and needed[1]:
        zero_point_grad = (gradients.block_sum(grad, block_shape) * -scale.to(grad.dtype)).to(zero_point.dtype)
    return scale_grad, zero_point_grad


def _backward_by(adjoint: Callable[[Tensor, Arguments, Sequence[int]], Tensor]) -> Backward:
    """`adjoint(grad, args, shape)` sums the result's gradient back to the values of `shape`."""

    def backward(ctx: Any, needs: Arguments, grad: Tensor) -> Gradients:
        args = saved_arguments(ctx)
        shape = code_shape(args.data.shape, FORMATS[args.format].packing, args.padding)
        grad = adjoint(grad.to(wide(args.scale.dtype)), args, shape)
        scale, zero_point = scale_gradients(grad, args[:6], (needs.scale, needs.zero_point))
        return {"scale": scale, "zero_point": zero_point}

    return backward


dequantize_op = define(
    "dequantize(Tensor data, Tensor scale, Tensor? zero_point, SymInt padding, str format, int[] block_shape, "
    "ScalarType dtype) -> Tensor",
    declare=_declare,
    plan=_plan,
    backward=_backward_by(lambda grad, args, shape: grad),
    sharding="DEQUANTIZE",
)
_repeat = define(
    "dequantize_repeat(Tensor data, Tensor scale, Tensor? zero_point, SymInt padding, str format, int[] block_shape, "
    "ScalarType dtype, SymInt[] repeats) -> Tensor",
    declare=_declare_repeat,
    plan=_plan,
    backward=_backward_by(lambda grad, args, shape: gradients.sum_repeated(grad, shape, args.repeats)),
    sharding="DEQUANTIZE",
)
_interleave = define(
    "dequantize_repeat_interleave(Tensor data, Tensor scale, Tensor? zero_point, SymInt padding, str format, "
    "int[] block_shape, ScalarType dtype, int dim, SymInt repeats, SymInt? output_size=None) -> Tensor",
    declare=_declare_interleave,
    plan=_plan,
    backward=_backward_by(lambda grad, args, shape: gradients.sum_interleaved(grad, shape, args.dim, args.repeats)),
    sharding="DEQUANTIZE",
)
_select = define(
    "dequantize_index_select(Tensor data, Tensor scale, Tensor? zero_point, SymInt padding, str format, "
    "int[] block_shape, ScalarType dtype, int dim, Tensor index) -> Tensor",
    declare=_declare_select,
    plan=_plan,
    backward=_backward_by(lambda grad, args, shape: gradients.index_sum(grad, args.dim, args.index, shape[args.dim])),
    sharding="DEQUANTIZE",
)
