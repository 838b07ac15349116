"""How the ops on graphs run on DTensors. They split by heads or features, and every rank has the whole graph."""

import functools
from collections.abc import Iterator, Sequence

from torch.distributed.tensor import Partial, Shard

from .._core.sharded_call import Call, Rule, Split
from .calls import head_dims
from .gat import OF_EDGES, SCORES
from .gather import sddmm_heads

_OF_NODES = ("data", "source_data", "target_data", "grad", "output", "ties")


def _splits(call: Call, heads: int, sums_features: bool) -> Iterator[Split]:
    """`heads` counts dimensions. A sum over split features is left partial."""
    names = [name for name in _OF_NODES if name in call.args]
    for dim in range(1, min(call[name].ndim for name in names)):
        inputs = dict.fromkeys([*names, "weights"] if dim <= heads else names, Shard(dim))
        yield Split("independent", inputs, (Partial() if sums_features and dim > heads else Shard(dim),) * 2)


def _spmm_splits(call: Call) -> Iterator[Split]:
    return _splits(call, 0 if call["weights"] is None else head_dims(call["weights"], call["data"].ndim), False)


def _sddmm_splits(call: Call) -> Iterator[Split]:
    return _splits(call, sddmm_heads(call["heads"], call["source_data"].ndim), True)


def _extremum_backward_splits(call: Call) -> Iterator[Split]:
    return _splits(call, 0 if call["weights"] is None else call["weights"].ndim - 1, call["of_weights"])


def _by_heads(names: Sequence[str], call: Call) -> Iterator[Split]:
    for dim in range(1, call[names[0]].ndim):
        yield Split("independent", dict.fromkeys(names, Shard(dim)), (Shard(dim),) * 3)


GAT_WEIGHTS = Rule(functools.partial(_by_heads, SCORES))
GAT_WEIGHTS_BACKWARD = Rule(functools.partial(_by_heads, OF_EDGES))
SPMM = Rule(_spmm_splits, heavy=_OF_NODES)
SDDMM = Rule(_sddmm_splits, heavy=_OF_NODES)
EXTREMUM_BACKWARD = Rule(_extremum_backward_splits, heavy=_OF_NODES)
GATHERED = Rule()  # A sort needs all edges.
