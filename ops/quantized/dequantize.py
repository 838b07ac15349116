"""The ops that dequantize while they repeat or gather."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.backends import backend
from .._core.define import Op
from .._core.dtypes import wide
from .._core.plans import Plan, buckets
from . import checks, ways
from . import index_map as moves
from .formats import FORMATS, scale_shape
from .gradients import block_sum
from .index_map import Move
from .parts import Parts, Scales

_PARTS = "Tensor data, Tensor scale, Tensor? zero_point, SymInt padding, str format, int[] block_shape"


def scale_gradients(grad: Tensor, parts: Parts, needed: Sequence[bool], skips_zeros: bool = False) -> tuple[Any, Any]:
    """Those of the scales and zero points, from that of the values. With `skips_zeros`, a 0 there hides a NaN."""
    data, padding, format, (scale, zero_point, block_shape) = parts
    scale_grad = zero_point_grad = None

    def times(grad: Tensor, factor: Tensor) -> Tensor:
        return torch.where(grad == 0, 0, grad * factor) if skips_zeros else grad * factor

    if needed[0]:
        ones = torch.ones_like(scale, dtype=grad.dtype)
        centred = repeat(data, ones, zero_point, padding, format, block_shape, grad.dtype, [1] * data.ndim)
        scale_grad = block_sum(times(grad, centred), block_shape).to(scale.dtype)
    if zero_point is not None and needed[1]:
        zero_point_grad = times(block_sum(grad, block_shape), -scale).to(zero_point.dtype)
    return scale_grad, zero_point_grad


def _define(name: str, way: ways.Way) -> Op:
    def check(data: Tensor, *args: Any) -> Move:
        checks.result_dtype(name, args[5])
        way.check(name, data, shape := checks.layout(name, data, *args[:5]), *args[6:])
        return way.move(shape, *args[6:])

    def kind(data: Tensor, *args: Any) -> Any:
        _, _, padding, format, block_shape, dtype, *how = args
        return padding, format, dtype, *block_shape, buckets(data.shape), way.kind(data, *how)

    def plan(data: Tensor, *args: Any) -> Plan:
        move, format, dtype = check(data, *args), FORMATS[args[3]], args[5]
        bucket = moves.bucket(move, 8 * dtype.itemsize, data.device, format=format.name, dtype=dtype)
        launch, packing = backend(__package__, data.device).bind_dequantize(bucket), format.packing

        def run(data: Tensor, *args: Any) -> Tensor:
            scale, zero_point, padding, _, block_shape, _, *how = args
            move = way.move(checks.packed_shape(name, data, packing, padding), *how)
            blocks = scale_shape(move.source, block_shape)
            if scale.shape != blocks or (zero_point is not None and zero_point.shape != blocks):
                check(data, *args)
            checks.countable(name, move.result)
            index = ways.checked_index(name, move, *how) if way is ways.SELECT else None
            if 0 in move.result:
                return data.new_empty(move.result, dtype=dtype)
            return launch(data, (scale, zero_point, block_shape), format, move, index, dtype)

        return run

    def save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.layout = inputs[3:6]
        ways.save(ctx, inputs[:3], inputs[7:])

    def derivative(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        assert way.adjoint is not None
        ((data, scale, zero_point), how), (padding, format, block_shape) = ways.restore(ctx), ctx.layout
        shape = checks.packed_shape(name, data, FORMATS[format].packing, padding)
        parts = Parts(data, padding, format, Scales(scale, zero_point, block_shape))
        return None, *scale_gradients(
            way.adjoint(grad.to(wide(scale.dtype)), shape, *how), parts, ctx.needs_input_grad[1:3]
        )

    def line(data: Tensor, *args: Any) -> dict[str, Any] | None:
        (shape, result, _), (scale, zero_point, _, format, block_shape, dtype, *how) = check(data, *args), args
        fields = {"op": name, "format": format, "shape": shape, "block_shape": block_shape, "scale_dtype": scale.dtype}
        fields |= {"zero_point_dtype": None if zero_point is None else zero_point.dtype, "dtype": dtype}
        return None if 0 in result else fields | way.fields(data.ndim, *how)

    return Op(
        f"{name}({_PARTS}, ScalarType dtype, {way.schema}) -> Tensor",
        kind=kind,
        plan=plan,
        fake=lambda data, *args: data.new_empty(check(data, *args).result, dtype=args[5]),
        save=save,
        backward=derivative,
        sharding="DEQUANTIZE",
        line=line,
    )


repeat = _define("dequantize_repeat", ways.REPEAT)
repeat_interleave = _define("dequantize_repeat_interleave", ways.INTERLEAVE)
index_select = _define("dequantize_index_select", ways.SELECT)
