"""The Triton back end: the launchers with their candidate configs."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from autotune import Kernel, size_bucket

from ..._core.backends import tuned_by
from ..._core.dtypes import E8M0
from ..._core.gpu import experts as kernels
from ..._core.gpu import launch
from ..._torch_private.tensors import contiguous_strides
from ...quantized.formats import FORMATS
from . import Combine, Dot, Gather, Linear, LinearBackward, Needs, RouteParts
from .problems import Layer, Rows
from .weight import Weight, WeightTensors

_CAST_FROM = 64  # Entries for each expert. From here on a weight is read so often that all of it is cast first.
_SHORT_RUN = 8  # Entries for each expert, on average. Few runs then need a second tile of 16.
_VECTOR_BYTES = launch.VECTOR_BYTES

_RowsConfig = kernels.rows.Config
_GemmConfig = kernels.linear.Config
_WeightConfig = kernels.parameter_grads.WeightConfig
_BiasConfig = kernels.parameter_grads.BiasConfig

_ROWS = (
    _RowsConfig(tile_bytes=8192, num_warps=4),
    _RowsConfig(tile_bytes=16384, num_warps=8),
    _RowsConfig(tile_bytes=4096, num_warps=4),
    _RowsConfig(tile_bytes=2048, num_warps=2),
)
_GEMMS = (
    _GemmConfig(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=3),
    _GemmConfig(block_m=64, block_n=128, block_k=64, num_warps=4, num_stages=4),
    _GemmConfig(block_m=128, block_n=64, block_k=64, num_warps=4, num_stages=4),
    _GemmConfig(block_m=64, block_n=64, block_k=64, num_warps=4, num_stages=4),
    _GemmConfig(block_m=32, block_n=64, block_k=128, num_warps=4, num_stages=3),
    _GemmConfig(block_m=128, block_n=256, block_k=64, num_warps=8, num_stages=3, resident=1),
    _GemmConfig(block_m=16, block_n=64, block_k=128, num_warps=4, num_stages=3, programs=1024),
)
_GEMV = _GEMMS[-1]._replace(gemv_lines=4)  # Only for the forward, where codes are K-major.
_WEIGHTS = (  # Rows are found through the route, which takes about half of the stages.
    _WeightConfig(block_m=128, block_n=128, block_k=32, num_warps=8, num_stages=5, programs=256),
    _WeightConfig(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=5, programs=128),
    _WeightConfig(block_m=64, block_n=128, block_k=64, num_warps=4, num_stages=5, programs=256),
    _WeightConfig(block_m=64, block_n=64, block_k=64, num_warps=4, num_stages=5, programs=1024),
    _WeightConfig(block_m=128, block_n=256, block_k=32, num_warps=8, num_stages=7, programs=128),
)
_BIASES = (
    _BiasConfig(block_rows=64, block_features=64, programs=512, num_warps=4),
    _BiasConfig(block_rows=32, block_features=128, programs=1024, num_warps=4),
    _BiasConfig(block_rows=128, block_features=64, programs=128, num_warps=8),
)


def _default_gemm(call: Mapping[str, Any]) -> Any:
    """Short runs, as in decoding, give too few large tiles to fill a GPU. They get low ones, and split-K."""
    return _GEMMS[-1 if call["entries"] <= _SHORT_RUN * call["experts"] else 0]


def _default_forward(call: Mapping[str, Any]) -> Any:
    return _GEMV if call["entries"] <= call["experts"] and call["weight"] in FORMATS else _default_gemm(call)


_tuned = tuned_by("triton", kernels)
_gather = _tuned("gather_rows", kernels.rows.prepare_gather, _ROWS)
_combine = _tuned("combine_rows", kernels.rows.prepare_combine, _ROWS)
_dot = _tuned("dot_rows", kernels.rows.prepare_dot, _ROWS)
_forward = _tuned("switch_linear", kernels.linear.prepare, (*_GEMMS, _GEMV), default=_default_forward)
_x_grad = _tuned("switch_linear_x_grad", kernels.linear.prepare, _GEMMS, default=_default_gemm)
_weight_grad = _tuned("switch_linear_weight_grad", kernels.parameter_grads.prepare_weight_grad, _WEIGHTS)
_bias_grad = _tuned("switch_linear_bias_grad", kernels.parameter_grads.prepare_bias_grad, _BIASES)


def bind_gather(rows: Rows) -> Gather:
    return _gather.bind(rows.bucket(), rows.dtype, rows.features, rows.top_k)


def bind_combine(rows: Rows) -> Combine:
    return _combine.bind(rows.bucket(), rows.dtype, rows.features, rows.top_k)


def bind_dot(rows: Rows) -> Dot:
    return _dot.bind(rows.bucket(), rows.dtype, rows.features, rows.top_k)


def _precision(layer: Layer) -> str:
    return kernels.tiles.precision(layer.device, layer.allows_tf32)


def _run_length(layer: Layer) -> int:
    return size_bucket((layer.entries + layer.experts - 1) // layer.experts)


def _bind_gemm(
    kernel: Kernel, layer: Layer, weight: Weight, source_top_k: int, partner_top_k: int = 0
) -> "tuple[kernels.linear.Multiply, torch.dtype | None]":
    """The launcher; and if it needs a contiguous copy of the weight's data, the dtype of that."""
    precision = _precision(layer)
    bucket = layer.gemm_bucket(weight, aligned=weight.is_aligned, precision=precision)
    format = None if weight.format is None else FORMATS[weight.format]
    is_cast = format is None and weight.dtype != layer.dtype and layer.entries >= _CAST_FROM * layer.experts
    is_copied = is_cast or weight.strides[2] != 1
    layout = kernels.weights.Layout(
        weight.shape,
        weight.k_major,
        layer.dtype if is_cast else weight.dtype,
        weight.strides[:2],
        weight.starts_aligned or is_copied,
        weight.format,
        8 if format is None else format.bits,
        weight.blocks,
        weight.scale_strides,
        sum(dtype.itemsize for dtype in weight.scale_dtypes),
    )
    if is_copied:
        layout = layout._replace(strides=contiguous_strides((*weight.shape[:2], layout.stored_length))[:2])
    run_length = _run_length(layer)
    problem = kernels.linear.Problem(
        layer.device, layer.dtype, precision, layout, run_length, source_top_k, partner_top_k
    )
    return kernel.bind(bucket, problem), layout.dtype if is_copied else None


