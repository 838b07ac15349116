"""How the quantized ops run on DTensors: a dimension along which nothing moves may be sharded.

The shards of codes, bytes, scales and results are each cut by their own size, so a split lists as its grains what has
to be cut at the same offsets.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import Partial, Replicate, Shard

from .._core.sharded_call import Call, Rule, Split
from .._torch_private.symbolic import holds
from .formats import FORMATS, WHOLE, block_count, code_shape
from .gradients import coarser_blocks
from .slices import owners_of_blocks

Grains = list[tuple[int, int]]

_PARTS = ("data", "scale", "zero_point")


def _packing(call: Call) -> int:
    return call["packing"] if "packing" in call.args else FORMATS[call["format"]].packing


def _bytes(shape: Sequence[int], dim: int, packing: int) -> Grains:
    """The grain that shards codes where their bytes are sharded."""
    return [(shape[dim], packing)] if packing > 1 and dim == len(shape) - 1 else []


def _own_padding(call: Call, name: str, data: Tensor, padding: int) -> int:
    """Only the rank with the last byte of a row has empty slots."""
    if _packing(call) == 1 or Shard(data.ndim - 1) not in call.placements(name):
        return padding
    first, length = call.span(name, data.ndim - 1)
    return padding if length > 0 and first + length == data.size(-1) else 0


def _with_own_padding(call: Call, **replaced: Any) -> Any:
    return call.run(padding=_own_padding(call, "data", call["data"], call["padding"]), output_size=None, **replaced)


def _shape(call: Call) -> tuple[int, ...]:
    """That of the source's codes, once the declaration has checked the whole call."""
    call.declared()
    return code_shape(call["data"].shape, _packing(call), call["padding"])


def _unmoved(call: Call, shape: Sequence[int]) -> Iterator[tuple[int, int, Grains]]:
    """The dimensions along which a shard of the result comes from the same shard of the source.

    Each comes with its number in the result. Interleaving keeps slices on their rank if the shards are even.
    """
    repeats = call.args.get("repeats")
    if isinstance(repeats, list):
        new_dims = len(repeats) - len(shape)
        yield from ((dim, new_dims + dim, []) for dim in range(len(shape)) if holds(repeats[new_dims + dim] == 1))
        return
    moved = [call["dim"] % len(shape)] if "dim" in call.args else call.args.get("dims", [])
    repacked = None  # The dimension whose codes change their bytes.
    if _packing(call) > 1 and (len(shape) - 1 in moved or "step" in call.args):
        repacked = len(shape) - 1 - call.args.get("drops_last", False)
    for dim, size in enumerate(shape):
        if dim == repacked:
            continue
        if dim not in moved:
            yield dim, dim, []
        elif repeats is not None and holds(repeats > 0):
            yield dim, dim, [(size * repeats, repeats)]


def _has_blocks(call: Call, dim: int) -> bool:
    return call["block_shape"][dim] != WHOLE and not holds(call["scale"].size(dim) == 1)


def _cuts_codes_alone(call: Call, dim: int) -> bool:
    return bool(call.mesh_dims(f"dim {dim} of the codes"))


# Copies. Where only the codes are sharded, a rank's scales are not those of its codes. It then makes two calls: one for
# its codes under a single scale, and one for the scales with a stand-in code for each block.


def _copy_splits(call: Call) -> Iterator[Split]:
    shape = _shape(call)
    for dim, result, grains in _unmoved(call, shape):
        yield Split(f"dim {dim} of the codes", {"data": Shard(dim)}, (Replicate(), Replicate(), Shard(result)), grains)
        if _has_blocks(call, dim):
            grains = [*grains, *_bytes(shape, dim, _packing(call)), (shape[dim], call["block_shape"][dim])]
            yield Split(f"dim {dim}", dict.fromkeys(_PARTS, Shard(dim)), (Shard(result),) * 3, grains)


def _unit_scale(data: Tensor) -> Tensor:
    return data.new_ones([1] * data.ndim, dtype=torch.float32)


