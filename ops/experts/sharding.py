"""How `switch_linear` runs on DTensors."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Shard

from .._core.sharded_call import WHOLE, Call, Rule, Split

_OPERANDS = ("x", "weight", "bias", "gates")


def _splits(call: Call) -> Iterator[Split]:
    has_choices = call["index"].ndim == 2 and call["gates"] is None
    rows = dict.fromkeys(("x", "gates", "index") if call["index"].ndim else ("x",), Shard(0))
    yield Split("rows", rows, (Shard(0),))
    yield Split("out", {"weight": Shard(1), "bias": Shard(1)}, (Shard(2 if has_choices else 1),))
    yield Split("in", {"x": Shard(call["x"].ndim - 1), "weight": Shard(2)}, (Partial(),))
    yield Split("branches", {"weight": Shard(0), "bias": Shard(0)}, (Partial(),))


def _backward_splits(call: Call) -> Iterator[Split]:
    for split in _splits(call):
        (result,) = split.outputs
        inputs = {**split.inputs, "grad": WHOLE if result.is_partial() else result}
        yield Split(split.name, inputs, [_gradient(call, split, bit, name) for bit, name in enumerate(_OPERANDS)])


def _gradient(call: Call, split: Split, bit: int, name: str) -> Placement:
    """That of a shard is a shard. To that of a replicated operand each rank adds the part for its share of the work."""
    if call[name] is None or not call["wanted"] >> bit & 1:
        return WHOLE  # An empty stand-in.
    if (split.name, name) == ("in", "bias"):
        return WHOLE  # It is a sum of `grad`, which every rank has.
    return split.inputs.get(name, Partial())


def _run(call: Call) -> Any:
    replaced = {}
    if call["bias"] is not None and call.mesh_dims("in"):
        bias = call.local("bias")
        replaced["bias"] = bias if call.is_first("in") else torch.zeros_like(bias)
    if call.mesh_dims("branches"):  # Another rank's branch falls out of range, which means none.
        replaced["index"] = call.local("index").long() - call.span("weight", 0)[0]
    return call.run(**replaced)


LINEAR = Rule(_splits, _run, heavy=("weight", "x"))
LINEAR_BACKWARD = Rule(_backward_splits, _run, heavy=("weight", "x"))
GATHERED = Rule()  # The ops of `switch_rows` hold positions, and take whole tensors.
