import torch

import ops
from tests.support.calls import Call


def lengths(size):
    return torch.arange(size) % 4


def offsets(size):
    return torch.arange(size + 1) * 2 + (size > 0)  # Leaves out the first row and the last two.


def by_lengths(size):
    return torch.randn(int(lengths(size).sum()), 3), lengths(size)


def by_offsets(size):
    return torch.randn(2 * size + 3 * (size > 0), 3), offsets(size)


def by_indices(size):
    return by_lengths(size)[0], torch.repeat_interleave(lengths(size))


def batched(size):
    return torch.randn(2, int(lengths(size).sum())), torch.stack([lengths(size), lengths(size).flip(0)])


def for_backward(size):
    return torch.randn(size, 3), *by_offsets(size)


def backward(grad, data, offsets):
    output = ops.segment_reduce(data.detach(), "min", offsets=offsets)
    return ops.segment_reduce_backward(grad, output, data, "min", offsets=offsets)


def ids(size):
    """In no order, and some of them −1."""
    return torch.arange(2 * size) * 7 % (size + 1) - 1


def by_ids(size):
    return torch.randn(2 * size, 3), ids(size)


def routed(data, ids):
    route = ops.route(ids, data.shape[0] // 2)
    return ops.segment_reduce(ops.segment_softmax(data, route=route), "max", route=route, empty=0)


CALLS = [
    Call("segment_softmax-segment_reduce-routed", routed, by_ids),
    Call("segment_reduce-sum", lambda data, lengths: ops.segment_reduce(data, "sum", lengths=lengths), by_lengths),
    Call("segment_reduce-max", lambda data, offsets: ops.segment_reduce(data, "max", offsets=offsets), by_offsets),
    Call(
        "segment_reduce-prod",
        lambda data, indices: ops.segment_reduce(data, "prod", indices=indices, num_segments=data.shape[0] + 1),
        by_indices,
    ),
    Call(
        "segment_reduce-mean",
        lambda data, lengths: ops.segment_reduce(data, "mean", lengths=lengths, axis=-1, initial=0.5),
        batched,
    ),
    Call("segment_reduce_backward", backward, for_backward),
    Call(
        "segment_expand",
        lambda values, offsets: ops.segment_expand(values, offsets=offsets, size=2 * values.shape[0] + 3),
        lambda size: (torch.randn(size, 3), offsets(size)),
    ),
    Call("segment_softmax", lambda data, lengths: ops.segment_softmax(data, lengths=lengths), by_lengths),
    Call("segment_log_softmax", lambda data, offsets: ops.segment_log_softmax(data, offsets=offsets), by_offsets),
    Call("segment_logsumexp", lambda data, lengths: ops.segment_logsumexp(data, lengths=lengths, axis=1), batched),
]
