"""The ops that sort a graph by target and by source, one for each form that it can be given in.

Each gives the tensors of an `Edges`: the `Route` by target, that by source, the sources in the order of the first, and
the targets in that of the second.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core import checks
from .._core.dtypes import INDICES
from .._core.op import Arguments, Result, define
from .._core.steps import step
from .._torch_private.symbolic import holds
from ..segments.backends.offsets import to_offsets
from ..segments.layout import MOST_SEGMENTS, Bounds
from .backends import Ids, backend


class _Call(NamedTuple):
    rows: int  # The edges, with any self-loops that are added.
    sources: int
    segments: int  # The targets.
    source_dtype: torch.dtype
    target_dtype: torch.dtype
    workload: str = "sort_edges"

    @property
    def results(self) -> list[Result]:
        by_target = (self.rows, self.rows, self.segments + 1)
        by_source = (self.rows, self.rows, self.sources + 1)
        return [Result((size,), torch.int64) for size in (*by_target, *by_source, self.rows, self.rows)]


def _check_ids(op: str, name: str, ids: Tensor) -> None:
    checks.dtype(op, name, ids, INDICES)
    if ids.ndim != 1:
        raise RuntimeError(f"{op}: {name} must be 1-D, got shape {list(ids.shape)}")


def _count(name: str, nodes: int) -> int:
    if holds(nodes < 0) or holds(nodes > MOST_SEGMENTS):
        raise RuntimeError(f"Edges: {name} must lie in [0, {MOST_SEGMENTS}], got {nodes}")
    return nodes


def _plan(device: torch.device, ids: Ids, call: _Call) -> list[Tensor]:
    tensors = backend(device).plan_sort(device, ids, call.rows)
    return [tensors[position] for position in range(len(call.results))]  # A step cannot be unpacked.


# From the two ends of each edge


def _declare_edges(args: Arguments) -> _Call:
    _check_ids("Edges", "source", args.source)
    _check_ids("Edges", "target", args.target)
    checks.same_device("Edges", "target", args.target, "source", args.source)
    edges = args.source.size(0)
    if holds(args.target.size(0) != edges):
        raise RuntimeError(f"Edges: target must have the {edges} entries of source, got {args.target.size(0)}")
    sources = _count("num_sources", args.num_sources)
    return _Call(edges, sources, _count("num_targets", args.num_targets), args.source.dtype, args.target.dtype)


def _plan_edges(args: Arguments, call: _Call) -> list[Tensor]:
    return _plan(args.source.device, Ids(args.source, args.target, call.rows, call.sources, call.segments), call)


from_ids = define(
    "sort_edges(Tensor source, Tensor target, SymInt num_sources, SymInt num_targets) -> Tensor[]",
    declare=_declare_edges,
    plan=_plan_edges,
    sharding="GATHERED",
    function="Edges",
)

# From CSR rows

_CSR = "Edges.from_offsets"


def _declare_csr(args: Arguments) -> _Call:
    _check_ids(_CSR, "source", args.source)
    _check_ids(_CSR, "offsets", args.offsets)
    checks.same_device(_CSR, "offsets", args.offsets, "the data", args.source)
    if holds(args.offsets.size(0) == 0):
        raise RuntimeError(f"{_CSR}: offsets must have at least one entry, got shape [0]")
    sources = _count("num_sources", args.num_sources)
    return _Call(args.source.size(0), sources, args.offsets.size(0) - 1, args.source.dtype, torch.int64)


def _row_of_each(given: Tensor, edges: int) -> Tensor:
    """The CSR row of each edge, or −1."""
    offsets = to_offsets(Bounds("offsets", given.dtype, False, _CSR, "offsets"), True, given, edges, None)
    return torch.searchsorted(offsets, torch.arange(edges, device=given.device), right=True) % len(offsets) - 1


def _plan_csr(args: Arguments, call: _Call) -> list[Tensor]:
    target = step(_row_of_each, args.offsets, call.rows)
    return _plan(args.source.device, Ids(args.source, target, call.rows, call.sources, call.segments), call)


from_csr = define(
    "sort_csr(Tensor source, Tensor offsets, SymInt num_sources) -> Tensor[]",
    declare=_declare_csr,
    plan=_plan_csr,
    sharding="GATHERED",
    function=_CSR,
)

# From PyTorch Geometric's `[2, edges]`. It is here so that an exported model loads without that library.


def declare_edge_index(args: Arguments) -> _Call:
    index = args.index
    checks.dtype("accelerate", "edge_index", index, INDICES)
    if index.ndim != 2 or holds(index.size(0) != 2):
        raise RuntimeError(f"accelerate: edge_index must be [2, edges], got shape {list(index.shape)}")
    edges = index.size(1) + (0 if args.loops is None else _count("loops", args.loops))
    sources = _count("num_sources", args.sources)
    return _Call(edges, sources, _count("num_targets", args.targets), index.dtype, index.dtype)


def _plan_edge_index(args: Arguments, call: _Call) -> list[Tensor]:
    index = args.index
    rows = step(Tensor.unbind, index)
    ids = Ids(
        rows[int(args.flips)], rows[1 - args.flips], index.size(1), call.sources, call.segments, index, args.loops
    )
    return _plan(index.device, ids, call)


from_edge_index = define(
    "sort_edge_index(Tensor index, SymInt sources, SymInt targets, bool flips, SymInt? loops) -> Tensor[]",
    declare=declare_edge_index,
    plan=_plan_edge_index,
    sharding="GATHERED",
    function="accelerate",
    labels={"index": "edge_index"},
)
"""With `flips`, the second row holds the sources. With `loops`, one self-loop for each of so many nodes follows the
edges, whose own become padding: dropping them would make a size depend on values, which costs a GPU a sync."""
