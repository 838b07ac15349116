"""Whether a call is large enough for our ops to repay their sort.

The answer depends on sizes alone, and not on whether a graph is already sorted. So equal calls give equal bits, and a
checkpoint's second forward saves what its first one did.
"""

import torch
from torch import Tensor

from ..._torch_private.dispatcher import is_exporting
from ..._torch_private.symbolic import holds, holds_for_all

PER_EDGE = 64
"""What PyG spends on an edge whatever its width, less our sort, in the cost of one feature of a message."""

LEAST_WORK = 2_200_000
"""In the same unit, where one layer breaks even in inference on a graph that it sees once."""

# What some layers of PyG spend on any graph, and our path does not.
NORM = 1_560_000
LOOPS = 470_000
SOFTMAX = 2_030_000
RELATION = 1_100_000

PAIRS = 1_100_000
"""The fixed cost of also sorting the edges by relation."""

PLAIN_SUM = 4_200_000
"""How much later a sum or mean of messages that are already made breaks even, as PyG's is quick."""

TOO_SMALL = "too few edges × features to repay a sort"


def pays(index: Tensor, features: int, spared: int = 0) -> bool:
    """The edges lie along the last dimension. `spared` is any other work of PyG's that our path does without."""
    if index.dtype == torch.int32:  # On the CPU, torch 2.14's `scatter_add_` refuses it or gives a wrong gradient.
        return True
    per_edge = 0 if _is_known(features <= 1) else PER_EDGE + features  # Torch adds up scalars faster than we sort.
    return not _is_known(index.size(-1) * per_edge + spared < LEAST_WORK)


def _is_known(condition: bool) -> bool:
    if condition is True or condition is False:  # A small call asks six times, and feels the frames below.
        return condition
    if not torch.compiler.is_compiling():
        return bool(condition)  # Under `torch.jit.trace` it is a tensor.
    return holds_for_all(condition) if is_exporting() else holds(condition)  # An export may not narrow its sizes.
