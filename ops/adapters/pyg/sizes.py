"""Whether a call is large enough for our ops to repay their sort.

The answer depends on sizes alone, and not on whether a graph is already sorted. So equal calls give equal bits, and a
checkpoint's second forward saves what its first one did.
"""

import torch
from torch import Tensor

from ..._torch_private.dispatcher import is_exporting
from ..._torch_private.symbolic import holds, holds_for_all

SORT_COST = 4
"""Sorting an edge costs what PyG spends on so many features of its message."""

LEAST_WORK = 200_000
"""The fixed cost of a sort and of our calls, in the same unit."""

# What some layers of PyG spend on any graph, and our path does not.
NORM = 50_000
LOOPS = 100_000
SOFTMAX = 100_000
RELATION = 200_000

PAIRS = 400_000
"""The fixed cost of also sorting the edges by relation."""

TOO_SMALL = "too few edges × features to repay a sort"


def pays(index: Tensor, features: int, spared: int = 0) -> bool:
    """The edges lie along the last dimension. `spared` is any other work of PyG's that our path does without."""
    if index.dtype == torch.int32:  # On the CPU, torch 2.14's `scatter_add_` refuses it or gives a wrong gradient.
        return True
    is_small = index.size(-1) * (features - SORT_COST) + spared < LEAST_WORK
    if not torch.compiler.is_compiling():
        return not is_small
    return not (holds_for_all(is_small) if is_exporting() else holds(is_small))  # An export may not narrow its sizes.
