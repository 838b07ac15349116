"""The CPU back end: launchers of the numba kernels, each with its candidate configs."""

import functools

import torch
from torch import Tensor

from ...._core.dtypes import wide
from ...._core.tuning import tuned
from ...._cpu import threads
from ...._cpu.jit import processor_has
from ...._cpu.memory import empty
from .. import in_order, tuning
from . import matmul as cpu_matmul
from . import route as cpu_route
from . import rows as cpu_rows

_NEVER = 1 << 40
_DEEPEST = 1 << 16  # Our kernel packs whole rows, and sums each in one chain.
_MULTIPLICATIONS_PER_BYTE = 4  # They take as long as moving a byte.

# The tile of `cpu_matmul` is shaped for float32 in AVX2 or AVX-512. Elsewhere, long runs are better left to torch.
_LONG_RUN = 64
_BLAS_FROM, _OTHERWISE = (_NEVER, _LONG_RUN) if processor_has("avx2") else (_LONG_RUN, _NEVER)
# So are float64, and bfloat16 where the processor can multiply it as it is.
_ALWAYS_FROM = {torch.float64: 8, torch.bfloat16: 256 if processor_has("avx512bf16") else _NEVER}


def route(index: Tensor, branches: int) -> tuple[Tensor, Tensor, Tensor]:
    entries = index.numel()
    team = threads.team(24 * entries if entries > 8 * branches else 0)  # Else most of the work is to add up counters.
    chunks, stride = team[-1], branches + 8  # No two chunks count in one cache line.
    order, inverse = empty((entries,), torch.int64), empty((entries,), torch.int64)
    offsets, counts = empty((branches + 1,), torch.int64), empty((chunks, stride), torch.int64)
    sizes = (entries, branches, -(-entries // chunks), stride)
    cpu_route.route.keyed(index.dtype, team, chunks, index, counts, order, inverse, offsets, sizes)
    return order, inverse, offsets


def _gather(source: Tensor, gates: Tensor | None, order: Tensor, k: int, *, ahead: int = 2) -> Tensor:
    places, (rows, features) = order.shape[0], source.shape
    out = empty((places, features), source.dtype)
    cpu_rows.gather(threads.team(2 * out.nbytes), places, source, gates, order, out, (rows * k, features, k, ahead))
    return out


def _combine(source: Tensor, gates: Tensor | None, inverse: Tensor, *, ahead: int) -> Tensor:
    (places, features), (rows, k) = source.shape, inverse.shape
    out = empty((rows, features), source.dtype)
    cpu_rows.combine(
        threads.team(source.nbytes + out.nbytes), rows, source, gates, inverse, out, (places, features, k, ahead)
    )
    return out


def _dot(left: Tensor, right: Tensor, inverse: Tensor, *, ahead: int) -> Tensor:
    out = empty(inverse.shape, wide(left.dtype))
    sizes = (*right.shape, inverse.shape[1], ahead)
    cpu_rows.dot(threads.team(left.nbytes + right.nbytes), inverse.numel(), left, right, inverse, out, sizes)
    return out


def _suits_blas(dtype: torch.dtype, order: Tensor, offsets: Tensor, blas_from: int) -> bool:
    return order.shape[0] >= min(_ALWAYS_FROM.get(dtype, _NEVER), blas_from) * (offsets.shape[0] - 1)


def _multiply(
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    k: int,
    order: Tensor,
    offsets: Tensor,
    *,
    rows_bytes: int,
    weight_bytes: int,
    few_rows: int,
    blas_from: int,
) -> Tensor:
    """Blocks of rows and of the weight take about the given bytes. Runs of `blas_from` rows on average go to torch."""
    order = in_order.routed(order, offsets)
    places, (branches, width, depth) = order.shape[0], weight.shape
    out = empty((places, width), source.dtype)
    if depth > _DEEPEST or _suits_blas(source.dtype, order, offsets, blas_from):
        return in_order.multiply_runs(_gather(source, None, order, k), weight, bias, offsets, out)
    row_bytes = 4 * max(depth, 16)
    block = cpu_matmul.whole_tiles(min(rows_bytes // row_bytes, places), min(weight_bytes // row_bytes, width))
    team = threads.team((places + 16 * min(places, branches)) * width * depth // _MULTIPLICATIONS_PER_BYTE + out.nbytes)
    sizes = (branches, width, depth, k, *weight.stride(), *block, few_rows)
    cpu_matmul.multiply(team, source, weight, bias, order, offsets, out, sizes)
    return out


def _outer(
    left: Tensor,
    right: Tensor,
    gates: Tensor | None,
    ks: tuple[int, int],
    order: Tensor,
    offsets: Tensor,
    *,
    block_entries: int,
    block_height: int,
    block_width: int,
    blas_from: int,
) -> Tensor:
    order = in_order.routed(order, offsets)
    branches, height, width = offsets.shape[0] - 1, left.shape[1], right.shape[1]
    out = empty((branches, height, width), left.dtype)
    if _suits_blas(left.dtype, order, offsets, blas_from):
        return in_order.outer_runs(_gather(left, gates, order, ks[0]), _gather(right, None, order, ks[1]), offsets, out)
    block = cpu_matmul.whole_tiles(min(block_height, height), min(block_width, width))
    team = threads.team(order.shape[0] * max(height, 16) * width // _MULTIPLICATIONS_PER_BYTE + out.nbytes)
    sizes = (branches, height, width, *ks, block_entries, *block)
    cpu_matmul.outer(team, left, right, gates, order, offsets, out, sizes)
    return out


_tuned = functools.partial(tuned, "numba", [cpu_rows, cpu_matmul])

_PREFETCH_DISTANCES = ("ahead", (2,), (0,), (8,))
gather = _tuned("gather_rows", _gather, tuning.gather, *_PREFETCH_DISTANCES)
combine = _tuned("combine_rows", _combine, tuning.combine, *_PREFETCH_DISTANCES)
dot = _tuned("dot_rows", _dot, tuning.dot, *_PREFETCH_DISTANCES)

_PRODUCT_BLOCKS = (
    "rows_bytes weight_bytes few_rows blas_from",
    (128 << 10, 2 << 20, 10, _BLAS_FROM),
    (32 << 10, 256 << 10, 4, _BLAS_FROM),
    (256 << 10, 4 << 20, 24, _BLAS_FROM),
    (128 << 10, 2 << 20, 10, _OTHERWISE),
)
_OUTER_BLOCKS = (
    "block_entries block_height block_width blas_from",
    (192, 516, 256, _BLAS_FROM),
    (128, 516, 512, _BLAS_FROM),
    (256, 264, 256, _BLAS_FROM),
    (192, 516, 256, _OTHERWISE),
)
_layer = in_order.Layer(
    route,
    combine,
    dot,
    _tuned("switch_linear", _multiply, tuning.multiply, *_PRODUCT_BLOCKS),
    _tuned("switch_linear_x_grad", _multiply, tuning.multiply, *_PRODUCT_BLOCKS),
    _tuned("switch_linear_weight_grad", _outer, tuning.weight_grad, *_OUTER_BLOCKS),
)
linear, linear_backward = _layer.forward, _layer.backward
