"""The CPU back end: the launchers with their candidate configs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...._core.backends import tuned_by
from ...._cpu import memory, threads
from ....segments.layout import Layout
from .. import Formula, Ids, Operands, Pair, Sddmm, portable, sddmm_bucket
from . import sddmm, sort, terms

_INDEXED_COST = 32  # A row that is found through an index takes as long as so many more bytes.
_KEY_BYTES = 32  # Read and written for each edge.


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
_new_keys = memory.allocator((), (), torch.int64)


def bind_sddmm(layout: Layout, formula: Formula) -> Sddmm:
    return _SDDMM.bind(sddmm_bucket(layout, formula), layout, formula)


def sort_keys(ids: Ids) -> Pair:
    source, target, given, num_sources, num_targets, edge_index, loops = ids
    edges = given + (loops or 0)
    keys = (_new_keys(edges), _new_keys(edges))
    ends = (source, target, source.stride(0), target.stride(0), given)
    limits = (num_sources, num_targets, -1 if edge_index is None else 0, 0 if loops is None else given)
    is_valid = sort.write_keys[source.dtype, target.dtype](threads.team(edges * _KEY_BYTES), edges, ends, limits, keys)
    return keys if is_valid else portable.sort_keys(ids)


neighbours = portable.neighbours
