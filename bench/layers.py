"""A training step of two PyG layers of each kind: on skewed graphs of two sizes, and on new batches of molecules."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Linear, functional

from ops.adapters.pyg import accelerate

from .case import Case, Contest, Options, can_compile, is_installed, lacking_memory
from .graphs import check_against, memory_note
from .segment_data import skewed_ids

_NODES = 15_000
_EDGES = 200_000
_FEATURES = 64
_HEADS = 8
_RELATIONS = 60
_BOND_TYPES = 4
_MOLECULES = 32
_BATCHES = 4
_CUTOFF = 5.0

_LARGE = f"Two PyG layers, a training step on {_EDGES:,} edges"
_ONE_THREAD = "Two PyG layers on one thread, against torch.compile"
_TENFOLD = f"Two PyG layers, a training step on {10 * _EDGES:,} edges"
_SMALL = f"Two PyG layers, a training step on a new batch of {_MOLECULES} molecules"
_FORCES = "SchNet on forces"
# On the larger graph: about twice the peak of PyG's tensors, as the heap has gaps.
_GIGABYTES = 14
_GIGABYTES_ON_FORCES = 36


class _Batch(NamedTuple):
    x: Tensor
    edge_index: Tensor
    edge_attr: Tensor
    edge_type: Tensor
    positions: Tensor
    labels: Tensor


def _batch(edge_index: Tensor, nodes: int, relations: int, device: torch.device) -> _Batch:
    edges = edge_index.size(1)
    batch = _Batch(
        torch.randn(nodes, _FEATURES),
        edge_index,
        torch.randn(edges, _FEATURES),
        torch.randint(relations, (edges,)),
        torch.randn(nodes, 3),
        torch.randint(_FEATURES, (nodes,)),
    )
    return _Batch(*(each.to(device) for each in batch))


def _skewed(options: Options, scale: int = 1) -> _Batch:
    """Targets have Zipf's degrees, and sources are drawn evenly."""
    nodes = _NODES * options.scale * scale
    edges = _EDGES * options.scale * scale
    target = skewed_ids(edges, nodes)
    return _batch(torch.stack([torch.randint(nodes, (edges,)), target]), nodes, _RELATIONS, options.device)


def _molecules(options: Options) -> _Batch:
    """Each has 15 to 35 atoms, in a chain with two rings, and a bond is an edge in each direction."""
    bonds = []
    first = 0
    for atoms in torch.randint(15, 36, (_MOLECULES,)).tolist():
        bonds += [(first + atom, first + atom + 1) for atom in range(atoms - 1)]
        bonds += [(first, first + 5), (first + 8, first + 13)]
        first += atoms
    edge_index = torch.tensor(bonds).T
    return _batch(torch.cat([edge_index, edge_index.flip(0)], 1), first, _BOND_TYPES, options.device)


class _Stack(torch.nn.Module):
    """Layers with a ReLU between them. `extra` names what else they take from the batch."""

    def __init__(self, layers: list[Any], extra: str | None = None) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(layers)
        self.extra = extra

    def forward(self, batch: _Batch) -> Tensor:
        extras = [getattr(batch, self.extra)] if self.extra else []
        x = batch.x
        for number, layer in enumerate(self.layers):
            x = x.relu() if number else x
            x = layer(x) if isinstance(layer, Linear) else layer(x, batch.edge_index, *extras)
        return functional.cross_entropy(x, batch.labels)


class _Potential(torch.nn.Module):
    """SchNet's two interactions on the given edges, trained on energies, or on forces by a second backward."""

    def __init__(self, on_forces: bool) -> None:
        from torch_geometric.nn.models import schnet

        super().__init__()
        self.smearing = schnet.GaussianSmearing(0, _CUTOFF, 50)
        self.blocks = torch.nn.ModuleList(schnet.InteractionBlock(_FEATURES, 50, _FEATURES, _CUTOFF) for _ in range(2))
        self.on_forces = on_forces

    def forward(self, batch: _Batch) -> Tensor:
        positions = batch.positions.detach().requires_grad_(self.on_forces)
        source, target = batch.edge_index
        distances = (positions[source] - positions[target] + 1e-3).norm(dim=-1)
        attributes = self.smearing(distances)
        x = batch.x
        for block in self.blocks:
            x = x + block(x, batch.edge_index, distances, attributes)
        energy = x.square().mean()
        if not self.on_forces:
            return energy
        return energy + torch.autograd.grad(energy, positions, create_graph=True)[0].square().sum()


def _own_layer() -> Any:
    """The `GCNConv` that PyG's tutorial has a user write."""
    from torch_geometric import nn, utils

    class Own(nn.MessagePassing):
        def __init__(self) -> None:
            super().__init__(aggr="add")
            self.lin = Linear(_FEATURES, _FEATURES)

        def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
            edge_index, _ = utils.add_self_loops(edge_index, num_nodes=x.size(0))
            source, target = edge_index
            factors = utils.degree(target, x.size(0), dtype=x.dtype).pow(-0.5)
            return self.propagate(edge_index, x=self.lin(x), norm=factors[source] * factors[target])

        def message(self, x_j: Tensor, norm: Tensor) -> Tensor:
            return norm.view(-1, 1) * x_j

    return Own()


