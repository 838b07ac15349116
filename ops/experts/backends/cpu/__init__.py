"""The CPU back end: launchers of the numba kernels, each with its candidate configs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune import config_first

from ...._core.backends import tuned_by
from ...._core.dtypes import wide
from ...._cpu import threads
from ...._cpu.jit import processor_has
from ...._cpu.memory import empty
from .. import in_order
from . import matmul
from . import rows as row_kernels

_NEVER = 1 << 40
_DEEPEST = 1 << 16  # Our kernel packs whole rows.
_MULTIPLICATIONS_PER_BYTE = 4  # They take as long as moving a byte.

# The tile of `matmul` is shaped for float32 in AVX2 or AVX-512. Elsewhere, long runs are better left to torch.
_LONG_RUN = 64
_BLAS_FROM, _OTHERWISE = (_NEVER, _LONG_RUN) if processor_has("avx2") else (_LONG_RUN, _NEVER)
# So are float64, and bfloat16 where the processor can multiply it as it is.
_ALWAYS_FROM = {torch.float64: 8, torch.bfloat16: 256 if processor_has("avx512bf16") else _NEVER}


class RowsConfig(NamedTuple):
    byte_cost: int = 4  # In quarters of a plain copy's. The higher, the sooner another thread joins.


class ProductConfig(NamedTuple):
    rows_bytes: int = 128 << 10  # About so many in a block of rows,
    weight_bytes: int = 2 << 20  # and in one of the weight.
    few_rows: int = 10
    blas_from: int = _BLAS_FROM  # Runs of so many rows on average go to torch.


class OuterConfig(NamedTuple):
    block_entries: int = 192
    block_height: int = 516
    block_width: int = 256
    blas_from: int = _BLAS_FROM


def _gather(config: RowsConfig, source: Tensor, gates: Tensor | None, order: Tensor, k: int) -> Tensor:
    places, (rows, features) = order.shape[0], source.shape
    out, sizes = empty((places, features), source.dtype), (rows * k, features, k)
    row_kernels.gather(threads.team(out.nbytes * config.byte_cost // 2), places, source, gates, order, out, sizes)
    return out


def _combine(config: RowsConfig, source: Tensor, gates: Tensor | None, inverse: Tensor) -> Tensor:
    (places, features), (rows, k) = source.shape, inverse.shape
    out, sizes = empty((rows, features), source.dtype), (places, features, k)
    team = threads.team((source.nbytes + out.nbytes) * config.byte_cost // 4)
    row_kernels.combine(team, rows, source, gates, inverse, out, sizes)
    return out


def _dot(config: RowsConfig, left: Tensor, right: Tensor, inverse: Tensor) -> Tensor:
    out = empty(inverse.shape, wide(left.dtype))
    sizes = (*right.shape, inverse.shape[1])
    team = threads.team((left.nbytes + right.nbytes) * config.byte_cost // 4)
    row_kernels.dot(team, inverse.numel(), left, right, inverse, out, sizes)
    return out


def _suits_blas(dtype: torch.dtype, order: Tensor, offsets: Tensor, blas_from: int) -> bool:
    return order.shape[0] >= min(_ALWAYS_FROM.get(dtype, _NEVER), blas_from) * (offsets.shape[0] - 1)


def _multiply(
    config: ProductConfig, source: Tensor, weight: Tensor, bias: Tensor | None, k: int, order: Tensor, offsets: Tensor
) -> Tensor:
    rows_bytes, weight_bytes, few_rows, blas_from = config
    order = in_order.routed(order, offsets)
    places, (branches, width, depth) = order.shape[0], weight.shape
    out = empty((places, width), source.dtype)
    if depth > _DEEPEST or _suits_blas(source.dtype, order, offsets, blas_from):
        return in_order.multiply_runs(_gather(RowsConfig(), source, None, order, k), weight, bias, offsets, out)
    row_bytes = 4 * max(depth, 16)
    block = matmul.whole_tiles(min(rows_bytes // row_bytes, places), min(weight_bytes // row_bytes, width))
    team = threads.team((places + 16 * min(places, branches)) * width * depth // _MULTIPLICATIONS_PER_BYTE + out.nbytes)
    sizes = (branches, width, depth, k, *weight.stride(), *block, few_rows)
    matmul.multiply(team, source, weight, bias, order, offsets, out, sizes)
    return out


def _outer(
    config: OuterConfig, left: Tensor, right: Tensor, gates: Tensor | None, ks: Any, order: Tensor, offsets: Tensor
) -> Tensor:
    block_entries, block_height, block_width, blas_from = config
    order = in_order.routed(order, offsets)
    branches, height, width = offsets.shape[0] - 1, left.shape[1], right.shape[1]
    out = empty((branches, height, width), left.dtype)
    if _suits_blas(left.dtype, order, offsets, blas_from):
        left, right = _gather(RowsConfig(), left, gates, order, ks[0]), _gather(RowsConfig(), right, None, order, ks[1])
        return in_order.outer_runs(left, right, offsets, out)
    block = matmul.whole_tiles(min(block_height, height), min(block_width, width))
    team = threads.team(order.shape[0] * max(height, 16) * width // _MULTIPLICATIONS_PER_BYTE + out.nbytes)
    sizes = (branches, height, width, *ks, block_entries, *block)
    matmul.outer(team, left, right, gates, order, offsets, out, sizes)
    return out


_ROWS = (RowsConfig(), RowsConfig(byte_cost=1), RowsConfig(byte_cost=16))
_PRODUCTS = (
    ProductConfig(),
    ProductConfig(rows_bytes=32 << 10, weight_bytes=256 << 10, few_rows=4),
    ProductConfig(rows_bytes=256 << 10, weight_bytes=4 << 20, few_rows=24),
    ProductConfig(blas_from=_OTHERWISE),
)
_OUTERS = (
    OuterConfig(),
    OuterConfig(block_entries=128, block_width=512),
    OuterConfig(block_entries=256, block_height=264),
    OuterConfig(blas_from=_OTHERWISE),
)

_tuned = tuned_by("numba", matmul)
bind_gather = _tuned("gather_rows", config_first(_gather), _ROWS).bind
bind_combine = _tuned("combine_rows", config_first(_combine), _ROWS).bind
bind_dot = _tuned("dot_rows", config_first(_dot), _ROWS).bind
_PARTS = in_order.Parts(
    bind_combine,
    bind_dot,
    _tuned("switch_linear", config_first(_multiply), _PRODUCTS).bind,
    _tuned("switch_linear_x_grad", config_first(_multiply), _PRODUCTS).bind,
    _tuned("switch_linear_weight_grad", config_first(_outer), _OUTERS).bind,
)
bind_linear, bind_linear_backward = _PARTS.bind_forward, _PARTS.bind_backward
