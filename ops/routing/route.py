"""`route`: a stable sort of entries by branch."""

from typing import NamedTuple

import torch
from torch import Tensor

from autotune import Bucket, is_worth_tuning, size_bucket

from .._core.dtypes import CHOICES, INDICES
from .._core.jit_trace import traced_whole
from .._core.op import Arguments, Result, define
from .._core.steps import step
from .._torch_private.symbolic import holds
from .._torch_private.tensors import name_for_export
from .backends import backend

_BYTES_PER_ENTRY = 80  # The index is read twice. Of its two results, one is scattered: a sector read and written.


class Route(NamedTuple):
    """How `route` sorts the entries of a flattened index. All three tensors are int64.

    Attributes:
        order: The entries, sorted stably by branch, with those of no branch last.
        inverse: The position of each entry in `order`.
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

LABELS = {name: f"the route's {name}" for name in Route._fields}
"""For an op that takes a route's parts."""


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
    return Route(*sort(index, num_branches))


class _Call(NamedTuple):
    rows: int
    branches: int
    index_dtype: torch.dtype
    workload: str = "route"

    @property
    def results(self) -> tuple[Result, ...]:
        return tuple(Result((size,), torch.int64) for size in (self.rows, self.rows, self.branches + 1))


def check_index(op: str, index: Tensor) -> None:
    if index.dtype not in CHOICES:
        raise RuntimeError(f"{op}: index must have an integer or bool dtype, got {index.dtype}")


def _declare(args: Arguments) -> _Call:
    check_index("route", args.index)
    if holds(args.num_branches < 0) or holds(args.num_branches >= 2**62):
        raise RuntimeError(f"route: num_branches must lie in [0, 2**62), got {args.num_branches}")
    return _Call(args.index.numel(), args.num_branches, kernel_dtype(args.index))


def kernel_dtype(index: Tensor) -> torch.dtype:
    return index.dtype if index.dtype in INDICES else torch.int64


def plan_index(index: Tensor) -> Tensor:
    """The index as the back ends take it: contiguous, and int32 or int64."""
    if index.dtype in INDICES:
        return index.contiguous()
    return step(Tensor.to, index, torch.int64, memory_format=torch.contiguous_format)  # type: ignore[call-overload]


def plan_sort(device: torch.device, index: Tensor, entries: int, branches: int) -> tuple[Tensor, Tensor, Tensor]:
    """The step that sorts an index of `plan_index`. Other ops' plans use it too."""
    sizes = {"entries": size_bucket(entries)}
    is_large = is_worth_tuning(sizes["entries"] * _BYTES_PER_ENTRY)
    bucket = Bucket(device, {"branches": size_bucket(branches + 1)}, sizes, is_large)
    return step(backend(device).bind(bucket), index, branches)


sort = define(
    "route(Tensor index, SymInt num_branches) -> (Tensor, Tensor, Tensor)",
    declare=_declare,
    plan=lambda args, call: plan_sort(args.index.device, plan_index(args.index), call.rows, call.branches),
    sharding="GATHERED",
)
