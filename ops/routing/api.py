"""`route` and its result."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core import checks
from .._core.jit_trace import traced_whole
from .._torch_private.tensors import name_for_export
from .route import sort


class Route(NamedTuple):
    """How `route` sorts the entries of a flattened index. All three tensors are int64.

    Attributes:
        order: The entries, sorted stably by branch, with those of no branch last.
        inverse: The place of each entry in `order`.
        offsets: Branch `b` has the entries `order[offsets[b] : offsets[b + 1]]`.

    Example:
        >>> order, inverse, offsets = ops.route(torch.tensor([1, 0, 1]), 2)
        >>> order[offsets[1] : offsets[2]]
        tensor([0, 2])
    """

    order: Tensor
    inverse: Tensor
    offsets: Tensor


Route.__module__ = "ops"  # The name that files hold.
name_for_export(Route, "ops.Route")
torch.serialization.add_safe_globals([Route])


@traced_whole
def route(index: Tensor, num_branches: int) -> Route:
    """Sorts the entries of `index` by branch, stably and without a sync. To the segment ops, a branch is a segment.

    Args:
        index: Integers or bools, of any shape. A value outside `[0, num_branches)` means no branch.
        num_branches: How many branches there are.

    Returns:
        `order` and `inverse` of shape `[index.numel()]`, and `offsets` of shape `[num_branches + 1]`.

    Raises:
        TypeError: `index` is not a tensor, or `num_branches` is not an int.
        RuntimeError: `index` holds floats, or `num_branches` is negative.

    Example:
        >>> ops.route(torch.tensor([1, -1, 0, 1]), 2)
        Route(order=tensor([2, 0, 3, 1]), inverse=tensor([1, 3, 0, 2]), offsets=tensor([0, 1, 3]))
    """
    checks.tensor("route", "index", index)
    num_branches = checks.integer("route", "num_branches", num_branches)
    return Route(*sort(index, num_branches))
