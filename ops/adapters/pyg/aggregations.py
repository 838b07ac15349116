"""PyG's aggregations: of messages that are known by their form, and of rows through a `Route` or a `ptr`."""

# mypy: disable-error-code="misc"

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch_geometric
from torch import Tensor
from torch_geometric import nn

from ..._core.dtypes import FLOATS, INDICES
from ..._torch_private.dispatcher import in_forward_mode, is_jit_tracing
from ...graphs.edges import Edges
from ...segments.reduce import segment_reduce
from . import messages, sizes
from .deferred import is_deferred
from .graphs import route_of
from .memory import plain
from .messages import Message
from .reports import PYG, ROUTED, note

_NAMES = {
    nn.SumAggregation: "sum",
    nn.MeanAggregation: "mean",
    nn.MaxAggregation: "max",
    nn.MinAggregation: "min",
    nn.MulAggregation: "mul",
    nn.VarAggregation: "var",
    nn.StdAggregation: "std",
}
_BY_CLASS_NAME = {aggregation.__name__: name for aggregation, name in _NAMES.items()}
_OF_EMPTY: dict[str, Any] = {"sum": {}, "mean": {"initial": 0}, "max": {"empty": 0}, "min": {"empty": 0}, "mul": {}}
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_LEAST_VARIANCE = 1e-5  # PyG takes a smaller one for 0.

OF_THE_OP = ("sum", "mean", "max", "min")  # The reductions of `gather_reduce` itself.
TRACED = "under `torch.jit.trace` or in forward mode"


def keeps_pygs_path() -> bool:
    """That tracer would keep the number of nodes for all graphs, and our ops have no forward-mode derivatives."""
    return bool(is_jit_tracing()) or in_forward_mode()


def is_dense(value: Any, dtypes: tuple[torch.dtype, ...], ndim: int | None = None) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.dtype not in dtypes:
        return False
    return ndim is None or value.ndim == ndim


def is_hooked(module: Any) -> bool:
    return any(getattr(module, name) for name in _MODULE_HOOKS) or "forward" in vars(module)


def _class_of(module: Any) -> type:
    return getattr(module, "_original", type(module))


def name_of(module: Any) -> str | None:
    """Of one of PyG's plain aggregations that nobody watches."""
    name = _NAMES.get(_class_of(module))
    if name is None or is_hooked(module):
        return None
    if name == "std":
        return name if name_of(module.var_aggr) else None
    return None if name == "var" and module.semi_grad else name


def _statistics(names: list[str], reduce: Callable[[str, bool], Tensor]) -> list[Tensor]:
    """`reduce(name, squares)` reduces the rows or their squares. All variances share their two means."""
    results: dict[str, Tensor] = {}
    if "var" in names or "std" in names:
        results["mean"] = reduce("mean", False)
        results["var"] = reduce("mean", True) - results["mean"] * results["mean"]
    if "std" in names:
        deviation = results["var"].clamp(min=_LEAST_VARIANCE).sqrt()
        results["std"] = deviation.masked_fill(deviation <= math.sqrt(_LEAST_VARIANCE), 0)
    return [results[name] if name in results else reduce(name, False) for name in names]


# Of a form


def _parts(module: Any) -> list[Any]:
    return list(module.aggrs) if _class_of(module) is nn.MultiAggregation and not is_hooked(module) else [module]


def can_fuse(module: Any, can_square: bool = True) -> bool:
    fusable = (*OF_THE_OP, "var", "std") if can_square else OF_THE_OP
    return all(name_of(part) in fusable for part in _parts(module))


def fused(module: Any, message: Message, edges: Edges, is_private: bool = False) -> Tensor:
    """What an aggregation that `can_fuse` gives for these messages."""
    parts = _parts(module)
    reduce = functools.partial(messages.reduce, message, edges, is_private=is_private)
    results = _statistics([str(name_of(part)) for part in parts], reduce)
    return results[0] if parts[0] is module else module.combine(results)


# Of rows


def _obstacle(x: Tensor, index: Any, ptr: Any, dim_size: Any, dim: int, spared: int = 0) -> str | None:
    """Why the rows are left to PyG. Without an index nothing is sorted, so any size pays."""
    if index is not None and not sizes.pays(index, x.numel() // max(x.size(dim), 1), spared):
        return sizes.TOO_SMALL
    if not is_dense(x, FLOATS):
        return "its rows are not dense floats"
    if ptr is not None and not is_dense(ptr, INDICES, 1):
        return "its `ptr` is no vector of int32 or int64"
    if ptr is None and not (is_dense(index, INDICES, 1) and index.size(0) == x.size(dim) and dim_size is not None):
        return "its index is no vector of int32 or int64 with an id for each row"
    return TRACED if keeps_pygs_path() else None


def _reduced(module: Any, x: Tensor, index: Any, ptr: Any, dim_size: int, dim: int, name: str) -> Tensor:
    reduction = "prod" if name == "mul" else name
    if ptr is None:
        note(module, ROUTED, "a `segment_reduce` through a `Route`")
        return segment_reduce(x, reduction, route=route_of(index, dim_size), axis=dim, **_OF_EMPTY[name])
    note(module, ROUTED, "a `segment_reduce` by its `ptr`")
    offsets = plain(ptr).expand(*x.shape[: dim % x.ndim], -1) if dim % x.ndim else plain(ptr)
    result = segment_reduce(x, reduction, offsets=offsets, axis=dim, unsafe=True, **_OF_EMPTY[name])
    is_by_ptr = index is None or getattr(module, "_deterministic", False)
    if name in ("max", "min") and is_by_ptr and not torch_geometric.typing.WITH_TORCH_SCATTER:
        return result.masked_fill(result.isinf(), 0)  # As PyG's `segment` does.
    return result


class Routed:
    """For any aggregation that is written with `Aggregation.reduce`."""

    def reduce(
        self: Any,
        x: Tensor,
        index: Any = None,
        ptr: Any = None,
        dim_size: Any = None,
        dim: int = -2,
        reduce: str = "sum",
    ) -> Tensor:
        if is_deferred(x) and index is not None and reduce in ("sum", "mean"):  # PyG's `scatter` keeps it so.
            return super().reduce(x, index, None, dim_size, dim, reduce)
        spared = -sizes.PLAIN_SUM if reduce in ("sum", "mean") else 0
        obstacle = _obstacle(x, index, ptr, dim_size, dim, spared) if reduce in _OF_EMPTY else f"it takes `{reduce}`"
        if obstacle is not None:
            note(self, PYG, obstacle)
            return super().reduce(x, index, ptr, dim_size, dim, reduce)
        return _reduced(self, x, index, ptr, dim_size, dim, reduce)


class Listed:
    """For the `FusedAggregation` that a list of aggregations leaves its plain ones to."""

    def forward(
        self: Any, x: Tensor, index: Any = None, ptr: Any = None, dim_size: Any = None, dim: int = -2
    ) -> list[Tensor]:
        is_usual = index is not None and x.ndim == 2 and dim in (0, -2)
        obstacle = _obstacle(x, index, ptr, dim_size, dim) if is_usual else "its rows are no matrix with an index"
        if obstacle is not None:
            note(self, PYG, obstacle)
            return super().forward(x, index, ptr, dim_size, dim)

        def reduce(name: str, squares: bool) -> Tensor:
            rows = (x.detach() if self.semi_grad else x).square() if squares else x
            return _reduced(self, rows, index, ptr, dim_size, dim, name)

        return _statistics([_BY_CLASS_NAME[name] for name in self.aggr_names], reduce)
