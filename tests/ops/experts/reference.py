"""Slow and obviously right: one row and one choice at a time, in float64 on the CPU."""

import torch


def wide(tensor):
    if tensor is None:
        return None
    dtype = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().to("cpu", dtype).requires_grad_(tensor.requires_grad)


def route(index, branches):
    keys = [int(key) if 0 <= key < branches else branches for key in index.flatten().tolist()]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    inverse = sorted(range(len(keys)), key=order.__getitem__)
    offsets = [sum(key < branch for key in keys) for branch in range(branches + 1)]
    return tuple(torch.tensor(values, dtype=torch.int64) for values in (order, inverse, offsets))


def dispatch(index, count, apply, zero, gates):
    """`apply(branch, row, choice)` for each entry that has a branch, `zero` for the others; then the gated sum."""
    k = index.shape[1] if index.ndim == 2 else 1
    entries = [
        apply(int(branch), entry // k, entry % k) * (1 if gates is None else gates.flatten()[entry])
        if 0 <= branch < count
        else zero
        for entry, branch in enumerate(index.flatten().tolist())
    ]
    result = torch.stack([zero, *entries])[1:].view(*index.shape, *zero.shape)
    return result.sum(1) if gates is not None and index.ndim == 2 else result


def switch_linear(index, x, weight, bias=None, gates=None):
    def apply(branch, row, choice):
        return weight[branch] @ (x[row, choice] if x.ndim == 3 else x[row]) + (0 if bias is None else bias[branch])

    index = index.expand(len(x)) if index.ndim == 0 else index
    return dispatch(index, len(weight), apply, x.new_zeros(weight.shape[1]), gates)


def switch_rows(index, branches, x, gates=None):
    zero = torch.zeros_like(branches[0](x.new_ones(1, *x.shape[1:]))[0])
    return dispatch(index, len(branches), lambda branch, row, _: branches[branch](x[row, None])[0], zero, gates)


def with_gradients(result, inputs, upstream):
    wanted = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    if not result.requires_grad:
        return [result, *map(torch.zeros_like, wanted)]
    return [result, *torch.autograd.grad(result, wanted, upstream, materialize_grads=True)]


def assert_matches(function, reference, *inputs):
    """Values and gradients agree within a few roundings of the dtype, measured against the largest element."""
    result = function(*inputs)
    upstream = torch.randn(result.shape, dtype=result.dtype).to(result.device)
    exact = [wide(tensor) for tensor in inputs]
    actual = with_gradients(result, inputs, upstream)
    expected = with_gradients(reference(*exact), exact, wide(upstream))
    assert result.dtype == inputs[0].dtype
    for got, wanted in zip(actual, expected, strict=True):
        epsilon = max(torch.finfo(result.dtype).eps, torch.finfo(got.dtype).eps)
        largest = float(wanted.detach().abs().max()) if wanted.numel() else 0
        tolerance = (2 if epsilon > 1e-4 else 16) * epsilon * max(largest, 1)
        torch.testing.assert_close(wide(got), wanted, rtol=0, atol=tolerance)