def _models(relations: int) -> dict[str, Callable[[], torch.nn.Module]]:
    from torch_geometric import nn

    def twice(layer: Callable[[], Any], extra: str | None = None) -> Callable[[], torch.nn.Module]:
        return lambda: _Stack([layer(), layer()], extra)

    def linears() -> list[Any]:
        return [Linear(_FEATURES, _FEATURES) for _ in range(2)]

    def mlp() -> torch.nn.Module:
        first, second = linears()
        return torch.nn.Sequential(first, torch.nn.ReLU(), second)

    size = (_FEATURES, _FEATURES)
    by_head = (_FEATURES, _FEATURES // _HEADS, _HEADS)
    return {
        "a user's own": twice(_own_layer),
        "TAG": twice(lambda: nn.TAGConv(*size)),
        "Cheb": twice(lambda: nn.ChebConv(*size, K=3)),
        "APPNP": lambda: _Stack([*linears(), nn.APPNP(K=10, alpha=0.1)]),
        "GATv2": twice(lambda: nn.GATv2Conv(*by_head)),
        "GINE": twice(lambda: nn.GINEConv(mlp()), "edge_attr"),
        "RGCN": twice(lambda: nn.RGCNConv(*size, relations), "edge_type"),
        "SchNet": lambda: _Potential(on_forces=False),
        _FORCES: lambda: _Potential(on_forces=True),
        "GCN": twice(lambda: nn.GCNConv(*size)),
        "LG": lambda: _Stack([linears()[0], nn.LGConv(), nn.LGConv()]),
        "SAGE": twice(lambda: nn.SAGEConv(*size)),
        "GraphConv": twice(lambda: nn.GraphConv(*size)),
        "GIN": twice(lambda: nn.GINConv(mlp())),
        "GAT": twice(lambda: nn.GATConv(*by_head)),
        "Transformer": twice(lambda: nn.TransformerConv(*by_head)),
        "SAGE with four aggregations": twice(lambda: nn.SAGEConv(*size, aggr=["mean", "max", "min", "std"])),
        "EdgeConv, which is only routed": twice(lambda: nn.EdgeConv(Linear(2 * _FEATURES, _FEATURES))),
    }


def _step(model: Any, batch: _Batch) -> tuple[Tensor, Tensor]:
    """The optimiser is left out, so that each step is the same."""
    loss = model(batch)
    gradients = torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
    return loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def _anew(batch: _Batch) -> _Batch:
    return batch._replace(edge_index=batch.edge_index.clone(), edge_type=batch.edge_type.clone())


def _both(name: str, relations: int, options: Options) -> tuple[Any, Any]:
    theirs = _models(relations)[name]().to(options.device)
    return accelerate(copy.deepcopy(theirs)), theirs


def _compiled_step(theirs: Any, batch: _Batch) -> dict[str, Any]:
    torch.compiler.reset()
    return {"torch.compile of PyG": functools.partial(_step, torch.compile(theirs, dynamic=False), batch)}


def _large(options: Options, name: str, scale: int, compiles: bool) -> Contest:
    batch = _skewed(options, scale)
    ours, theirs = _both(name, _RELATIONS, options)
    expected = []
    note = memory_note(lambda: _step(ours, _anew(batch)), lambda: expected.append(_step(theirs, _anew(batch))))
    peers = {"PyG": functools.partial(_step, theirs, batch)} | (_compiled_step(theirs, batch) if compiles else {})
    return Contest(functools.partial(_step, ours, batch), peers, check_against(expected.pop), note=note)


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _on_one_thread(options: Options, name: str) -> Contest:
    batch = _skewed(options)
    ours, theirs = _both(name, _RELATIONS, options)
    peers = {peer: _one_thread()(step) for peer, step in _compiled_step(theirs, batch).items()}
    check = check_against(lambda: _step(theirs, batch))
    return Contest(_one_thread()(functools.partial(_step, ours, batch)), peers, check)


def _small(options: Options, name: str) -> Contest:
    """A sample is a step on each of several batches, none of which has been seen."""
    batches = [_molecules(options) for _ in range(_BATCHES)]
    ours, theirs = _both(name, _BOND_TYPES, options)

    def steps(model: Any) -> tuple[Tensor, Tensor]:
        return [_step(model, _anew(batch)) for batch in batches][-1]

    peer = functools.partial(steps, theirs)
    return Contest(functools.partial(steps, ours), {"PyG": peer}, check_against(peer), note=f"{_BATCHES} steps")


def cases(options: Options) -> Iterator[Case]:
    names = list(_models(_RELATIONS)) if is_installed("torch_geometric") else []
    compilable = [name for name in names if name != _FORCES and can_compile(options.device)]  # No second backward.
    for name in names:
        yield Case("accelerate", _LARGE, name, functools.partial(_large, options, name, 1, name in compilable))
    for name in compilable if options.device.type == "cpu" else ():
        yield Case("accelerate", _ONE_THREAD, name, functools.partial(_on_one_thread, options, name))
    for name in names:
        build = functools.partial(_large, options, name, 10, compiles=False)
        gigabytes = options.scale * (_GIGABYTES_ON_FORCES if name == _FORCES else _GIGABYTES)
        yield Case("accelerate", _TENFOLD, name, build, lacks=lacking_memory(gigabytes, options.device))
    for name in names:
        yield Case("accelerate", _SMALL, name, functools.partial(_small, options, name))
