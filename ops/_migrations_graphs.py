"""What releases stored of the ops on graphs."""

import torch

from ._migrations import register

_fanout = torch.ops.fanout

register(
    {
        "gather_reduce(Tensor data, Tensor? weights, Tensor offsets, Tensor order, Tensor sources, "
        "Tensor back_offsets, Tensor back_order, Tensor targets, str reduce, Scalar empty) -> Tensor": (
            lambda *args: _fanout.gather_reduce.v3(*args)[0]
        ),
        "gather_reduce_and_ties(Tensor data, Tensor? weights, Tensor offsets, Tensor order, Tensor sources, "
        "Tensor back_offsets, Tensor back_order, Tensor targets, str reduce, Scalar empty) -> (Tensor, Tensor)": (
            lambda *args: _fanout.gather_reduce.v3(*args, True)
        ),
    }
)
