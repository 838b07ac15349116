"""`Edges`: a graph, sorted once by target and once by source."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.dtypes import INDICES
from .._core.jit_trace import traced_whole
from .._torch_private.symbolic import holds
from .._torch_private.tensors import pytree
from ..routing.ids import ids_in_range
from ..routing.route import Route, sort
from ..segments import arguments
from ..segments.backends.offsets import MOST_SEGMENTS
from ..segments.bounds import segment_offsets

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
        self.by_target, self.by_source, self._sources, self._targets = sort_edges(
            source, target, num_sources, num_targets
        )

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
        op = "Edges.from_offsets"
        _check_ids(op, "source", source)
        _check_ids(op, "offsets", offsets)
        offsets = segment_offsets(*arguments.bounds(op, source, 0, (None, offsets, None), source.size(0), None, False))
        target = torch.searchsorted(offsets, torch.arange(source.size(0), device=source.device), right=True)
        return Edges(source, target % offsets.size(0) - 1, num_sources, offsets.size(0) - 1)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Edges":
        """The same edges on `device`.

        Example:
            >>> ops.Edges(torch.tensor([0]), torch.tensor([1]), 2, 2).to("meta").by_target.order.device
            device(type='meta')
        """
        return pytree.tree_map(lambda tensor: tensor.to(device=device, non_blocking=non_blocking), self)

    def __repr__(self) -> str:
        sources, targets = (len(side.offsets) - 1 for side in (self.by_source, self.by_target))
        return f"Edges({len(self._sources)} edges, num_sources={sources}, num_targets={targets})"


def _check_ids(op: str, name: str, ids: Any) -> None:
    checks.tensor(op, name, ids, INDICES)
    if ids.ndim != 1:
        raise RuntimeError(f"{op}: {name} must be 1-D, got shape {list(ids.shape)}")


@traced_whole
def sort_edges(source: Tensor, target: Tensor, num_sources: Any, num_targets: Any) -> tuple[Any, ...]:
    op = "Edges"
    _check_ids(op, "source", source)
    _check_ids(op, "target", target)
    checks.same_device(op, "target", target, "source", source)
    if holds(source.size(0) != target.size(0)):
        raise RuntimeError(f"{op}: target must have the {source.size(0)} entries of source, got {target.size(0)}")
    num_sources = arguments.count(op, "num_sources", checks.integer(op, "num_sources", num_sources), MOST_SEGMENTS)
    num_targets = arguments.count(op, "num_targets", checks.integer(op, "num_targets", num_targets), MOST_SEGMENTS)
    source = ids_in_range(source, -1, num_sources, op, "source")
    target = ids_in_range(target, -1, num_targets, op, "target")
    padding = (source | target) >> 63  # All bits, which is −1, where either is negative.
    source, target = source | padding, target | padding
    by_target, by_source = Route(*sort(target, num_targets)), Route(*sort(source, num_sources))
    return by_target, by_source, source.gather(0, by_target.order), target.gather(0, by_source.order)


def graph_of(op: str, edges: Any) -> tuple[Tensor, ...]:
    """The six tensors that the ops take."""
    if not isinstance(edges, Edges):
        raise checks.wrong_type(op, "edges", edges, "Edges")
    by_target, by_source, sources, targets = _flatten(edges)[0]
    return by_target.offsets, by_target.order, sources, by_source.offsets, by_source.order, targets


def _flatten(edges: Edges) -> tuple[list[Any], None]:
    return [getattr(edges, name) for name in _FIELDS], None


def from_parts(parts: Iterable[Any], _: Any = None) -> Edges:
    edges = object.__new__(Edges)
    edges.by_target, edges.by_source, edges._sources, edges._targets = parts
    return edges


Edges.__module__ = "ops"  # The name that files hold.
torch.serialization.add_safe_globals([Edges])
pytree.register_pytree_node(
    Edges,
    _flatten,
    from_parts,
    serialized_type_name="ops.Edges",
    flatten_with_keys_fn=lambda edges: ([(pytree.GetAttrKey(name), getattr(edges, name)) for name in _FIELDS], None),
)
