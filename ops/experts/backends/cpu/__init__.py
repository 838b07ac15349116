"""The CPU back end: launchers of the kernels, each with its candidate configs."""

import bisect
import itertools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._core.backends import tuned_by
from ...._core.dtypes import wide
from ...._cpu.memory import allocation_for, empty
from ...._cpu.threads import team_for
from .. import Combine, Dot, Gather
from ..in_order import Gemm, Launchers, Multiply, Outer, Runs, SumOuter, SumRuns, multiply_with_torch
from ..problems import Rows
from ..weight import Weight, WeightTensors
from . import matmul, readers, short_runs
from . import outer as outer_kernels
from . import rows as row_kernels
from .blas import BY_PROCESSOR, NEVER, shortest_for_torch
from .code_dots import BY_QUARTERS, BY_STEPS
from .halves import PANEL_READERS
from .panel_runs import PANELS
from .panels import STEP
from .parts import QUARTER, STEP_BYTES, part_reader
from .tiles import TILE_M, TILE_N

_MULTIPLICATIONS_PER_BYTE = 4  # They take as long as moving a byte.
_WORTH_A_PASS = 1 << 19  # Elements of weights. Short runs with fewer join the long ones, which spares a kernel.


class RowsConfig(NamedTuple):
    byte_cost: int = 4  # In quarters of a plain copy's. The higher, the sooner another thread joins.


class GemmConfig(NamedTuple):
    block_m: int = 1536
    block_n: int = 256
    few_rows: int = 6  # Runs up to this length read the weight where it lies.
    blas_from: int = BY_PROCESSOR  # Runs from this length go to torch.
    panel_rows: int = 48  # Longer runs on codes, up to this length, multiply each panel as it is decoded.


class OuterConfig(NamedTuple):
    block_m: int = 516
    block_n: int = 256
    block_k: int = 384  # In words: twice as many entries where those hold pairs.
    blas_from: int = BY_PROCESSOR  # For the mean length.


