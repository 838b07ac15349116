"""The CPU back end: the launchers with their candidate configs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...._core.backends import tuned_by
from ...._cpu import memory, threads
from ....segments.layout import Layout
from ....segments.passes import Tensors
from .. import Formula, Ids, Pair, Sddmm, portable, sddmm_bucket
from . import sddmm, sort

_INDEXED_COST = 32  # A row that is found through an index takes as long as so many more bytes.
_KEY_BYTES = 32  # Read and written for each edge.


class Config(NamedTuple):
    lookahead_bytes: int


def _prepare_sddmm(config: Config, layout: Layout, formula: Formula) -> Sddmm:
    dtype = layout.dtype
    features = layout.features // layout.heads
    terms = sddmm.FORMULAS[formula]
    vector = sddmm.vector_for(math.gcd(layout.heads, 16) if terms.is_across_heads else features)
    key = repr((formula, type(vector), dtype))
    row_bytes = layout.features * dtype.itemsize
    row = (layout.heads, features, row_bytes, config.lookahead_bytes)

    def launch(offsets: Tensor, sources: Tensor, order: Tensor, data: Tensors, shape: tuple[int, ...]) -> Tensor:
        result = memory.empty(shape, dtype)
        team = threads.team(shape[0] * (row_bytes + _INDEXED_COST))
        sizes = (shape[0], data[0].shape[0], data[1].shape[0], *row)
        sddmm.dots[key](team, terms, vector, data, (offsets, sources, order), result, sizes)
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