def _stand_in_codes(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_zeros((), dtype=torch.int8).expand(shape)


def _copy(call: Call) -> tuple[Any, ...]:
    shape = list(_shape(call))
    if not any(_cuts_codes_alone(call, dim) for dim in range(len(shape))):
        return _with_own_padding(call)
    data = call.local("data")
    blocks = list(call["block_shape"])
    result_blocks = list(call["result_blocks"])
    one_block = {"block_shape": [WHOLE] * len(blocks), "result_blocks": [WHOLE] * len(result_blocks)}
    _, _, codes = _with_own_padding(call, data=data, scale=_unit_scale(data), zero_point=None, **one_block)
    scale = call.local("scale")
    for dim, result, _ in list(_unmoved(call, shape)):
        if result_blocks[result] != WHOLE:
            result_blocks[result] //= blocks[dim]
        blocks[dim] = min(blocks[dim], 1)
        shape[dim] = scale.size(dim)
    stand_in = {"data": _stand_in_codes(data, shape), "padding": 0, "format": "int8", "output_size": None}
    return *call.run(**stand_in, scale=scale, block_shape=blocks, result_blocks=result_blocks)[:2], codes


def _cat_splits(call: Call) -> Iterator[Split]:
    declared = call.declared()
    for dim, block in enumerate(declared.blocks):
        if dim == declared.dim:
            continue
        yield Split(f"dim {dim} of the codes", {"data": Shard(dim)}, (Replicate(), Replicate(), Shard(dim)))
        if block != WHOLE and all(part.block_shape[dim] == block for part in declared.parts):
            grains = [*_bytes(declared.joined, dim, _packing(call)), (declared.joined[dim], block)]
            inputs = dict.fromkeys(("data", "scales", "zero_points"), Shard(dim))
            yield Split(f"dim {dim}", inputs, (Shard(dim),) * 3, grains)


def _cat(call: Call) -> tuple[Any, ...]:
    declared = call.declared()
    ndim = len(declared.joined)
    paddings = [_own_padding(call, "data", call["data"][0], padding) for padding in call["paddings"]]
    if not any(_cuts_codes_alone(call, dim) for dim in range(ndim)):
        return call.run(paddings=paddings)
    data = call.local("data")
    one_scale = {"scales": [_unit_scale(data[0])] * len(data), "zero_points": [], "with_zero_points": []}
    one_block = {"block_shapes": [WHOLE] * ndim * len(data), "result_blocks": [WHOLE] * ndim}
    _, _, codes = call.run(data=data, paddings=paddings, **one_scale, **one_block)
    scales = call.local("scales")
    units = [1 if dim == declared.dim else block for dim, block in enumerate(declared.blocks)]  # Codes to a stand-in.
    stand_ins = []
    blocks = []
    for part, scale in zip(declared.parts, scales, strict=True):
        sizes = zip(part.shape, scale.shape, part.block_shape, units, strict=True)
        shape = [count if block == unit else block_count(size, unit) for size, count, block, unit in sizes]
        stand_ins.append(_stand_in_codes(data[0], shape))
        blocks += coarser_blocks(units, part.block_shape)
    result_blocks = [block if dim == declared.dim else 1 for dim, block in enumerate(declared.blocks)]
    replaced = {"data": stand_ins, "paddings": [0] * len(data), "format": "int8", "block_shapes": blocks}
    return *call.run(**replaced, scales=scales, result_blocks=result_blocks)[:2], codes


def _unfold_splits(call: Call) -> Iterator[Split]:
    for dim, result, _ in _unmoved(call, _shape(call)):
        yield Split(f"dim {dim}", {"data": Shard(dim)}, (Shard(result),))


# Dequantization


def _dequantize_splits(call: Call) -> Iterator[Split]:
    shape = _shape(call)
    for dim, result, grains in _unmoved(call, shape):
        grains = [*grains, *_bytes(shape, dim, _packing(call))]
        if _has_blocks(call, dim):
            inputs = dict.fromkeys(_PARTS, Shard(dim))
            yield Split(f"dim {dim}", inputs, (Shard(result),), [*grains, (shape[dim], call["block_shape"][dim])])
        yield Split(f"dim {dim} of the codes", {"data": Shard(dim)}, (Shard(result),), grains)


def _dequantize(call: Call) -> Tensor:
    """Where only the codes are sharded, a rank cuts out its own scales, in blocks so small that one starts there."""
    data = call["data"]
    packing = _packing(call)
    padding = _own_padding(call, "data", data, call["padding"])
    parts = {name: call.local(name) for name in ("scale", "zero_point") if call[name] is not None}
    blocks = list(call["block_shape"])
    for dim, block in enumerate(call["block_shape"]):
        if not _cuts_codes_alone(call, dim):
            continue
        if not _has_blocks(call, dim):
            blocks[dim] = WHOLE
            continue
        first, length = call.span("data", dim)
        if dim == data.ndim - 1 and packing > 1:
            first = first * packing
            length = length * packing - padding
        blocks[dim] = math.gcd(block, first) if isinstance(first, int) else 1
        owners = owners_of_blocks(first, length, block, blocks[dim], parts["scale"].device)
        parts = {name: part.index_select(dim, owners) for name, part in parts.items()}
    return call.run(**parts, block_shape=blocks, padding=padding, output_size=None)


# Making and reading codes


def _quantize_splits(call: Call) -> Iterator[Split]:
    shape = call["x"].shape
    for dim, (size, block) in enumerate(zip(shape, call["block_shape"], strict=False)):
        if block > 0:
            grains = [(size, block), *_bytes(shape, dim, _packing(call))]
            yield Split(f"dim {dim}", {"x": Shard(dim)}, (Shard(dim),) * 3, grains)


def _write_splits(call: Call) -> Iterator[Split]:
    for split in _quantize_splits(call):
        if (placement := split.inputs["x"]) != Shard(call["dim"] % call["x"].ndim):
            yield split._replace(inputs=dict.fromkeys((*_PARTS, "x"), placement), outputs=())


def _write(call: Call) -> None:
    """A part of `q` that had to move would be written as a copy."""
    for name in _PARTS:
        placements = getattr(call[name], "placements", None)
        if call[name] is not None and (placements is None or list(placements) != call.placements(name)):
            raise RuntimeError(
                f"quantize_into: {name} is placed as {placements}, expected all parts of q alike: replicated, or "
                f"sharded between blocks along another dimension than {call['dim']}"
            )
    call.run(padding=_own_padding(call, "data", call["data"], call["padding"]))


def _pack_splits(call: Call) -> Iterator[Split]:
    shape = call["codes"].shape
    for dim in range(len(shape)):
        yield Split(f"dim {dim}", {"codes": Shard(dim)}, (Shard(dim),), _bytes(shape, dim, call["packing"]))


def _unpack_splits(call: Call) -> Iterator[Split]:
    shape = code_shape(call["data"].shape, call["packing"], call["padding"])
    for dim in range(len(shape)):
        yield Split(f"dim {dim}", {"data": Shard(dim)}, (Shard(dim),), _bytes(shape, dim, call["packing"]))


# The sums of the backward


def _sum_splits(call: Call) -> Iterator[Split]:
    values = call["values"]
    yield Split("terms", {"values": Partial()}, (Partial(),))
    for dim in range(values.ndim):
        if dim != call["dim"] % values.ndim:
            yield Split(f"dim {dim}", {"values": Shard(dim)}, (Shard(dim),))
        elif "block" in call.args:
            yield Split(f"dim {dim}", {"values": Shard(dim)}, (Shard(dim),), [(values.size(dim), call["block"])])
            yield Split("within blocks", {"values": Shard(dim)}, (Partial(),))


def _block_sum(call: Call) -> Tensor:
    """Where a block lies on several ranks, each sums its own values at their offset among all blocks."""
    if not call.mesh_dims("within blocks"):
        return call.run()
    values = call["values"]
    block = call["block"]
    dim = call["dim"] % values.ndim
    first, _ = call.span("values", dim)
    later_dims = (0, 0) * (values.ndim - 1 - dim)
    sums = call.run(values=F.pad(call.local("values"), (*later_dims, first % block, 0)))
    blocks_after = block_count(values.size(dim), block) - first // block - sums.size(dim)
    return F.pad(sums, (*later_dims, first // block, blocks_after))


UNFOLD = Rule(_unfold_splits, _with_own_padding)
COPY = Rule(_copy_splits, _copy)
CAT = Rule(_cat_splits, _cat)
DEQUANTIZE = Rule(_dequantize_splits, _dequantize)
QUANTIZE = Rule(_quantize_splits)
QUANTIZE_INTO = Rule(_write_splits, _write, _PARTS)
PACK = Rule(_pack_splits)
UNPACK = Rule(_unpack_splits, _with_own_padding)
BLOCK_SUM = Rule(_sum_splits, _block_sum)
INDEX_SUM = Rule(_sum_splits)
GATHERED = Rule()  # Each position of an index depends on all the counts before it.
