"""The back end in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._core.dtypes import wide
from ..._core.steps import step, untracked
from ...routing.ids import ids_in_range
from ...routing.route import plan_sort as plan_route
from ...segments.backends.portable.formulas import chosen
from ...segments.backends.portable.messages import load_edges
from ...segments.backends.portable.rows import Rows
from ...segments.layout import Layout
from ...segments.passes import Tensors
from . import Formula, Ids, Operands, Pair, Sddmm


def bind_sddmm(layout: Layout, formula: Formula) -> Sddmm:
    def matrix(nodes: Tensor) -> Tensor:
        return nodes.view(-1, layout.features).to(wide(layout.dtype))

    def launch(offsets: Tensor, sources: Tensor, order: Tensor, operands: Operands, shape: tuple[int, ...]) -> Tensor:
        rows = Rows(offsets, 1, shape[0])
        source = matrix(operands.source)[sources.clamp(0, len(operands.source) - 1)]
        target = rows.expand(matrix(operands.target))
        given = (operands.weights, operands.addend, operands.vector)
        edge = load_edges(layout, formula.message, order, tuple(each for each in given if each is not None))
        if formula.name == "add":
            terms = source + target
        elif formula.name == "score":
            terms = edge.score_terms(source, target, operands.negative_slope)[1] * edge.vector  # type: ignore[operator]
        elif formula.name == "score_grad":
            terms = edge.score_terms(source, target, operands.negative_slope)[0]
        else:
            terms = target if formula.name == "addend_grad" else source * target
            if operands.output is None:
                terms = edge.where_active(source, terms)
            else:
                terms = chosen(edge, source, rows.expand(matrix(operands.output)), terms)
        if formula.sums(layout):
            terms = terms.view(shape[0], layout.heads, -1).sum(-1)
        return terms.masked_fill(rows.is_outside, 0).to(layout.dtype)[order.argsort()].view(shape)

    return untracked(launch)


def sort_keys(ids: Ids) -> Pair:
    """Both ends of each edge as new int64 vectors, with −1 in both for padding. It checks the ids' range."""
    source = ids.source
    target = ids.target
    if ids.edge_index is not None:
        ids_in_range(ids.edge_index, 0, max(ids.num_sources, ids.num_targets), "accelerate", "edge_index")
    if ids.loops is not None:
        is_loop = source == target
        nodes = torch.arange(ids.loops, device=source.device)
        source = torch.cat([source.masked_fill(is_loop, -1), nodes])
        target = torch.cat([target.masked_fill(is_loop, -1), nodes])
    source = ids_in_range(source, -1, ids.num_sources, "Edges", "source")
    target = ids_in_range(target, -1, ids.num_targets, "Edges", "target")
    padding = (source | target) >> 63  # All bits, which is −1, where either is negative.
    return source | padding, target | padding


def _neighbours(ids: Ids, keys: Pair, offsets: Tensor, order: Tensor, back_order: Tensor) -> Pair:
    return keys[0].gather(0, order), keys[1].gather(0, back_order)


def plan_sort(
    device: torch.device,
    ids: Ids,
    edges: int,
    make_keys: Callable[[Ids], Pair] = sort_keys,
    neighbours: Callable[[Ids, Pair, Tensor, Tensor, Tensor], Pair] = _neighbours,
) -> Tensors:
    """By two routes. `neighbours` gives each edge's far end in the order of either, and may overwrite the keys."""
    keys = step(make_keys, ids)
    by_target = plan_route(device, keys[1], edges, ids.num_targets)
    by_source = plan_route(device, keys[0], edges, ids.num_sources)
    far_ends = step(neighbours, ids, keys, by_target[2], by_target[0], by_source[0])
    return by_target[0], by_target[1], by_target[2], by_source[0], by_source[1], by_source[2], far_ends[0], far_ends[1]
