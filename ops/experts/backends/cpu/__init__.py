"""The CPU back end: launchers of the kernels, each with its candidate configs."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune import Launcher, config_first

from ...._core.backends import tuned_by
from ...._core.dtypes import as_integers, wide
from ...._core.plans import unplanned
from ...._cpu import threads
from ...._cpu.memory import empty
from ...._cpu.simd import LANES
from .. import in_order
from ..in_order import Runs
from ..weight import Weight, scales_of
from . import matmul, outer, readers, short_runs
from . import rows as row_kernels
from .blas import BY_PROCESSOR, NEVER, shortest_for_torch
from .tiles import TALL, WIDE

_MULTIPLICATIONS_PER_BYTE = 4  # They take as long as moving a byte.
_WORTH_A_PASS = 1 << 19  # Elements of weights. Short runs with fewer join the long ones, which spares a kernel.


class RowsConfig(NamedTuple):
    byte_cost: int = 4  # In quarters of a plain copy's. The higher, the sooner another thread joins.


class ProductConfig(NamedTuple):
    block_rows: int = 1536
    block_width: int = 256
    few_rows: int = 6  # Runs up to this length read the weight where it lies.
    blas_from: int = BY_PROCESSOR  # Runs from this length go to torch.


class OuterConfig(NamedTuple):
    block_entries: int = 384  # In words: twice as many entries where those hold pairs.
    block_height: int = 516
    block_width: int = 256
    blas_from: int = BY_PROCESSOR  # For the mean length.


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


def _whole(size: int, unit: int) -> int:
    return max(-(-size // unit), 1) * unit


def _for_kernel(weight: Weight, dtype: torch.dtype) -> tuple[tuple[Any, ...], Any]:
    """The weight as `readers.py` has it, and the way with short runs that suits it, if one does."""
    lines, way = weight.lines, short_runs.DOTS if weight.is_deep else short_runs.LINES
    if isinstance(lines, Tensor):
        reader, layout = readers.FLOATS if lines.dtype == dtype else readers.ROUNDED, (*lines.shape, 0, 0, 0)
        return (reader, lines, None, None, (*lines.stride(), *layout)), way if lines.stride(2) == 1 else None
    (scale, zero_point, blocks), reader, data = scales_of(lines), readers.CODES[lines.format], lines.data
    codes = LANES * reader.packing
    is_plain = weight.is_deep and data.stride(2) == 1 and lines.shape[2] % codes == blocks[2] % codes == 0
    layout = (*data.stride(), *blocks, *scale.stride())
    return (reader, as_integers(data), scale, zero_point, layout), way if is_plain else None


def _multiply(
    config: ProductConfig, source: Tensor, weight: Weight, bias: Tensor | None, k: int, runs: Runs, by_entry: bool
) -> Tensor:
    """Each run takes one of three ways, by its length."""
    (order, _, offsets, lengths, first), (branches, width, depth), dtype = runs, weight.shape, source.dtype
    places, longest, blas_from = first + sum(lengths), max(lengths), shortest_for_torch(config.blas_from, dtype)
    out = empty((len(order) if by_entry else places, width), dtype)
    if by_entry and places < len(order):
        out.index_fill_(0, order[places:], 0)

    parts, short_way = _for_kernel(weight, dtype)
    few = 0 if short_way is None else min(config.few_rows, blas_from - 1)
    if few < longest < blas_from and sum(0 < length <= few for length in lengths) * width * depth < _WORTH_A_PASS:
        few = 0
    rows = (source, source if bias is None else bias, order, out)  # A stand-in spares a compilation.
    key = (dtype, parts[0], *[getattr(part, "dtype", None) for part in parts[1:4]])
    for way, shortest, most in ((short_way, 1, few), (matmul.TILES, few + 1, blas_from - 1)):
        if shortest <= longest and (taken := [length for length in lengths if shortest <= length <= most]):
            work = (sum(taken) + 16 * len(taken)) * width * depth // _MULTIPLICATIONS_PER_BYTE + out.nbytes
            block = _whole(min(config.block_rows, longest), TALL), _whole(min(config.block_width, width), WIDE)
            sizes = (branches, width, depth, k, int(bias is not None), int(by_entry), int(weight.is_deep))
            matmul.multiply[way, key](
                threads.team(work), way, rows, parts, offsets, (*sizes, shortest, max(taken), *block)
            )
    for branch, start in enumerate(offsets.tolist()[:-1] if longest >= blas_from else ()):
        if (length := lengths[branch]) >= blas_from:
            entries = order.narrow(0, start, length)
            product = empty((length, width), dtype) if by_entry else out.narrow(0, start, length)
            in_order.multiply_run(_gather(RowsConfig(), source, None, entries, k), weight, bias, branch, product)
            if by_entry:
                out.index_copy_(0, entries, product)
    return out


def _outer(config: OuterConfig, left: Tensor, right: Tensor, gates: Tensor | None, ks: Any, runs: Runs) -> Tensor:
    block_entries, block_height, block_width, blas_from = config
    (order, _, offsets, lengths, _), height, width = runs, left.shape[1], right.shape[1]
    out, places = empty((len(lengths), height, width), left.dtype), sum(lengths)
    if places >= shortest_for_torch(blas_from, left.dtype) * len(lengths):
        for entries, total in zip(runs.routed().split(lengths), out, strict=True):
            columns = _gather(RowsConfig(), left, gates, entries, ks[0]).T
            torch.mm(columns, _gather(RowsConfig(), right, None, entries, ks[1]), out=total)
        return out
    block = _whole(min(block_height, height), outer.STRIP), _whole(min(block_width, width), WIDE)
    team = threads.team(places * max(height, 16) * width // _MULTIPLICATIONS_PER_BYTE + out.nbytes)
    outer.outer(
        team, left, right, gates, order, offsets, out, (len(lengths), height, width, *ks, block_entries, *block)
    )
    return out


def _sum_runs(source: Tensor, gates: Tensor | None, k: int, runs: Runs) -> Tensor:
    out = empty((len(runs.lengths), source.shape[1]), source.dtype)
    row_kernels.sum_runs(threads.team(k * source.nbytes), source, gates, runs.order, runs.offsets, out, (*out.shape, k))
    return out


_ROWS = (RowsConfig(), RowsConfig(byte_cost=1), RowsConfig(byte_cost=16))
_PRODUCTS = (
    ProductConfig(),
    ProductConfig(block_rows=384, block_width=192, few_rows=3, blas_from=NEVER),
    ProductConfig(block_width=768, few_rows=12, blas_from=NEVER),
    ProductConfig(blas_from=32),
)
_OUTERS = (
    OuterConfig(),
    OuterConfig(block_entries=128, block_width=512, blas_from=NEVER),
    OuterConfig(block_entries=192, block_height=264, blas_from=NEVER),
    OuterConfig(blas_from=32),
)


def _each_product() -> list[Launcher]:
    """The way of a run follows from its length, which a workload line does not tell."""
    ways = (ProductConfig(few_rows=NEVER, blas_from=NEVER), ProductConfig(few_rows=0, blas_from=NEVER))
    return [functools.partial(_multiply, config) for config in (*ways, ProductConfig(blas_from=1))]


def _each_outer() -> list[Launcher]:
    return [functools.partial(_outer, OuterConfig(blas_from=length)) for length in (NEVER, -1)]


_tuned = tuned_by("llvmlite", matmul)
bind_gather = _tuned("gather_rows", config_first(_gather), _ROWS).bind
bind_combine = _tuned("combine_rows", config_first(_combine), _ROWS).bind
bind_dot = _tuned("dot_rows", config_first(_dot), _ROWS).bind
_PARTS = in_order.Parts(
    bind_combine,
    bind_dot,
    _tuned("switch_linear", config_first(_multiply), _PRODUCTS, variants=_each_product).bind,
    _tuned("switch_linear_x_grad", config_first(_multiply), _PRODUCTS, variants=_each_product).bind,
    _tuned("switch_linear_weight_grad", config_first(_outer), _OUTERS, variants=_each_outer).bind,
    unplanned(_sum_runs),
)
bind_linear, bind_linear_backward = _PARTS.bind_forward, _PARTS.bind_backward
