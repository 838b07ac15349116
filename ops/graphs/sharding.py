"""How the ops on graphs run on DTensors. They split by heads or features, and every rank has the whole graph."""

import functools
from collections.abc import Iterator, Sequence

from torch.distributed.tensor import Partial, Shard

from .._core.sharded_call import Call, Rule, Split
from .calls import head_dims
from .gat import OF_EDGES, SCORES
from .gather import sddmm_heads

_ROWS = ("addend", "data", "source_data", "target_data", "grad", "output", "ties")


def _splits(call: Call, heads: int, results: Sequence[str], of_heads: str = "weights") -> Iterator[Split]:
    """`heads` counts dimensions, and the argument `of_heads` has no others.

    Each result is of `rows`, a `vector`, or of `heads`: a sum over features, which is left partial if they are split.
    """
    names = [name for name in _ROWS if name != of_heads and call.args.get(name) is not None]
    for dim in range(1, min(call[name].ndim for name in names)):
        inputs = dict.fromkeys([*names, of_heads] if dim <= heads else names, Shard(dim))
        placed = {"rows": Shard(dim), "vector": Shard(dim - 1), "heads": Partial() if dim > heads else Shard(dim)}
        yield Split("independent", {**inputs, "vector": placed["vector"]}, [placed[result] for result in results])


def _spmm_splits(results: Sequence[str], call: Call) -> Iterator[Split]:
    return _splits(call, 0 if call["weights"] is None else head_dims(call["weights"], call["data"].ndim), results)


def _sddmm_splits(call: Call) -> Iterator[Split]:
    return _splits(call, sddmm_heads(call["heads"], call["source_data"].ndim), ["heads"])


def _score_splits(results: Sequence[str], call: Call) -> Iterator[Split]:
    return _splits(call, call["source_data"].ndim - 2, results, "grad")


def _by_heads(names: Sequence[str], call: Call) -> Iterator[Split]:
    for dim in range(1, call[names[0]].ndim):
        yield Split("independent", dict.fromkeys(names, Shard(dim)), (Shard(dim),) * 3)


GAT_WEIGHTS = Rule(functools.partial(_by_heads, SCORES))
GAT_WEIGHTS_BACKWARD = Rule(functools.partial(_by_heads, OF_EDGES))
SPMM = Rule(functools.partial(_spmm_splits, ["rows", "rows"]), heavy=_ROWS)
SPMM_BACKWARD = Rule(functools.partial(_spmm_splits, ["rows", "heads", "rows"]), heavy=_ROWS)
SDDMM = Rule(_sddmm_splits, heavy=_ROWS)
SCORE = Rule(functools.partial(_score_splits, ["heads"]), heavy=_ROWS)
SCORE_BACKWARD = Rule(functools.partial(_score_splits, ["rows", "rows", "vector", "rows"]), heavy=_ROWS)
GATHERED = Rule()  # A sort needs all edges.
