"""`accelerate`: PyTorch Geometric's layers on our ops."""

from typing import TypeVar

import torch

from ..._core import checks

__all__ = ["accelerate"]

_Model = TypeVar("_Model", bound=torch.nn.Module)


def accelerate(model: _Model) -> _Model:
    """Changes a PyTorch Geometric model in place, and returns it. Its parameters, calls and results stay.

    `GCNConv`, `SAGEConv`, `GraphConv`, `GINConv`, `LGConv`, `GATConv` and `TransformerConv` then make no message for
    each edge. Other layers with one of PyG's aggregations reduce through a `Route`. An `edge_index` is sorted once, for
    all layers and steps.

    Raises:
        ImportError: PyTorch Geometric is not installed.
        TypeError: `model` is not a module.

    Example:
        >>> from ops.adapters.pyg import accelerate
        >>> from torch_geometric.nn import GCNConv
        >>> layer = accelerate(GCNConv(4, 2))
        >>> layer(torch.randn(3, 4), torch.tensor([[0, 2], [1, 1]])).shape
        torch.Size([3, 2])
    """
    if not isinstance(model, torch.nn.Module):
        raise checks.wrong_type("accelerate", "model", model, "a Module")
    try:
        from . import classes
    except ModuleNotFoundError as error:
        raise ImportError(f"accelerate: {error}; install the extra `fanout-ops[pyg]`") from error
    for module in model.modules():
        classes.adopt(module)
    return model
