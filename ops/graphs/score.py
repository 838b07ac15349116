"""`edge_score`: GATv2's score of each edge."""

from torch import Tensor
from torch.nn import functional

from ..segments.reduce import segment_expand
from .edges import Edges


def edge_score(
    source_data: Tensor,
    target_data: Tensor,
    vector: Tensor,
    edges: Edges,
    *,
    negative_slope: float = 0.2,
    addend: Tensor | None = None,
) -> Tensor:
    """`(leaky_relu(source_data[source] + target_data[target] + addend) * vector).sum(-1)`.

    Example:
        >>> edges = ops.Edges(torch.tensor([0]), torch.tensor([0]), 1, 1)
        >>> ops.edge_score(torch.ones(1, 1, 2), torch.ones(1, 1, 2), torch.ones(1, 2), edges)
        tensor([[4.]])
    """
    rows = segment_expand(source_data, route=edges.by_source) + segment_expand(target_data, route=edges.by_target)
    return (functional.leaky_relu(rows if addend is None else rows + addend, negative_slope) * vector).sum(-1)
