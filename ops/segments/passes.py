"""The two passes that every segment op is made of, and the formulas that they can run.

A *reduction* reduces each segment's rows to one. A *broadcast* computes each row from its own inputs and its segment's.
Each back end has the two passes once, and has each formula below under the same name.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.dtypes import wide
from .layout import Bounds, Layout

Tensors = tuple[Tensor, ...]


class Message(NamedTuple):
    """What an edge of a graph makes of its source's row: `relu(weights * row + addend)`, as far as it has each part."""

    weights: torch.dtype | None = None
    addend: torch.dtype | None = None
    relu: bool = False
    has_vector: bool = False  # Whether the formula also takes one row that all edges share.

    def streams(self, layout: Layout) -> int:
        """How many of an edge's own operands are as wide as a row."""
        return (self.addend is not None) + (self.weights is not None and layout.has_feature_heads)


class Reduction(NamedTuple):
    name: str
    results: tuple[str, ...] = ("same",)  # Each in the call's dtype, in its `wide` one, or an int64 `index`.
    neutral: float = 0.0  # The `initial` that changes nothing.
    row_inputs: int = 1
    segment_inputs: int = 0
    only_if_empty: bool = False  # Whether `initial` is for empty segments alone.
    message: Message | None = None

    def dtypes(self, dtype: torch.dtype) -> list[torch.dtype]:
        """Those of its results."""
        return [{"same": dtype, "wide": wide(dtype), "index": torch.int64}[result] for result in self.results]


class Broadcast(NamedTuple):
    name: str
    outside: float = 0.0  # What rows in no segment get.


class Work(NamedTuple):
    """The passes of a call, and their inputs.

    Where both passes run, the reduction reads the leading ones of `per_row` and `per_segment`, and its results are
    appended to `per_segment` for the broadcast.

    `links` is `(index,)` where the layout has `table_rows`: row `i` is then read and written at `index[i]`. A reduction
    with a `message` takes `(index, order, weights, addend, vector)`, without those of the last three that it lacks. The
    weights and the addend of row `i` are at `order[i]`, and there is a weight for each of the layout's `heads`.
    """

    layout: Layout
    bounds: Bounds
    given: Tensor  # The tensor of the bounds.
    links: Tensors = ()
    reduction: Reduction | None = None
    broadcast: Broadcast | None = None
    per_row: Tensors = ()
    per_segment: Tensors = ()
    initial: Any = None  # By default the reduction's neutral one.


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

# Gradients on a graph. Each with its inputs, per row | per segment.
CHOSEN = Reduction("chosen", row_inputs=2, segment_inputs=1)  # output, grad | data: over the messages that won
ACTIVE = Reduction("active", segment_inputs=1)  # grad | data: over the messages that the ReLU lets through
# Those of `edge_score`, where the weights are the scores' gradient and `initial` is the negative slope.
SCORE_GRAD = Reduction("score_grad", segment_inputs=1)  # the far end's data | the near end's
SCORE_GRADS = Reduction("score_grads", ("same", "wide"), segment_inputs=1)  # Also each segment's part of the vector's.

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
