"""`accelerate`: PyTorch Geometric's layers on our ops."""

from types import ModuleType
from typing import TypeVar

import torch

from ..._core import checks
from .reports import Report

__all__ = ["accelerate", "report", "restore"]

_Model = TypeVar("_Model", bound=torch.nn.Module)


def _classes(function: str, model: torch.nn.Module) -> ModuleType:
    if not isinstance(model, torch.nn.Module):
        raise checks.wrong_type(function, "model", model, "a Module")
    try:
        from . import classes
    except ModuleNotFoundError as error:
        raise ImportError(f"{function}: {error}; install the extra `fanout-ops[pyg]`") from error
    return classes


def accelerate(model: _Model) -> _Model:
    """Changes a PyTorch Geometric model in place, and returns it. Its parameters, calls and results stay.

    A layer whose message is the source's row, perhaps times weights, plus an edge's features and under a ReLU, then
    makes no message for each edge. Nor do `GATConv`, `GATv2Conv`, `TransformerConv` and `RGCNConv`. Other layers with
    one of PyG's aggregations reduce through a `Route`. An `edge_index` is sorted once, for all layers and steps, and a
    call that is too small to repay a sort keeps PyG's own path.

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
    classes = _classes("accelerate", model)
    for module in model.modules():
        classes.adopt(module)
    return model


def report(model: torch.nn.Module) -> Report:
    """What the last call of each layer did, and why. It prints as a table. The errors are those of `accelerate`.

    Returns:
        A tuple of rows with a `name`, the `layer`'s class, a `path` and a `reason`. The path is `"fused"` if no
        messages were made, `"routed"` if they were made and our ops reduced them, `"PyG"` for PyG's own path, and `"-"`
        before the first call.

    Example:
        >>> from ops.adapters.pyg import accelerate, report
        >>> from torch_geometric.nn import SimpleConv
        >>> layer = accelerate(SimpleConv())
        >>> _ = layer(torch.randn(3, 4), torch.tensor([[0, 2], [1, 1]]))
        >>> print(report(layer))
        Name     Layer       Path  Why
        (model)  SimpleConv  PyG   too few edges × features to repay a sort
    """
    return Report(_classes("report", model).rows(model))


def restore(model: _Model) -> _Model:
    """Undoes `accelerate` in place, and returns the model. The errors are those of `accelerate`.

    Example:
        >>> from ops.adapters.pyg import accelerate, restore
        >>> from torch_geometric.nn import GCNConv
        >>> type(restore(accelerate(GCNConv(4, 2)))) is GCNConv
        True
    """
    classes = _classes("restore", model)
    for module in model.modules():
        classes.disown(module)
    return model
