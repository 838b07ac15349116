import torch

from ops import compat
from tests.support.calls import Call

from ..segments.calls import by_indices, by_offsets, ids, lengths


def in_any_order(size):
    return torch.randn(2 * size, 3), ids(size) + 1


def with_an_id_for_each_element(size):
    return torch.randn(2, 2 * size, 3), torch.stack([ids(size), ids(size).flip(0), ids(size) // 2], 1)[None] + 1


CALLS = [
    Call(
        "compat-scatter_mean",
        lambda data, ids: compat.scatter_mean(data, ids, 0, dim_size=data.shape[0] + 1),
        in_any_order,
    ),
    Call(
        "compat-scatter_max",
        lambda data, ids: compat.scatter_max(data, ids, 0, dim_size=data.shape[0] + 1),
        in_any_order,
    ),
    Call(
        "compat-scatter_std",
        lambda data, ids: compat.scatter_std(data, ids, 1, dim_size=data.shape[1] + 1),
        with_an_id_for_each_element,
    ),
    Call("compat-segment_max_csr", compat.segment_max_csr, by_offsets),
    Call(
        "compat-segment_coo",
        lambda data, index: compat.segment_coo(data, index, dim_size=data.shape[0] + 1, reduce="mean"),
        by_indices,
    ),
    Call(
        "compat-gather_coo",
        compat.gather_coo,
        lambda size: (torch.randn(size, 3), torch.repeat_interleave(lengths(size))),
    ),
]