def _copied(data: Tensor, dtype: torch.dtype) -> Tensor:
    return data.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _scales(weight: WeightTensors, dtypes: tuple[torch.dtype, ...]) -> tuple[Any, ...]:
    """With any zero points. Triton has no float8_e8m0fnu, and gets its bytes."""
    scales: tuple[Any, ...] = weight[1 : 1 + len(dtypes)]
    return (scales[0].view(torch.uint8), *scales[1:]) if E8M0 in dtypes else scales


def bind_linear(layer: Layer) -> Linear:
    multiply, copy_dtype = _bind_gemm(_forward, layer, layer.weight, layer.x_top_k)
    dtypes = layer.weight.scale_dtypes
    top_k = layer.out_top_k
    by_choice = (-1, top_k, layer.weight.N)

    def forward(x: Tensor, weight: Any, bias: Tensor | None, gates: Tensor | None, route: RouteParts) -> Tensor:
        if x.data_ptr() % _VECTOR_BYTES:  # A copy of the rows costs far less than a GEMM without vector loads.
            x = x.clone()
        data = weight.data if copy_dtype is None else _copied(weight.data, copy_dtype)
        by_entry, _ = multiply(x, data, _scales(weight, dtypes), bias, gates, None, route[0], route[2])
        return by_entry if top_k == 1 else by_entry.view(*by_choice).sum(1)

    return forward


def _bind_outer(layer: Layer, grad_top_k: int, x_top_k: int) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    """The weight's gradient, in the layout of its lines. So it takes `grad` first for a K-major weight, or else `x`."""
    _, M, N = layer.weight.shape
    top_ks = (grad_top_k, x_top_k) if layer.weight.k_major else (x_top_k, grad_top_k)
    precision = _precision(layer)
    problem = kernels.parameter_grads.OuterProblem(
        layer.device, layer.dtype, precision, (M, N), top_ks, _run_length(layer)
    )
    return _weight_grad.bind(layer.bucket(M, N, precision=precision), problem)


def bind_linear_backward(layer: Layer, needs: Needs) -> LinearBackward:
    """A gate's gradient, `grad @ (weight @ x + bias)`, is taken as `(grad @ weight) @ x`: no product is redone."""
    N = layer.weight.N
    K = layer.weight.K
    top_k = layer.x_top_k
    partner_top_k = top_k if needs.gates else 0
    multiply, copy_dtype = _bind_gemm(_x_grad, layer, layer.weight.transposed(), layer.out_top_k, partner_top_k)
    dtypes = layer.weight.scale_dtypes
    dot = bind_dot(layer.rows(N, layer.out_top_k))
    # For the weight's gradient, gates are applied first, to the narrower operand, which is then in expert order.
    gates_x = layer.has_gates and 0 < K < N
    gates_grad = layer.has_gates and N <= K
    gather = bind_gather(layer.rows(K, top_k) if gates_x else layer.rows(N, layer.out_top_k))
    outer = _bind_outer(layer, 0 if gates_grad else layer.out_top_k, 0 if gates_x else top_k)
    k_major = layer.weight.k_major
    bias_grad = _bias_grad.bind(layer.bucket(N), layer.dtype, N, layer.out_top_k)

    def backward(
        grad: Tensor,
        index: Tensor,
        x: Tensor,
        weight: Any,
        bias: Tensor | None,
        gates: Tensor | None,
        route: RouteParts,
    ) -> tuple[Tensor | None, ...]:
        order, _, offsets = route
        if grad.data_ptr() % _VECTOR_BYTES:
            grad = grad.clone()
        if x.data_ptr() % _VECTOR_BYTES:
            x = x.clone()
        grad_x = None
        grad_weight = None
        grad_gates = None
        if needs.x or needs.gates:
            data = weight.data if copy_dtype is None else _copied(weight.data, copy_dtype)
            partner = x if needs.gates else None
            grad_x, grad_gates = multiply(grad, data, _scales(weight, dtypes), None, gates, partner, order, offsets)
            if needs.x and top_k > 1:
                grad_x = grad_x.view(x.shape[0], top_k, K).sum(1)
            if grad_gates is not None and bias is not None:
                grad_gates += dot(grad, bias, index).view(-1)
        if needs.weight:
            gated_x = gather(x, gates, order) if gates_x else x
            gated_grad = gather(grad, gates, order) if gates_grad else grad
            left, right = (gated_grad, gated_x) if k_major else (gated_x, gated_grad)
            grad_weight = outer(left, right, order, offsets)
        grad_bias = bias_grad(grad, gates, order, offsets) if needs.bias else None
        return grad_x if needs.x else None, grad_weight, grad_bias, grad_gates

    return backward
