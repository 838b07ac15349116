"""How attention runs on DTensors."""

from collections.abc import Iterator

from torch import Tensor
from torch.distributed.tensor import Shard

from .._core.sharded_call import Call, Rule, Split
from .._torch_private.symbolic import holds
from ..quantized import formats


def _attention_splits(call: Call) -> Iterator[Split]:
    """By sequences, or by the heads of the cache together with those that share them."""
    query, shared = call["query"], call["keys" if "keys" in call.args else "key_data"]
    tensors = [name for name, arg in call.args.items() if isinstance(arg, Tensor)]
    for dim in (0, 1) if query.ndim == shared.ndim == 4 and holds(query.size(1) >= shared.size(1) > 0) else ():
        inputs = {name: Shard(dim) for name in tensors if dim == 0 or name != "lengths"}
        grains = [(query.size(1), query.size(1) // shared.size(1))] * dim
        for side in ("key", "value") if "key_data" in call.args else ():
            if (block := call[f"{side}_blocks"][dim]) == formats.WHOLE:
                inputs = {
                    name: one for name, one in inputs.items() if name not in (f"{side}_scale", f"{side}_zero_point")
                }
            else:
                grains.append((shared.size(dim), block))
        if dim == 0 or holds(shared.size(1) > 1):  # One head would stay on one rank, while its queries are spread.
            yield Split(f"dim {dim}", inputs, (Shard(dim),) * 4, grains)


ATTENTION = Rule(_attention_splits, heavy=("key_data", "value_data"))
ATTENTION_BACKWARD = Rule(_attention_splits, heavy=("keys", "values"))
