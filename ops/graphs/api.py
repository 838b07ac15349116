"""The public functions on graphs."""

import torch
from torch import Tensor

from .._core import checks
from .._core.dtypes import FLOATS
from .._core.jit_trace import traced_whole
from .._torch_private.symbolic import holds
from ..segments import arguments
from . import gather
from .edges import Edges, graph_of

_OVER_EDGES = {name: meaning for name, meaning in arguments.REDUCTIONS.items() if name != "prod"}


def _promoted(op: str, names: tuple[str, str], first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """In the dtype of their product."""
    checks.tensor(op, names[0], first, FLOATS)
    checks.tensor(op, names[1], second, FLOATS)
    if first.dtype == second.dtype:
        return first, second
    dtype = torch.promote_types(first.dtype, second.dtype)
    return first.to(dtype), second.to(dtype)


@traced_whole
def gather_reduce(
    data: Tensor, edges: Edges, reduce: str, *, weights: Tensor | None = None, empty: float = 0
) -> Tensor:
    """`segment_reduce(weights * data[source])` by target, without a tensor of edges × features.

    Args:
        data: Floats, `[num_sources, *features]`.
        edges: The graph.
        reduce: `sum`, `mean`, `max` (or `amax`), `min` (or `amin`).
        weights: Floats in the edges' own order: `[edges]`, or `[edges, heads]` for `[num_sources, heads, features]`.
            Last dimensions of size 1 broadcast.
        empty: The result of a target without edges.

    Returns:
        `[num_targets, *features]`, in the dtype of `weights * data`.

    Raises:
        RuntimeError: The shapes, dtypes or devices do not fit.
        TypeError: An argument has the wrong Python type.

    Example:
        >>> edges = ops.Edges(torch.tensor([0, 2, 1]), torch.tensor([1, 0, 1]), 3, 3)
        >>> ops.gather_reduce(torch.tensor([1.0, 2.0, 4.0]), edges, "sum", weights=torch.tensor([10.0, 1.0, 1.0]))
        tensor([ 4., 12.,  0.])
    """
    op = "gather_reduce"
    checks.tensor(op, "data", data)
    graph, reduce = graph_of(op, edges), arguments.reduction(op, reduce, _OVER_EDGES)
    if (empty := arguments.initial(op, empty, "empty")) is None:
        raise checks.wrong_type(op, "empty", empty, "a number")
    if weights is not None:
        data, weights = _promoted(op, ("data", "weights"), data, weights)
        while 1 < weights.ndim <= data.ndim and holds(weights.shape[-1] == 1):  # As `weights * data` would need them.
            weights = weights.squeeze(-1)
    needs_grad = torch.is_grad_enabled() and (data.requires_grad or (weights is not None and weights.requires_grad))
    if needs_grad and reduce in ("max", "min"):  # Counting the ties spares the backward a pass.
        return gather.gather_reduce_and_ties(data, weights, *graph, reduce, empty)[0]
    return gather.gather_reduce(data, weights, *graph, reduce, empty)


@traced_whole
def edge_dot(source_data: Tensor, target_data: Tensor, edges: Edges) -> Tensor:
    """`(source_data[source] * target_data[target]).sum(-1)`, without a tensor of edges × features.

    The data are `[num_sources, *heads, features]` and `[num_targets, *heads, features]`. The result is
    `[edges, *heads]` in the edges' own order, with 0 for padding. The errors are those of `gather_reduce`.

    Example:
        >>> edges = ops.Edges(torch.tensor([0, 1, -1]), torch.tensor([0, 0, 0]), 2, 1)
        >>> ops.edge_dot(torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([[1.0, 10.0]]), edges)
        tensor([21., 43.,  0.])
    """
    source_data, target_data = _promoted("edge_dot", ("source_data", "target_data"), source_data, target_data)
    return gather.edge_dot(source_data, target_data, *graph_of("edge_dot", edges), source_data.ndim - 2)
