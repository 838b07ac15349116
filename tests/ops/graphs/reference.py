"""Slow loops in float64 that are plainly right."""

import torch


def gather_reduce(data, source, target, num_targets, reduce, weights=None, empty=0, addend=None, activation=None):
    """Autograd gives its gradient. A message that is compared is rounded to the data's dtype."""
    results = []
    for node in range(num_targets):
        (own,) = ((target == node) & (source >= 0)).nonzero(as_tuple=True)
        rows = data.double()[source[own]]
        if weights is not None:
            rows = rows * weights.double()[own][(..., *[None] * (data.ndim - weights.ndim))]
        if addend is not None:
            rows = rows + addend.double()[own]
        if activation == "relu":
            rows = rows.relu()
        if reduce in ("max", "min"):
            rounded = rows.detach().to(data.dtype).double()
            rows = rounded + (rows - rows.detach()).nan_to_num(0)
        function = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}[reduce]
        results.append(function(rows, 0) if len(own) else rows.new_full(data.shape[1:], empty))
    return torch.stack(results)


def edge_dot(source_data, target_data, source, target):
    dots = (source_data.double()[source] * target_data.double()[target]).sum(-1)
    return dots.masked_fill(((source < 0) | (target < 0)).view(-1, *[1] * (dots.ndim - 1)), 0)


def edge_score(source_data, target_data, vector, source, target, negative_slope=0.2, addend=None):
    (own,) = ((source >= 0) & (target >= 0)).nonzero(as_tuple=True)
    sums = source_data.double()[source[own]] + target_data.double()[target[own]]
    if addend is not None:
        sums = sums + addend.double()[own]
    scores = (torch.nn.functional.leaky_relu(sums, negative_slope) * vector.double()).sum(-1)
    return scores.new_zeros(len(source), *scores.shape[1:]).index_copy(0, own, scores)


def gat_weights(source_scores, target_scores, edge_scores, source, target, negative_slope):
    scores = source_scores.double()[source] + target_scores.double()[target] + edge_scores.double()
    weights = torch.zeros_like(scores)
    for node in range(len(target_scores)):
        own = (target == node) & (source >= 0)
        weights[own] = torch.nn.functional.leaky_relu(scores[own], negative_slope).softmax(0)
    return weights


def sorted_edges(source, target, num_sources, num_targets):
    """The tensors of an `Edges` as lists, from lists."""
    pairs = [pair if min(pair) >= 0 else (-1, -1) for pair in zip(source, target, strict=True)]
    routes = []
    neighbours = []
    for side, nodes in ((1, num_targets), (0, num_sources)):
        keys = [nodes if pair[side] < 0 else pair[side] for pair in pairs]
        order = sorted(range(len(pairs)), key=keys.__getitem__)
        inverse = sorted(range(len(pairs)), key=order.__getitem__)
        routes += [order, inverse, [sum(key < node for key in keys) for node in range(nodes + 1)]]
        neighbours.append([pairs[edge][1 - side] for edge in order])
    return routes + neighbours
