"""How attention runs on DTensors: sharded by sequences, or by KV heads together with the heads that share them."""

from collections.abc import Iterator

from torch import Tensor
from torch.distributed.tensor import Shard

from .._core.sharded_call import Call, Rule, Split
from .._torch_private.symbolic import holds
from ..quantized.formats import WHOLE


def _splits(call: Call, keys: Tensor) -> Iterator[tuple[int, Split]]:
    query = call["query"]
    if not (query.ndim == keys.ndim == 4 and holds(query.size(1) >= keys.size(1) > 0)):
        return
    tensors = [name for name, arg in call.args.items() if isinstance(arg, Tensor)]
    yield 0, Split("sequences", dict.fromkeys(tensors, Shard(0)), (Shard(0),) * 4)
    if holds(keys.size(1) > 1):  # One KV head would stay on one rank, while its queries lie on all.
        inputs = {name: Shard(1) for name in tensors if name != "lengths"}
        yield 1, Split("heads", inputs, (Shard(1),) * 4, [(query.size(1), query.size(1) // keys.size(1))])


def _forward_splits(call: Call) -> Iterator[Split]:
    """Scales that all sequences or heads share stay replicated, and so does a mask that broadcasts over them."""
    keys = call["key_data"]
    mask = call["mask"]
    for dim, split in _splits(call, keys):
        inputs = dict(split.inputs)
        grains = list(split.grains)
        for side in ("key", "value"):
            block = call[f"{side}_blocks"][dim]
            if block == WHOLE:
                inputs.pop(f"{side}_scale")
                inputs.pop(f"{side}_zero_point", None)
            else:
                grains.append((keys.size(dim), block))
        if mask is not None:
            mask_dim = dim + mask.ndim - 4
            if mask_dim < 0 or holds(mask.size(mask_dim) != call["query"].size(dim)):
                inputs.pop("mask")
            else:
                inputs["mask"] = Shard(mask_dim)
        yield split._replace(inputs=inputs, grains=grains)


def _backward_splits(call: Call) -> list[Split]:
    return [split for _, split in _splits(call, call["keys"])]


ATTENTION = Rule(_forward_splits, heavy=("key_data", "value_data"))
ATTENTION_BACKWARD = Rule(_backward_splits, heavy=("keys", "values"))
