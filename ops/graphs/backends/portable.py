"""The back end in plain torch."""

import torch
from torch import Tensor

from ..._core.dtypes import wide
from ..._core.steps import untracked
from ...routing.ids import ids_in_range
from ...segments.backends.portable.formulas import attains, rounded_product
from ...segments.backends.portable.rows import Rows
from ...segments.layout import Layout
from ...segments.passes import Tensors
from . import Formula, Ids, Pair, Sddmm


def bind_sddmm(layout: Layout, formula: Formula) -> Sddmm:
    def launch(offsets: Tensor, sources: Tensor, order: Tensor, data: Tensors, shape: tuple[int, ...]) -> Tensor:
        rows = Rows(offsets, 1, shape[0])
        order = order.clamp(0, shape[0] - 1)
        values, *of_targets = (each.view(len(each), layout.heads, -1).to(wide(layout.dtype)) for each in data[:3])
        values = values[sources.clamp(0, len(values) - 1)]
        terms = (torch.add if formula == "add" else torch.mul)(values, rows.expand(of_targets[0]))
        if formula == "chosen":
            products = rounded_product(data[3].view(-1, layout.heads, 1)[order], values)
            terms = torch.where(attains(products, rows.expand(of_targets[1])), terms, 0)
        return terms.sum(-1).masked_fill(rows.is_outside, 0).to(layout.dtype)[order.argsort()].view(shape)

    return untracked(launch)


def sort_keys(ids: Ids) -> Pair:
    """The other back ends call it for its errors."""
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


def neighbours(ids: Ids, keys: Pair, offsets: Tensor, order: Tensor, back_order: Tensor) -> Pair:
    return keys[0].gather(0, order), keys[1].gather(0, back_order)
