"""The CPU back end: kernels with their candidate configs."""

from typing import NamedTuple

from torch import Tensor

from autotune import Launcher

from ..._core.backends import tuned_by
from ..._cpu import memory, threads
from ...segments.layout import Layout
from ...segments.passes import Tensors
from . import dot_bucket, dots

_INDEXED_COST = 32  # A row that is found through an index takes as long as so many more bytes.


class DotConfig(NamedTuple):
    lookahead_bytes: int


def _prepare_dots(config: DotConfig, layout: Layout, is_chosen: bool) -> Launcher:
    dtype, heads, features = layout.dtype, layout.heads, layout.features // layout.heads
    formula, width = dots.Chosen() if is_chosen else dots.Plain(), dots.width_for(features)
    key, row_bytes = repr((is_chosen, type(width), dtype)), layout.features * dtype.itemsize

    def launch(offsets: Tensor, sources: Tensor, order: Tensor, data: Tensors, shape: tuple[int, ...]) -> Tensor:
        result, team = memory.empty(shape, dtype), threads.team(shape[0] * (row_bytes + _INDEXED_COST))
        sizes = (shape[0], data[0].shape[0], data[1].shape[0], heads, features, row_bytes, config.lookahead_bytes)
        dots.dots[key](team, formula, width, data, (offsets, sources, order), result, sizes)
        return result

    return launch


_DOTS = tuned_by("llvmlite", dots)("edge_dot", _prepare_dots, [DotConfig(size) for size in (4096, 1024, 16384)])


def bind_dots(layout: Layout, is_chosen: bool) -> Launcher:
    return _DOTS.bind(dot_bucket(layout, is_chosen), layout, is_chosen)
