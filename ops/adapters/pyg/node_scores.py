"""A `GATConv`'s scores of its nodes by matmuls, where PyG makes six products of the nodes' size in a training step."""

import math
from typing import Any

import torch
from torch import Tensor

from .edge_values import is_readable


def node_scores(values: Tensor, vectors: Tensor) -> tuple[Tensor, ...]:
    """`(values * vector).sum(-1)` for each side, of `[nodes, heads, features]` and `[sides, heads, features]`."""
    if is_readable(values) and is_readable(vectors):
        return _InOnePass.apply(values, vectors).unbind(1)
    # Split before the transposition, so that the gradient reaches the matmuls in a layout that they need not copy.
    return tuple(scores.T for scores in _head_by_head(values, vectors).unbind(1))


def _head_by_head(values: Tensor, vectors: Tensor) -> Tensor:
    """`[heads, sides, nodes]`"""
    return torch.bmm(vectors.transpose(0, 1), values.permute(1, 2, 0))


def _block_diagonal(vectors: Tensor) -> Tensor:
    """`[sides * heads, heads * features]`"""
    return torch.diag_embed(vectors.mT, dim1=1, dim2=2).flatten(2).flatten(0, 1)


class _InOnePass(torch.autograd.Function):
    """One matmul for all heads, as a CPU would walk the nodes once for each.

    The zeros of its matrix would carry one head's NaN or infinity to the others, so it serves finite numbers only.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, vectors: Tensor) -> Tensor:
        ctx.save_for_backward(values, vectors)
        scores = values.flatten(1) @ _block_diagonal(vectors).T
        if math.isfinite(scores.sum()):
            return scores.unflatten(1, vectors.shape[:2])
        return _head_by_head(values, vectors).permute(2, 1, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        values, vectors = ctx.saved_tensors
        sides, heads, features = vectors.shape
        rows = grad.reshape(-1, sides * heads)
        of_values = None
        of_vectors = None
        if ctx.needs_input_grad[0] and is_readable(grad) and math.isfinite(rows.detach().sum()):
            of_values = (rows @ _block_diagonal(vectors)).view(values.shape)
        elif ctx.needs_input_grad[0]:
            of_values = (grad.unsqueeze(-1) * vectors).sum(1)
        if ctx.needs_input_grad[1]:
            of_vectors = (rows.T @ values.flatten(1)).view(sides, heads, heads, features).diagonal(0, 1, 2).mT
        return of_values, of_vectors
