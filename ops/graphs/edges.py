"""`Edges`: a graph, sorted once by target and once by source."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.jit_trace import traced_whole
from .._torch_private.tensors import pytree
from ..routing.route import Route
from . import sort

_FIELDS = ("by_target", "by_source", "_sources", "_targets")


class Edges:
    """The edges of a graph, for `gather_reduce` and `edge_dot`. Later edits of the inputs do not reach it.

    Args:
        source, target: int32 or int64 `[edges]`, in any order. A repeated edge counts each time. An edge with −1 at
            either end is padding, and is ignored.
        num_sources, num_targets: How many rows the data of each side has.

    Attributes:
        by_target, by_source: The edges' `Route`s, for the segment ops on data that has a row for each edge.

    Raises:
        IndexError: An id is out of range. On a GPU that is a device-side assertion.
        RuntimeError: The shapes, dtypes or devices do not fit.
        TypeError: An argument has the wrong Python type.

    Example:
        >>> edges = ops.Edges(torch.tensor([0, 2, 1]), torch.tensor([1, 0, 1]), 3, 2)
        >>> edges.by_target.offsets.diff()
        tensor([1, 2])
    """

    by_target: Route
    by_source: Route
    _sources: Tensor  # In the order of `by_target`, so that a kernel reads them as it goes.
    _targets: Tensor  # In that of `by_source`.

    def __init__(self, source: Tensor, target: Tensor, num_sources: int, num_targets: int) -> None:
        fields = sort_edges(source, target, num_sources, num_targets)
        self.by_target, self.by_source, self._sources, self._targets = fields

    @staticmethod
    @traced_whole
    def from_offsets(source: Tensor, offsets: Tensor, num_sources: int) -> "Edges":
        """From CSR rows, or bags: target `t` has the sources `source[offsets[t] : offsets[t + 1]]`.

        The offsets follow the rules of `segment_reduce`. Entries in no bag are padding.

        Raises:
            IndexError: A source is out of range.
            RuntimeError: The offsets fall or reach past `source`, or the shapes, dtypes or devices do not fit.
            TypeError: An argument has the wrong Python type.

        Example:
            >>> bags = ops.Edges.from_offsets(torch.tensor([2, 0, 2]), torch.tensor([0, 1, 3]), 3)
            >>> ops.gather_reduce(torch.tensor([1.0, 2.0, 4.0]), bags, "sum")
            tensor([4., 5.])
        """
        return from_tensors(sort.from_csr(source, offsets, num_sources))

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Edges":
        """The same edges on `device`.

        Example:
            >>> ops.Edges(torch.tensor([0]), torch.tensor([1]), 2, 2).to("meta").by_target.order.device
            device(type='meta')
        """
        return pytree.tree_map(lambda tensor: tensor.to(device=device, non_blocking=non_blocking), self)

    def __repr__(self) -> str:
        sources = len(self.by_source.offsets) - 1
        targets = len(self.by_target.offsets) - 1
        return f"Edges({len(self._sources)} edges, num_sources={sources}, num_targets={targets})"


@traced_whole
def sort_edges(source: Tensor, target: Tensor, num_sources: int, num_targets: int) -> tuple[Any, ...]:
    return _fields(sort.from_ids(source, target, num_sources, num_targets))


def _fields(tensors: Sequence[Tensor]) -> tuple[Route, Route, Tensor, Tensor]:
    return Route(*tensors[:3]), Route(*tensors[3:6]), tensors[6], tensors[7]


def from_tensors(tensors: Sequence[Tensor]) -> Edges:
    """From the results of an op of `sort.py`."""
    return _unflatten(_fields(tensors))


def graph_of(op: str, edges: Edges) -> tuple[Tensor, ...]:
    """The six tensors that the ops take."""
    if not isinstance(edges, Edges):
        raise checks.wrong_type(op, "edges", edges, "Edges")
    by_target = edges.by_target
    by_source = edges.by_source
    return by_target.offsets, by_target.order, edges._sources, by_source.offsets, by_source.order, edges._targets


def _flatten(edges: Edges) -> tuple[list[Any], None]:
    return [getattr(edges, name) for name in _FIELDS], None


def _unflatten(fields: Iterable[Any], _: Any = None) -> Edges:
    edges = object.__new__(Edges)
    edges.by_target, edges.by_source, edges._sources, edges._targets = fields
    return edges


Edges.__module__ = "ops"  # The name that files hold.
torch.serialization.add_safe_globals([Edges])
pytree.register_pytree_node(
    Edges,
    _flatten,
    _unflatten,
    serialized_type_name="ops.Edges",
    flatten_with_keys_fn=lambda edges: ([(pytree.GetAttrKey(name), getattr(edges, name)) for name in _FIELDS], None),
)
