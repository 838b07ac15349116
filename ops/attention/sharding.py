"""How attention runs on DTensors: sharded by sequences, or by KV heads together with the heads that share them."""

from collections.abc import Iterator

from torch import Tensor
from torch.distributed.tensor import Partial, Shard

from .._core.sharded_call import Call, Rule, Split
from .._torch_private.symbolic import holds
from ..quantized.formats import WHOLE
from .backward import DIFFERENTIABLE


def _split(call: Call, dim: int) -> Split:
    """Scales that all sequences or heads share stay replicated, and so does a mask that broadcasts over them."""
    query = call["query"]
    keys = call["key_data"]
    mask = call["mask"]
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
    if mask is not None:
        mask_dim = dim + mask.ndim - 4
        if mask_dim < 0 or holds(mask.size(mask_dim) != query.size(dim)):
            inputs.pop("mask")
        else:
            inputs["mask"] = Shard(mask_dim)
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


ATTENTION = Rule(_splits, heavy=("key_data", "value_data"))
ATTENTION_BACKWARD = Rule(_backward_splits, heavy=("key_data", "value_data"))
