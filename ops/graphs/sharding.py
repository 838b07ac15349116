"""How the ops on graphs run on DTensors."""

from collections.abc import Iterator

from torch.distributed.tensor import Partial, Shard

from .._core.sharded_call import Call, Rule, Split

_OF_NODES = ("data", "source_data", "target_data", "grad", "output", "ties")


def _edge_splits(call: Call) -> Iterator[Split]:
    """Along heads or features. A sum over split features is left partial."""
    names, weights = [name for name in _OF_NODES if name in call.args], call.args.get("weights")
    heads = call.args.get("heads", 0 if weights is None else weights.ndim - 1)
    sums_features = "heads" in call.args or call.args.get("of_weights")
    for dim in range(1, min(call[name].ndim for name in names)):
        inputs = dict.fromkeys([*names, "weights"] if dim <= heads else names, Shard(dim))
        yield Split("independent", inputs, (Partial() if sums_features and dim > heads else Shard(dim),) * 2)


EDGES = Rule(_edge_splits, heavy=_OF_NODES)
