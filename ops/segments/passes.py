"""The two passes that every segment op is made of, and the formulas that they can run.

A *fold* reduces each segment's rows to one. A *spread* computes each row from its own inputs and its segment's. Each
back end has the two passes once, and has each formula below under the same name. Its `bind(layout, fold, spread)` gives

    launch(offsets, rows, per_row, per_segment, initial, links=()) -> results

for all calls of the layout's kind. `per_row` and `per_segment` are tuples of contiguous tensors. Where both passes run,
the fold reads the leading ones, and its results are appended to `per_segment` for the spread. No result is empty, and
there is at least one segment.

`links` is `(index,)` where the layout has `table_rows`: row `i` is then read and written at `index[i]`. A fold whose
layout has `heads` takes `(index, order, weights)`, and multiplies that row by `weights[order[i]]`, head by head.
"""

import math
from typing import NamedTuple

import torch

from autotune import Bucket, is_felt, size_bucket

from .._core.dtypes import wide
from .layout import Layout

Tensors = tuple[torch.Tensor, ...]

KERNEL_NAMES = ("segment_fold", "segment_spread", "segment_fold_and_spread")


class Fold(NamedTuple):
    name: str
    results: tuple[str, ...] = ("same",)  # Each in the call's dtype, in its `wide` one, or an int64 `index`.
    neutral: float = 0.0  # The `initial` that changes nothing.
    row_inputs: int = 1
    segment_inputs: int = 0
    only_if_empty: bool = False  # Whether `initial` is for empty segments alone.


def result_dtypes(fold: Fold | None, dtype: torch.dtype) -> list[torch.dtype]:
    return [{"same": dtype, "wide": wide(dtype), "index": torch.int64}[kind] for kind in fold.results] if fold else []


class Spread(NamedTuple):
    name: str
    outside: float = 0.0  # What rows in no segment get.


def bucket(layout: Layout, fold: Fold | None, spread: Spread | None) -> Bucket:
    """What the choice of a config depends on. Lengths enter only through their mean, in steps of four."""
    rows, features = size_bucket(layout.batches) * layout.rows, layout.features
    formula, length = "+".join(each.name for each in (fold, spread) if each), layout.rows // layout.segments
    kind = {"formula": formula, "dtype": layout.dtype, "features": features if features < 16 else size_bucket(features)}
    if layout.table_rows is not None:
        kind["heads"] = min(layout.heads, 2)
    sizes = {"rows": rows, "mean_length": length << (1 - length.bit_length() % 2)}
    return Bucket(layout.device, kind, sizes, is_felt(rows * features * layout.dtype.itemsize))


def dot_bucket(layout: Layout, is_chosen: bool) -> Bucket:
    """For the third function of a back end. `bind_dots(layout, is_chosen)` gives

        launch(offsets, sources, order, data, shape) -> the dot products, for each edge and head

    `data` is the rows of the sources and of the targets. If `is_chosen`, the output of a maximum or minimum and its
    weights follow, and only the features that won it count. No tensor is empty.
    """
    return bucket(layout, CHOSEN if is_chosen else DOT, None)


def kernel_name(fold: Fold | None, spread: Spread | None) -> str:
    return KERNEL_NAMES[bool(fold) + 2 * bool(spread) - 1]


SUM = Fold("sum")
MEAN = Fold("mean")
MEAN_FROM_INITIAL = Fold("mean_from_initial")  # An empty segment gives `initial`, not NaN.
PROD = Fold("prod", neutral=1.0)
MAX = Fold("max", neutral=-math.inf)
MIN = Fold("min", neutral=math.inf)
MAX_AND_TIES = Fold("max_and_ties", ("same", "wide"), -math.inf)
MIN_AND_TIES = Fold("min_and_ties", ("same", "wide"), math.inf)
MAX_AND_ROW = Fold("max_and_row", ("same", "index"))  # The first row wins, NaN loses, and no row gives (0, rows).
MIN_AND_ROW = Fold("min_and_row", ("same", "index"))
LOGSUMEXP = Fold("logsumexp")

TIES = Fold("ties", ("wide",), segment_inputs=1)  # How many rows of (data) equal (output).
FACTORS = Fold("factors", ("wide", "index"), 1.0)  # A product as a mantissa and a tally, which never overflow.
EXP_SUM = Fold("exp_sum", ("wide", "wide"))  # The peak, and the sum of exp(data - peak).
WIDE_SUM = Fold("sum", ("wide",))
DOT = Fold("dot", ("wide",), row_inputs=2)
CHOSEN = Fold("chosen", row_inputs=2, segment_inputs=1)  # Sums the (share) of the rows whose (output) is (data).

# Each with its inputs, per row | per segment.
COPY = Spread("copy")  # | values
SHARE = Spread("share")  # | values, to be divided by the length
PLACE = Spread("place")  # | values, the row that gets each
EXTREMUM_GRAD = Spread("extremum_grad")  # data | output, grad, TIES
PROD_GRAD = Spread("prod_grad")  # data | grad, FACTORS
SOFTMAX = Spread("softmax")  # data | EXP_SUM
LOG_SOFTMAX = Spread("log_softmax", -math.inf)  # data | EXP_SUM
SOFTMAX_GRAD = Spread("softmax_grad")  # grad, output | DOT
LOG_SOFTMAX_GRAD = Spread("log_softmax_grad")  # grad, output | WIDE_SUM
LOGSUMEXP_GRAD = Spread("logsumexp_grad")  # data | grad, EXP_SUM
