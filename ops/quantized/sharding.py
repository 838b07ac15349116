"""How the quantized ops run on DTensors: a dimension along which nothing moves may be sharded.

The shards of codes, bytes, scales and results are each cut by their own size, so a split lists as its grains what has
to be cut at the same places.
"""

import math
from collections.abc import Iterator, Sequence

import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import Partial, Shard

from .._core.sharded_call import Call, Rule, Split
from .._torch_private.symbolic import holds
from . import blocks, formats
from .formats import FORMATS, block_count, code_shape
from .parts import Scales

Grains = list[tuple[int, int]]

_WRITTEN = ("data", "scale", "zero_point")


def _packing(call: Call) -> int:
    return call["packing"] if "packing" in call.args else FORMATS[call["format"]].packing


def _bytes(shape: Sequence[int], dim: int, packing: int) -> Grains:
    """The grain that shards codes where their bytes are sharded."""
    return [(shape[dim], packing)] if packing > 1 and dim == len(shape) - 1 else []


def _own_padding(call: Call, name: str, data: Tensor, padding: int) -> int:
    """Only the rank with the last byte of a row has empty places."""
    if _packing(call) == 1 or Shard(data.ndim - 1) not in call.placements(name):
        return padding
    first, length = call.span(name, data.ndim - 1)
    return padding if length > 0 and first + length == data.size(-1) else 0


def _unmoved(call: Call, shape: Sequence[int]) -> Iterator[tuple[int, int, Grains]]:
    """The dimensions along which a shard of the result comes from the same shard of the source.

    Each comes with its place in the result. Repeating slices in place keeps them on their rank if shards are even.
    """
    repeats, last = call.args.get("repeats"), len(shape) - 1
    for dim, size in enumerate(shape):
        if isinstance(repeats, list):
            new = len(repeats) - len(shape)
            if new >= 0 and holds(repeats[new + dim] == 1):
                yield dim, new + dim, []
        elif dim == last and _packing(call) > 1 and (dim == call["dim"] % len(shape) or "step" in call.args):
            continue  # The codes would be packed anew.
        elif dim != call["dim"] % len(shape):
            yield dim, dim, []
        elif repeats is not None and holds(repeats > 0):
            yield dim, dim, [(size * repeats, repeats)]


# Copies


def _copy_splits(call: Call) -> Iterator[Split]:
    for dim, result, grains in _unmoved(call, call["data"].shape):
        yield Split(f"dim {dim}", {"data": Shard(dim)}, (Shard(result),), grains)


def _copy(call: Call) -> Tensor:
    return call.run(padding=_own_padding(call, "data", call["data"], call["padding"]))


def _cat_splits(call: Call) -> Iterator[Split]:
    ndim = min(part.ndim for part in call["parts"])
    for dim in range(ndim):
        if dim != call["dim"] % ndim:
            yield Split(f"dim {dim}", {"parts": Shard(dim)}, (Shard(dim),))


def _cat(call: Call) -> Tensor:
    return call.run(paddings=[_own_padding(call, "parts", call["parts"][0], padding) for padding in call["paddings"]])


# Dequantization


def _dequantize_splits(call: Call) -> Iterator[Split]:
    shape = code_shape(call["data"], _packing(call), call["padding"])
    for dim, result, grains in _unmoved(call, shape):
        grains, block = grains + _bytes(shape, dim, _packing(call)), call["block_shape"][dim]
        if block != formats.WHOLE and not holds(call["scale"].size(dim) == 1):
            inputs = dict.fromkeys(("data", "scale", "zero_point"), Shard(dim))
            yield Split(f"dim {dim}", inputs, (Shard(result),), [*grains, (shape[dim], block)])
        yield Split(f"dim {dim} of the codes", {"data": Shard(dim)}, (Shard(result),), grains)


def _dequantize(call: Call) -> Tensor:
    data, packing = call["data"], _packing(call)
    shape, padding = code_shape(data, packing, call["padding"]), _own_padding(call, "data", data, call["padding"])
    scales = Scales(call.local("scale"), call.local("zero_point"), tuple(call["block_shape"]))
    for dim in range(data.ndim):
        if call.mesh_dims(f"dim {dim} of the codes"):
            first, length = call.span("data", dim)
            if dim == data.ndim - 1:
                first, length = first * packing, length * packing - padding
            scales = _own_scales(scales, dim, shape[dim], first, length)
    scale, zero_point, block_shape = scales
    return call.run(scale=scale, zero_point=zero_point, block_shape=block_shape, padding=padding)


def _own_scales(scales: Scales, dim: int, size: int, first: int, length: int) -> Scales:
    """From all scales along `dim`, those of the codes from `first` on, in blocks so small that one starts there."""
    if scales.is_uniform(dim):
        return scales.with_block(dim, formats.WHOLE)
    if length == 0:
        return scales.map(lambda part: part.narrow(dim, 0, 0))
    block = math.gcd(scales.block_shape[dim], first) if isinstance(first, int) else 1
    finer = blocks.refine(scales, dim, size, block)
    return finer.map(lambda part: part.narrow(dim, first // block, block_count(length, block)))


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
            yield split._replace(inputs=dict.fromkeys((*_WRITTEN, "x"), placement), outputs=())


def _write(call: Call) -> None:
    """A part of `q` that had to move would be written as a copy."""
    for name in _WRITTEN:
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
    shape = code_shape(call["data"], call["packing"], call["padding"])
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
    """Where a block lies on several ranks, each sums its own values at their place among all blocks."""
    if not call.mesh_dims("within blocks"):
        return call.run()
    values, block = call["values"], call["block"]
    dim = call["dim"] % values.ndim
    first, later_dims = call.span("values", dim)[0], (0, 0) * (values.ndim - 1 - dim)
    sums = call.run(values=F.pad(call.local("values"), (*later_dims, first % block, 0)))
    blocks_after = block_count(values.size(dim), block) - first // block - sums.size(dim)
    return F.pad(sums, (*later_dims, first // block, blocks_after))


COPY = Rule(_copy_splits, _copy)
CAT = Rule(_cat_splits, _cat)
DEQUANTIZE = Rule(_dequantize_splits, _dequantize)
QUANTIZE = Rule(_quantize_splits)
QUANTIZE_INTO = Rule(_write_splits, _write, _WRITTEN)
PACK = Rule(_pack_splits)
UNPACK = Rule(_unpack_splits, _copy)
BLOCK_SUM = Rule(_sum_splits, _block_sum)
INDEX_SUM = Rule(_sum_splits)
GATHERED = Rule()  # Each position of an index depends on all the counts before it.
