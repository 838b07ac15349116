"""Slow loops in float64 that are plainly right."""

import torch


def gather_reduce(data, source, target, num_targets, kind, weights=None, empty=0):
    """Autograd gives its gradient. A product that is compared is rounded to the data's dtype."""
    results = []
    for node in range(num_targets):
        (own,) = ((target == node) & (source >= 0)).nonzero(as_tuple=True)
        rows = data.double()[source[own]]
        if weights is not None:
            rows = rows * weights.double()[own][(..., *[None] * (data.ndim - weights.ndim))]
        if kind in ("max", "min"):
            rounded = rows.detach().to(data.dtype).double()
            rows = rounded + (rows - rows.detach()).nan_to_num(0)
        function = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}[kind]
        results.append(function(rows, 0) if len(own) else rows.new_full(data.shape[1:], empty))
    return torch.stack(results)


def edge_dot(source_data, target_data, source, target):
    dots = (source_data.double()[source] * target_data.double()[target]).sum(-1)
    return dots.masked_fill(((source < 0) | (target < 0)).view(-1, *[1] * (dots.ndim - 1)), 0)
