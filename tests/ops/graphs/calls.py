import torch

import ops
from ops.graphs.gat import gat_weights
from tests.ops.segments.calls import ids
from tests.support.calls import Call


def on_edges(size, other):
    return torch.randn(size, 3), torch.randn(other), ids(size), ids(size).flip(0).clamp(max=size - 2)


def gathered(data, weights, source, target):
    edges = ops.Edges(source, target, data.shape[0], data.shape[0] + 1)
    return ops.gather_reduce(data, edges, "max", weights=weights, empty=1)


def attended(data, other, source, target):
    edges = ops.Edges(source, target, data.shape[0], other.shape[0])
    return ops.gather_reduce(data, edges, "mean", weights=ops.edge_dot(data, other, edges))


def gat(source_scores, target_scores, source, target):
    edges = ops.Edges(source, target, source_scores.shape[0], target_scores.shape[0])
    return gat_weights(source_scores, target_scores, None, edges, 0.2)


def with_edge_features(size):
    data, addend, source, target = on_edges(size, (2 * size, 3))
    return data, torch.randn_like(addend), addend, source, target


def rectified(data, weights, addend, source, target):
    edges = ops.Edges(source, target, data.shape[0], data.shape[0] + 1)
    return ops.gather_reduce(data, edges, "sum", weights=weights, addend=addend, activation="relu")


def with_a_vector(size):
    data, other, source, target = on_edges(size, (size + 1, 3))
    return data, other, torch.randn(3), torch.randn(2 * size, 3), source, target


def scored(data, other, vector, addend, source, target):
    edges = ops.Edges(source, target, data.shape[0], other.shape[0])
    return ops.edge_score(data, other, vector, edges, negative_slope=0.25, addend=addend)


CALLS = [
    Call("edge_score", scored, with_a_vector),
    Call("gather_reduce-relu", rectified, with_edge_features),
    Call("gat_weights", gat, lambda size: on_edges(size, (size + 1, 3))),
    Call("gather_reduce-max", gathered, lambda size: on_edges(size, 2 * size)),
    Call("edge_dot-gather_reduce-mean", attended, lambda size: on_edges(size, (size + 1, 3))),
]
