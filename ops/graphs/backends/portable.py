"""The portable back end, in plain torch."""

from typing import Any

import torch

from autotune import Launcher

from ..._core.dtypes import wide
from ..._core.plans import untracked
from ...segments.backends.portable.formulas import attains, weighed
from ...segments.backends.portable.rows import Rows
from ...segments.layout import Layout
from ...segments.passes import Tensors


def bind_dots(kind: Layout, is_chosen: bool) -> Launcher:
    def launch(offsets: torch.Tensor, sources: torch.Tensor, order: torch.Tensor, data: Tensors, shape: Any) -> Any:
        rows, order = Rows(offsets, kind._replace(rows=shape[0], segments=len(data[1]))), order.clamp(0, shape[0] - 1)
        values, *of_targets = (each.view(len(each), kind.heads, -1).to(wide(kind.dtype)) for each in data[:3])
        values = values[sources.clamp(0, len(values) - 1)]
        terms = values * rows.expand(of_targets[0])
        if is_chosen:
            (products,) = weighed("max", data[3].view(-1, kind.heads, 1)[order], values)
            terms = torch.where(attains(products, rows.expand(of_targets[1])), terms, 0)
        return terms.sum(-1).masked_fill(rows.is_outside, 0).to(kind.dtype)[order.argsort()].view(shape)

    return untracked(launch)
