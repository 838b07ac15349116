"""How `switch_linear` runs on DTensors."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Shard

from .._core.sharded_call import WHOLE, Call, Rule, Split
from .._torch_private.symbolic import holds
from ..quantized import formats
from ..routing.route import Route
from .layer import DIFFERENTIABLE

_DIMS = ("experts", "out", "in")  # Of the weight.


def _blocks(call: Call) -> list[int]:
    """Of a quantized weight. A dimension with one scale has it on every rank, whatever its shard of the codes."""
    pairs = zip(call["scale"].shape, call["block_shape"], strict=False)
    return [formats.WHOLE if holds(count == 1) else block for count, block in pairs]


def _of_weight(call: Call, dim: int, others: dict[str, Placement], result: Placement) -> Split:
    """Codes are cut where their bytes and their blocks are."""
    inputs = {"weight": Shard(dim), **others}
    grains = []
    blocks = [] if call["scale"] is None else _blocks(call)
    if call["weight"].ndim == len(blocks) == len(_DIMS):
        packing = formats.FORMATS[call["format"]].packing if dim == 2 else 1
        size = call["weight"].size(dim) * packing - (call["padding"] if dim == 2 else 0)
        grains.append((size, packing))
        if blocks[dim] != formats.WHOLE:
            inputs |= dict.fromkeys(("scale", "zero_point"), Shard(dim))
            grains.append((size, blocks[dim]))
    return Split(_DIMS[dim], inputs, (result,), grains)


def _splits(call: Call) -> Iterator[Split]:
    has_choices = call["index"].ndim == 2 and call["gates"] is None
    rows = dict.fromkeys(("x", "gates", "index") if call["index"].ndim else ("x",), Shard(0))
    yield Split("rows", rows, (Shard(0),))
    yield _of_weight(call, 1, {"bias": Shard(1)}, Shard(2 if has_choices else 1))
    yield _of_weight(call, 2, {"x": Shard(call["x"].ndim - 1)}, Partial())
    yield _of_weight(call, 0, {"bias": Shard(0)}, Partial())


def _backward_splits(call: Call) -> Iterator[Split]:
    for split in _splits(call):
        (result,) = split.outputs
        inputs = {**split.inputs, "grad": WHOLE if result.is_partial() else result}
        gradients = [_gradient(call, split, name) for name in DIFFERENTIABLE]
        yield split._replace(inputs=inputs, outputs=gradients)


def _gradient(call: Call, split: Split, name: str) -> Placement:
    """That of a shard is a shard. To that of a replicated operand each rank adds the part for its own work."""
    if (split.name, name) == ("in", "bias"):
        return WHOLE  # It is a sum of `grad`, which every rank has.
    if name == "weight" and call["transposed"] and split.name in _DIMS[1:]:
        return Shard(2 if split.name == "out" else 1)
    return split.inputs.get(name, Partial())


def _run(call: Call) -> Any:
    replaced: dict[str, Any] = {}
    if call["bias"] is not None and call.mesh_dims("in"):
        bias = call.local("bias")
        replaced["bias"] = bias if call.is_first("in") else torch.zeros_like(bias)
    if call.mesh_dims("experts"):  # Another rank's expert falls out of range, which means none.
        replaced["index"] = call.local("index").long() - call.span("weight", 0)[0]
    if call.mesh_dims("rows", "experts"):  # A route is that of the whole index, so each rank sorts its own.
        replaced |= dict.fromkeys(Route._fields)
    if call["scale"] is not None and call.mesh_dims(*_DIMS):
        capacity = call.span("weight", 2)[1] * formats.FORMATS[call["format"]].packing
        replaced |= {"block_shape": _blocks(call), "padding": capacity - call.span("x", call["x"].ndim - 1)[1]}
    return call.run(**replaced)


LINEAR = Rule(_splits, _run, heavy=("weight", "x"))
LINEAR_BACKWARD = Rule(_backward_splits, _run, heavy=("weight", "x"))
GATHERED = Rule()  # The ops of `switch_rows` hold positions, and take whole tensors.
