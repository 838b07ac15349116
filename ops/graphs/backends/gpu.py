"""The Triton back end: the launchers with their candidate configs."""

from typing import Any

from torch import Tensor

from autotune import Launcher

from ..._core.backends import tuned_by
from ..._core.gpu import graphs as kernels
from ..._core.gpu import segments as segment_kernels
from ...segments.layout import Layout
from ...segments.passes import Tensors
from . import dot_bucket


def _prepare_dots(config: Any, layout: Layout) -> Launcher:
    sizes = (layout.batches, layout.rows, layout.segments, layout.features, layout.table_rows, layout.heads)
    start = kernels.dots.prepare(config, segment_kernels.tiling.Sizes(layout.dtype, *sizes))

    def launch(offsets: Tensor, sources: Tensor, order: Tensor, data: Tensors, shape: tuple[int, ...]) -> Tensor:
        start((offsets, sources, order), data, result := data[0].new_empty(shape))
        return result

    return launch


_DOT_CONFIGS = [kernels.dots.Config(vectors, num_warps) for vectors, num_warps in ((8, 4), (4, 4), (4, 8), (8, 2))]
_DOTS = tuned_by("triton", kernels)("edge_dot", _prepare_dots, _DOT_CONFIGS)


def bind_dots(layout: Layout, is_chosen: bool) -> Launcher:
    return _DOTS.bind(dot_bucket(layout, is_chosen), layout)
