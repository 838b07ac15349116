"""The Triton back end: the launchers with their candidate configs."""

import torch
from torch import Tensor

from autotune.gpus import on_host

from ..._core.backends import tuned_by
from ..._core.gpu import graphs as kernels
from ...segments.layout import Layout
from ...segments.passes import Tensors
from . import Formula, Ids, Pair, Sddmm, portable, sddmm_bucket


def _prepare_sddmm(config: kernels.sddmm.Config, layout: Layout, formula: Formula) -> Sddmm:
    most_rows = max(layout.rows, layout.segments, layout.table_rows or 0)
    heads = 1 if layout.has_feature_heads else max(layout.heads, 1)
    terms = kernels.sddmm.Terms(formula.name, formula.sums(layout), formula.message.relu, layout.has_feature_heads)
    rows = 1 + formula.message.streams(layout) + formula.has_output
    return kernels.sddmm.prepare(config, terms, layout.dtype, most_rows, heads, layout.features // heads, rows)


_CANDIDATES = [kernels.sddmm.Config(vectors, num_warps) for vectors, num_warps in ((8, 4), (4, 4), (4, 8), (8, 2))]
_SDDMM = tuned_by("triton", kernels)("edge_dot", _prepare_sddmm, _CANDIDATES)


def bind_sddmm(layout: Layout, formula: Formula) -> Sddmm:
    return _SDDMM.bind(sddmm_bucket(layout, formula), layout, formula)


def _sizes(ids: Ids) -> tuple[int, int, int, int]:
    return ids.given, ids.given + (ids.loops or 0), ids.num_sources, ids.num_targets


def _sort_keys(ids: Ids) -> Pair:
    if on_host(ids.source):  # In Triton's interpreter, where an error can name the id.
        portable.sort_keys(ids)
    sizes = _sizes(ids)
    keys = (ids.source.new_empty(sizes[1], dtype=torch.int64), ids.source.new_empty(sizes[1], dtype=torch.int64))
    lowest = -1 if ids.edge_index is None else 0
    kernels.sort.write_keys(ids.source, ids.target, sizes, keys, lowest, ids.loops is not None)
    return keys


def _neighbours(ids: Ids, keys: Pair, offsets: Tensor, order: Tensor, back_order: Tensor) -> Pair:
    kernels.sort.write_neighbours(ids.source, ids.target, _sizes(ids), keys, offsets, order, back_order)
    return keys


def plan_sort(device: torch.device, ids: Ids, edges: int) -> Tensors:
    return portable.plan_sort(device, ids, edges, _sort_keys, _neighbours)