def _prepare_gather(config: RowsConfig, rows: Rows) -> Gather:
    _, dtype, features, top_k, _, most_positions = rows
    row_bytes = features * dtype.itemsize
    strides = (max(features, 1), 1)
    new = allocation_for(most_positions * row_bytes)
    team = team_for(most_positions * row_bytes * config.byte_cost // 2)

    def gather(source: Tensor, gates: Tensor | None, order: Tensor) -> Tensor:
        positions = order.numel()
        out = new((positions, features), strides, dtype)
        kernel = row_kernels.gather[dtype, None if gates is None else gates.dtype]
        sizes = (source.shape[0] * top_k, features, top_k)
        kernel(team(positions * row_bytes * config.byte_cost // 2), positions, source, gates, order, out, sizes)
        return out

    return gather


def _prepare_combine(config: RowsConfig, rows: Rows) -> Combine:
    _, dtype, features, top_k, most_rows, most_positions = rows
    row_cost = features * dtype.itemsize * config.byte_cost
    strides = (max(features, 1), 1)
    new = allocation_for(most_rows * features * dtype.itemsize)
    team = team_for((most_positions + most_rows) * row_cost // 4)

    def combine(source: Tensor, gates: Tensor | None, inverse: Tensor) -> Tensor:
        positions = source.shape[0]
        count = inverse.numel() // top_k
        out = new((count, features), strides, dtype)
        kernel = row_kernels.combine[dtype, None if gates is None else gates.dtype]
        sizes = (positions, features, top_k)
        kernel(team((positions + count) * row_cost // 4), count, source, gates, inverse, out, sizes)
        return out

    return combine


def _prepare_dot(config: RowsConfig, rows: Rows) -> Dot:
    _, dtype, features, top_k, most_rows, most_positions = rows
    result_dtype = wide(dtype)
    row_cost = features * dtype.itemsize * config.byte_cost
    team = team_for((most_positions + most_rows) * row_cost // 4)

    def dot(left: Tensor, right: Tensor, inverse: Tensor) -> Tensor:
        positions = right.shape[0]
        out = torch.empty_like(inverse, dtype=result_dtype)
        kernel = row_kernels.dot[dtype, inverse.dtype]
        sizes = (positions, features, top_k)
        kernel(team((positions + left.shape[0]) * row_cost // 4), inverse.numel(), left, right, inverse, out, sizes)
        return out

    return dot


def _round_up(size: int, unit: int) -> int:
    return max(-(-size // unit), 1) * unit


class _Tier(NamedTuple):
    """A strategy with its reader, for runs of up to `longest` rows."""

    strategy: Any
    reader: Any
    longest: int


def _layout(weight: Weight) -> tuple[int, ...]:
    if weight.format is None:
        return (*weight.strides, *weight.shape, 0, 0, 0)
    return (*weight.strides, *weight.blocks, *weight.scale_strides)


def _code_dots(weight: Weight, reader: Any) -> Any:
    """The GEMV for K-major codes, if there is one for these blocks."""
    block = weight.blocks[2]
    if block == weight.K or block * reader.bits % (8 * STEP_BYTES) == 0:
        return BY_STEPS
    return BY_QUARTERS if reader.keeps_quarters and block * reader.bits % (8 * QUARTER) == 0 else None


def _tiers(weight: Weight, dtype: torch.dtype, config: GemmConfig) -> list[_Tier]:
    """The strategies that suit a weight, from that for the shortest runs to that for all the others."""
    is_contiguous = weight.strides[2] == 1
    if weight.format is None:
        reader = readers.FLOATS if weight.dtype == dtype else readers.ROUNDED
        gemv = short_runs.DOTS if weight.k_major else short_runs.AXPY
        return [_Tier(gemv, reader, config.few_rows if is_contiguous else 0), _Tier(matmul.TILES, reader, NEVER)]
    tiers = []
    reader = readers.CODES[weight.format]
    if weight.k_major and is_contiguous and weight.K:
        parts = part_reader(weight.format, dtype)
        if gemv := _code_dots(weight, parts):
            tiers.append(_Tier(gemv, parts, config.few_rows))
        if weight.format in PANEL_READERS and (weight.blocks[2] % STEP == 0 or weight.blocks[2] == weight.K):
            reader = PANEL_READERS[weight.format]
            tiers.append(_Tier(PANELS, reader, config.panel_rows))
    return [*tiers, _Tier(matmul.TILES, reader, NEVER)]


def _prepare_multiply(config: GemmConfig, gemm: Gemm) -> Multiply:
    """Each run takes a strategy by its length: a GEMV, panels of codes, packed tiles, or torch's matmul."""
    dtype, weight, top_k, by_entry, most_entries = gemm
    experts = weight.shape[0]
    N = weight.N
    K = weight.K
    layout = _layout(weight)
    types = (dtype, weight.dtype, *weight.scale_dtypes)
    blas_from = shortest_for_torch(config.blas_from, dtype)
    tiers = [tier._replace(longest=min(tier.longest, blas_from - 1)) for tier in _tiers(weight, dtype, config)]
    block_n = _round_up(min(config.block_n, N), TILE_N)
    strides = (max(N, 1), 1)
    most_bytes = most_entries * N * dtype.itemsize
    new = allocation_for(most_bytes)
    most_cost = most_entries + matmul.COST_OF_RUN * min(most_entries, experts)
    team = team_for(most_cost * N * K // _MULTIPLICATIONS_PER_BYTE + most_bytes)

    def multiply(source: Tensor, tensors: WeightTensors, bias: Tensor | None, runs: Runs) -> Tensor:
        order, offsets, bounds = runs
        entries = order.numel()
        routed = bounds[-1]
        out = new((entries if by_entry else routed, N), strides, dtype)
        if by_entry and routed < entries:
            out.index_fill_(0, order[routed:], 0)

        lengths = sorted(map(operator.sub, bounds[1:], bounds))
        longest = lengths[-1]
        ours = bisect.bisect_left(lengths, blas_from)
        rows = (source, source if bias is None else bias, order)  # A placeholder spares a compilation.
        flags = (bias is not None, by_entry, weight.k_major)
        first = bisect.bisect_right(lengths, 0)
        for strategy, reader, most_rows in tiers:
            end = bisect.bisect_right(lengths, most_rows)
            if end <= first or (end < ours and (end - first) * N * K < _WORTH_A_PASS):
                continue
            taken = lengths[first:end]
            first = end
            cost = (sum(taken) + matmul.COST_OF_RUN * len(taken)) * N * K // _MULTIPLICATIONS_PER_BYTE + out.nbytes
            block_m = -(-min(config.block_m, taken[-1]) // TILE_M) * TILE_M
            rest = (tensors, layout, offsets, (experts, N, K, top_k, *flags, taken[0], taken[-1], block_m, block_n))
            if not matmul.multiply[strategy, reader, types](team(cost), strategy, (*rows, out), reader, *rest):
                # A sum may overflow before its scale. The tiles scale each code, and replace what is not finite.
                strategy, reader, _ = tiers[-1]
                again = out.clone()
                matmul.multiply[strategy, reader, types](team(cost), strategy, (*rows, again), reader, *rest)
                torch.where(out.isfinite(), out, again, out=out)
        if longest >= blas_from:
            multiply_with_torch(gemm, source.flatten(0, -2), tensors, bias, order, bounds, blas_from, out)
        return out

    return multiply


def _prepare_sum_outer(config: OuterConfig, outer: Outer) -> SumOuter:
    dtype, experts, M, N, left_top_k, right_top_k, most_entries = outer
    blas_from = shortest_for_torch(config.blas_from, dtype)
    block_m = _round_up(min(config.block_m, M), outer_kernels.STRIP)
    block_n = _round_up(min(config.block_n, N), TILE_N)
    sizes = (experts, M, N, left_top_k, right_top_k, block_m, block_n, config.block_k)
    strides = (max(M, 1) * max(N, 1), max(N, 1), 1)
    result_bytes = experts * M * N * dtype.itemsize
    entry_cost = max(M, 16) * N
    new = allocation_for(result_bytes)
    team = team_for(most_entries * entry_cost // _MULTIPLICATIONS_PER_BYTE + result_bytes)
    gather_team = team_for(2 * most_entries * max(M, N) * dtype.itemsize)

    def sum_with_torch(left: Tensor, right: Tensor, gates: Tensor | None, runs: Runs, out: Tensor) -> None:
        order, _, bounds = runs
        longest = max(map(operator.sub, bounds[1:], bounds))
        lefts = empty((longest, M), dtype)
        rights = empty((longest, N), dtype)
        threads = gather_team(2 * (bounds[-1] - bounds[0]) // experts * max(M, N) * dtype.itemsize)
        gather_left = row_kernels.gather[dtype, None if gates is None else gates.dtype]
        gather_right = row_kernels.gather[dtype, None]
        for total, (start, end) in zip(out, itertools.pairwise(bounds), strict=True):
            count = end - start
            gather_left(threads, count, left, gates, order[start:], lefts, (len(order), M, left_top_k))
            gather_right(threads, count, right, None, order[start:], rights, (len(order), N, right_top_k))
            torch.mm(lefts[:count].T, rights[:count], out=total)

    def sum_outer(left: Tensor, right: Tensor, gates: Tensor | None, runs: Runs) -> Tensor:
        order, offsets, bounds = runs
        routed = bounds[-1] - bounds[0]
        out = new((experts, M, N), strides, dtype)
        if routed >= blas_from * experts:
            sum_with_torch(left, right, gates, runs, out)
        else:
            kernel = outer_kernels.outer[dtype, None if gates is None else gates.dtype]
            cost = routed * entry_cost // _MULTIPLICATIONS_PER_BYTE + result_bytes
            kernel(team(cost), left, right, gates, order, offsets, out, sizes)
        return out

    return sum_outer


def _bind_sum_runs(rows: Rows) -> SumRuns:
    _, dtype, features, top_k, _, most_positions = rows
    row_bytes = features * dtype.itemsize
    team = team_for(most_positions * row_bytes)

    def sum_runs(source: Tensor, gates: Tensor | None, runs: Runs) -> Tensor:
        order, offsets, bounds = runs
        experts = len(bounds) - 1
        out = source.new_empty(experts, features)
        kernel = row_kernels.sum_runs[dtype, None if gates is None else gates.dtype]
        kernel(team(order.numel() * row_bytes), source, gates, order, offsets, out, (experts, features, top_k))
        return out

    return sum_runs


_ROWS = (RowsConfig(), RowsConfig(byte_cost=1), RowsConfig(byte_cost=16))
_GEMMS = (
    GemmConfig(),
    GemmConfig(block_m=384, block_n=192, few_rows=3, blas_from=NEVER),
    GemmConfig(block_n=768, few_rows=12, blas_from=NEVER),
    GemmConfig(blas_from=32),
)
_OUTERS = (
    OuterConfig(),
    OuterConfig(block_n=512, block_k=128, blas_from=NEVER),
    OuterConfig(block_m=264, block_k=192, blas_from=NEVER),
    OuterConfig(blas_from=32),
)


def _each_strategy(gemm: Gemm) -> list[Multiply]:
    """The strategy of a run follows from its length, which a workload line does not tell."""
    limits = ((NEVER, 0), (0, NEVER), (0, 0))
    configs = [GemmConfig(few_rows=few, panel_rows=more, blas_from=NEVER) for few, more in limits]
    return [_prepare_multiply(config, gemm) for config in (*configs, GemmConfig(blas_from=1))]


def _each_outer_strategy(outer: Outer) -> list[SumOuter]:
    return [_prepare_sum_outer(OuterConfig(blas_from=length), outer) for length in (NEVER, -1)]


_tuned = tuned_by("llvmlite", matmul)
_gather = _tuned("gather_rows", _prepare_gather, _ROWS)
_combine = _tuned("combine_rows", _prepare_combine, _ROWS)
_dot = _tuned("dot_rows", _prepare_dot, _ROWS)


def bind_gather(rows: Rows) -> Gather:
    return _gather.bind(rows.bucket(), rows)


def bind_combine(rows: Rows) -> Combine:
    return _combine.bind(rows.bucket(), rows)


def bind_dot(rows: Rows) -> Dot:
    return _dot.bind(rows.bucket(), rows)


_LAUNCHERS = Launchers(
    bind_combine,
    bind_dot,
    forward=_tuned("switch_linear", _prepare_multiply, _GEMMS, variants=_each_strategy).bind,
    x_grad=_tuned("switch_linear_x_grad", _prepare_multiply, _GEMMS, variants=_each_strategy).bind,
    weight_grad=_tuned("switch_linear_weight_grad", _prepare_sum_outer, _OUTERS, variants=_each_outer_strategy).bind,
    bias_grad=_bind_sum_runs,
)
bind_linear = _LAUNCHERS.bind_linear
bind_linear_backward = _LAUNCHERS.bind_linear_backward
