"""The CPU back end: the launchers with their candidate configs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from autotune import size_bucket

from ...._core.backends import tuned_by
from ...._core.steps import step
from ...._cpu import memory, threads
from ....segments.layout import Layout
from ....segments.passes import Tensors
from .. import Formula, Ids, Operands, Sddmm, portable, sddmm_bucket
from . import sddmm, sort, terms

_INDEXED_COST = 32  # A row that is found through an index takes as long as so many more bytes.
_SORTED_BYTES = 112  # Read and written for each edge.
_EDGES_PER_COUNTER = 4  # With fewer, most of a sort's work is to add up counters.


class Config(NamedTuple):
    lookahead_bytes: int
    stream_bytes: int = memory.STREAM_BYTES  # Results from this size on get non-temporal stores.


def _prepare_sddmm(config: Config, layout: Layout, formula: Formula) -> Sddmm:
    dtype = layout.dtype
    heads = 1 if layout.has_feature_heads else max(layout.heads, 1)
    features = layout.features // heads
    strategy = terms.strategy_for(layout, formula, heads)
    key = repr((formula, strategy, dtype))
    row_bytes = layout.features * dtype.itemsize
    row = (heads, features, row_bytes, config.lookahead_bytes // (1 + formula.message.streams(layout)))
    fills_lines = not (formula.sums(layout) or features % strategy.lanes or row_bytes % 64)
    least_streamed = config.stream_bytes / row_bytes if fills_lines else math.inf

    def launch(offsets: Tensor, sources: Tensor, order: Tensor, operands: Operands, shape: tuple[int, ...]) -> Tensor:
        result = memory.empty(shape, dtype)
        team = threads.team(shape[0] * (row_bytes + _INDEXED_COST))
        streams = shape[0] >= least_streamed and memory.is_paged_in(result)
        sizes = (shape[0], operands.source.shape[0], operands.target.shape[0], streams, *row)
        sddmm.dots[key](team, strategy, operands, (offsets, sources, order), result, sizes)
        return result

    return launch


_SDDMM = tuned_by("llvmlite", sddmm)("edge_dot", _prepare_sddmm, [Config(size) for size in (4096, 1024, 16384)])


def bind_sddmm(layout: Layout, formula: Formula) -> Sddmm:
    return _SDDMM.bind(sddmm_bucket(layout, formula), layout, formula)


def plan_sort(device: torch.device, ids: Ids, edges: int) -> Tensors:
    new = memory.allocation_for(8 * max(map(size_bucket, (edges, ids.num_sources + 1, ids.num_targets + 1))))
    team_for = threads.team_for(_SORTED_BYTES * size_bucket(edges))

    def launch(ids: Ids, edges: int) -> Tensors:
        source, target, given, num_sources, num_targets, edge_index, loops = ids
        sizes = (edges, edges, num_targets + 1, edges, edges, num_sources + 1, edges, edges)
        results = tuple([new((size,), (1,), torch.int64) for size in sizes])
        team = team_for(_SORTED_BYTES * edges)
        chunks = max(min(team // 2, edges // (_EDGES_PER_COUNTER * max(num_sources, num_targets, 1))), 1)
        ends = (source, target, source.stride(0), target.stride(0), given, edges)
        limits = (num_sources, num_targets, -1 if edge_index is None else 0, 0 if loops is None else given)
        if not sort.sort[source.dtype, target.dtype](min(team, 2 * chunks), chunks, ends + limits, results):
            portable.sort_keys(ids)  # It finds the id to name in the error.
        return results

    return step(launch, ids, edges)
