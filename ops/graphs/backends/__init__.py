"""The SDDMM on Triton, on the CPU and in plain torch. The SpMM is the reduction pass of the segments."""

from autotune import Bucket

from ...segments.layout import Layout
from ...segments.passes import CHOSEN, DOT, bucket


def dot_bucket(layout: Layout, is_chosen: bool) -> Bucket:
    """A back end's `bind_dots(layout, is_chosen)` gives

        launch(offsets, sources, order, data, shape) -> the dot products, for each edge and head

    `data` is the rows of the sources and of the targets. If `is_chosen`, the output of a maximum or minimum and its
    weights follow, and only the features that won it count. No tensor is empty.
    """
    return bucket(layout, CHOSEN if is_chosen else DOT, None)
