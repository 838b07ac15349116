"""The two passes that every segment op is made of, and the formulas that they can run.

A *reduction* reduces each segment's rows to one. A *broadcast* computes each row from its own inputs and its segment's.
Each back end has the two passes once, and has each formula below under the same name. Its `bind(layout, reduction,
broadcast)` gives

    launch(offsets, rows, per_row, per_segment, initial, links=()) -> results

for all calls of the layout's kind. `per_row` and `per_segment` are tuples of contiguous tensors. Where both passes run,
the reduction reads the leading ones, and its results are appended to `per_segment` for the broadcast. No result is
empty, and there is at least one segment.

`links` is `(index,)` where the layout has `table_rows`: row `i` is then read and written at `index[i]`. A reduction
whose layout has `heads` takes `(index, order, weights)`, and multiplies that row by `weights[order[i]]`, head by head.
"""

import math
from typing import NamedTuple

import torch

from autotune import Bucket, is_worth_tuning, size_bucket

from .._core.dtypes import wide
from .layout import Layout

Tensors = tuple[torch.Tensor, ...]

KERNEL_NAMES = ("segment_reduce", "segment_broadcast", "segment_reduce_and_broadcast")


class Reduction(NamedTuple):
    name: str
    results: tuple[str, ...] = ("same",)  # Each in the call's dtype, in its `wide` one, or an int64 `index`.
    neutral: float = 0.0  # The `initial` that changes nothing.
    row_inputs: int = 1
    segment_inputs: int = 0
    only_if_empty: bool = False  # Whether `initial` is for empty segments alone.


def result_dtypes(reduction: Reduction | None, dtype: torch.dtype) -> list[torch.dtype]:
    return (
        [{"same": dtype, "wide": wide(dtype), "index": torch.int64}[kind] for kind in reduction.results]
        if reduction
        else []
    )


class Broadcast(NamedTuple):
    name: str
    outside: float = 0.0  # What rows in no segment get.


def bucket(layout: Layout, reduction: Reduction | None, broadcast: Broadcast | None) -> Bucket:
    """What the choice of a config depends on. Lengths enter only through their mean, in steps of four."""
    rows, features = size_bucket(layout.batches) * layout.rows, layout.features
    formula, length = "+".join(each.name for each in (reduction, broadcast) if each), layout.rows // layout.segments
    kind = {"formula": formula, "dtype": layout.dtype, "features": features if features < 16 else size_bucket(features)}
    if layout.table_rows is not None:
        kind["heads"] = min(layout.heads, 2)
    sizes = {"rows": rows, "mean_length": length << (1 - length.bit_length() % 2)}
    return Bucket(layout.device, kind, sizes, is_worth_tuning(rows * features * layout.dtype.itemsize))


def kernel_name(reduction: Reduction | None, broadcast: Broadcast | None) -> str:
    return KERNEL_NAMES[bool(reduction) + 2 * bool(broadcast) - 1]


SUM = Reduction("sum")
MEAN = Reduction("mean")
MEAN_FROM_INITIAL = Reduction("mean_from_initial")  # An empty segment gives `initial`, not NaN.
PROD = Reduction("prod", neutral=1.0)
MAX = Reduction("max", neutral=-math.inf)
MIN = Reduction("min", neutral=math.inf)
MAX_AND_TIES = Reduction("max_and_ties", ("same", "wide"), -math.inf)
MIN_AND_TIES = Reduction("min_and_ties", ("same", "wide"), math.inf)
MAX_AND_ROW = Reduction("max_and_row", ("same", "index"))  # The first row wins, NaN loses, and no row gives (0, rows).
MIN_AND_ROW = Reduction("min_and_row", ("same", "index"))
LOGSUMEXP = Reduction("logsumexp")

TIES = Reduction("ties", ("wide",), segment_inputs=1)  # How many rows of (data) equal (output).
FACTORS = Reduction("factors", ("wide", "index"), 1.0)  # A product as a mantissa and a tally, which never overflow.
EXP_SUM = Reduction("exp_sum", ("wide", "wide"))  # The peak, and the sum of exp(data - peak).
WIDE_SUM = Reduction("sum", ("wide",))
DOT = Reduction("dot", ("wide",), row_inputs=2)
CHOSEN = Reduction("chosen", row_inputs=2, segment_inputs=1)  # Sums the (grad) of the rows whose (output) is (data).

# Each with its inputs, per row | per segment.
COPY = Broadcast("copy")  # | values
MEAN_GRAD = Broadcast("mean_grad")  # | values, to be divided by the length
TO_ROW = Broadcast("to_row")  # | values, the row that gets each
EXTREMUM_GRAD = Broadcast("extremum_grad")  # data | output, grad, TIES
PROD_GRAD = Broadcast("prod_grad")  # data | grad, FACTORS
SOFTMAX = Broadcast("softmax")  # data | EXP_SUM
LOG_SOFTMAX = Broadcast("log_softmax", -math.inf)  # data | EXP_SUM
SOFTMAX_GRAD = Broadcast("softmax_grad")  # grad, output | DOT
LOG_SOFTMAX_GRAD = Broadcast("log_softmax_grad")  # grad, output | WIDE_SUM
LOGSUMEXP_GRAD = Broadcast("logsumexp_grad")  # data | grad, EXP_SUM
