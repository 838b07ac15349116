"""How attention runs on DTensors: sharded by sequences, or by KV heads together with the heads that share them."""

from collections.abc import Iterator

from torch import Tensor
from torch.distributed.tensor import Partial, Shard

from .._core.sharded_call import Call, Rule, Split
from .._torch_private.symbolic import holds
from ..quantized.formats import WHOLE
from .backends.cache import Buffers
from .backward import DIFFERENTIABLE


def _place_mask(call: Call, inputs: dict[str, Shard], dim: int) -> None:
    mask = call["mask"]
    if mask is not None:
        mask_dim = dim + mask.ndim - 4
        if mask_dim < 0 or holds(mask.size(mask_dim) != call["query"].size(dim)):
            inputs.pop("mask")
        else:
            inputs["mask"] = Shard(mask_dim)


def _split(call: Call, dim: int) -> Split:
    """Scales that all sequences or heads share stay replicated, and so does a mask that broadcasts over them."""
    query = call["query"]
    keys = call["key_data"]
    inputs = {name: Shard(dim) for name, arg in call.args.items() if isinstance(arg, Tensor)}
    grains = []
    if dim == 0:
        inputs.pop("sinks", None)
    else:
        inputs.pop("lengths", None)
        if "sinks" in inputs:
            inputs["sinks"] = Shard(0)
        grains.append((query.size(1), query.size(1) // keys.size(1)))
    for side in ("key", "value"):
        block = call[f"{side}_blocks"][dim]
        if block == WHOLE:
            inputs.pop(f"{side}_scale")
            inputs.pop(f"{side}_zero_point", None)
        else:
            grains.append((keys.size(dim), block))
    _place_mask(call, inputs, dim)
    return Split(f"dim {dim}", inputs, (Shard(dim),), grains)


def _splits(call: Call) -> Iterator[Split]:
    query = call["query"]
    keys = call["key_data"]
    if query.ndim == keys.ndim == 4 and holds(query.size(1) >= keys.size(1) > 0):
        yield _split(call, 0)
        if holds(keys.size(1) > 1):  # One KV head would stay on one rank, while its queries lie on all.
            yield _split(call, 1)


def _backward_splits(call: Call) -> Iterator[Split]:
    """Each rank has a term of the gradient of what is replicated."""
    for split in _splits(call):
        yield split._replace(outputs=[split.inputs.get(name, Partial()) for name in DIFFERENTIABLE])


def _cache_splits(call: Call) -> Iterator[Split]:
    query = call["query"]
    recent = call["recent"]
    if query.ndim != 4 or recent.ndim != 4 or not holds(query.size(1) >= recent.size(1) > 0):
        return
    for dim in (0, 1) if holds(recent.size(1) > 1) else (0,):
        inputs = dict.fromkeys(("query", "mask", *Buffers._fields), Shard(dim))
        _place_mask(call, inputs, dim)
        if dim == 0:
            yield Split("dim 0", inputs, (Shard(0),))
        else:
            grains = [(query.size(1), query.size(1) // recent.size(1))]
            yield Split("dim 1", inputs | {"sinks": Shard(0)}, (Shard(2),), grains)


def _write_splits(call: Call) -> Iterator[Split]:
    sharded = ("keys", "values", *Buffers._fields)
    yield Split("dim 0", dict.fromkeys((*sharded, "live"), Shard(0)), ())
    yield Split("dim 1", dict.fromkeys(sharded, Shard(1)), ())


def _write(call: Call) -> None:
    """A buffer that had to move would be written as a copy."""
    for name in Buffers._fields:
        placements = getattr(call[name], "placements", None)
        if placements is None or list(placements) != call.placements(name):
            raise RuntimeError(
                f"cache_write: {name} is placed as {placements}, expected all buffers alike: replicated, or sharded "
                "by sequences or heads"
            )
    call.run()


CACHE_WRITE = Rule(_write_splits, _write, heavy=Buffers._fields)
CACHE_ATTENTION = Rule(_cache_splits, heavy=Buffers._fields)
ATTENTION = Rule(_splits, heavy=("key_data", "value_data"))
ATTENTION_BACKWARD = Rule(_backward_splits, heavy=("key_data", "value_data"))
