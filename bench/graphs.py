"""The benchmark's cases on a skewed graph whose edges are in no order: the ops, and PyTorch Geometric's own models."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import ops
from ops.adapters.pyg import accelerate

from .case import Case, Contest, Implementation, Options, is_gpu, is_installed, not_installed
from .segment_data import skewed_ids

_NODES = 150_000
_EDGES = 1_000_000
_FEATURES = 64
_HEADS = 8
_BATCH_DIVISOR = 20  # A mini-batch is so many times smaller.
_OPS = "Edges in any order, forward + backward"
_STEPS = "A training step of a 2-layer PyG model"


class Graph:
    """Targets have Zipf's degrees, and sources are drawn evenly, so that no cache holds their rows."""

    def __init__(self, options: Options, divisor: int = 1) -> None:
        divisor *= 10 if options.quick else 1
        self.nodes = _NODES * options.scale // divisor
        self.edges = _EDGES * options.scale // divisor
        self.device = options.device
        target = skewed_ids(self.edges, self.nodes)
        self.edge_index = torch.stack([torch.randint(self.nodes, (self.edges,)), target]).to(self.device)
        self.source, self.target = self.edge_index

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device)

    def sorted(self) -> ops.Edges:
        return ops.Edges(self.source, self.target, self.nodes, self.nodes)

    def matrix(self, weights: Tensor) -> Tensor:
        shape = (self.nodes, self.nodes)
        return torch.sparse_coo_tensor(self.edge_index.flip(0), weights, shape).coalesce().to_sparse_csr()

    def multigraph_matrix(self, weights: Tensor) -> Tensor:
        """Repeated edges stay apart, which `coalesce` would add up. Torch sorts, since a rehearsal's kernels don't."""
        order = self.target.argsort(stable=True)
        offsets = functional.pad(self.target.bincount(minlength=self.nodes).cumsum(0), (1, 0))
        return torch.sparse_csr_tensor(offsets, self.source[order], weights[order], (self.nodes, self.nodes))

    def scatter(self, messages: Tensor, reduce: str) -> Tensor:
        """What PyG's `scatter` does without torch_scatter."""
        zeros = messages.new_zeros(self.nodes, messages.size(1))
        index = self.target[:, None].expand_as(messages)
        if reduce == "sum":
            return zeros.scatter_add_(0, index, messages)
        return zeros.scatter_reduce_(0, index, messages, "amax", include_self=False)


def _step(forward: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    leaves = [each.detach().requires_grad_() for each in inputs]
    output = forward(*leaves)
    return output.detach(), *torch.autograd.grad(output, leaves, grad)


def check_against(right: Implementation) -> Callable[[Any], None]:
    expected = right()

    def check(results: Any) -> None:
        for result, wanted in zip(results, expected, strict=True):
            error = float((result - wanted).abs().max())
            size = float(wanted.abs().max())
            assert error <= 1e-3 * size, f"it is off by {error:.3g}, in values of up to {size:.3g}"

    return check


def _contest(ours: Any, peers: Mapping[str, Any], grad: Tensor, inputs: list[Tensor], *moved: int) -> Contest:
    """The first peer is the reference."""
    steps = {name: functools.partial(_step, peer, grad, *inputs) for name, peer in peers.items()}
    check = check_against(next(iter(steps.values())))
    return Contest(functools.partial(_step, ours, grad, *inputs), steps, check, *moved)  # type: ignore[arg-type]


def _bags(route: ops.Route, ends: Tensor, weights: Tensor) -> Callable[[Tensor], Tensor]:
    ids = ends[route.order].int()
    offsets = route.offsets.int()
    weights = weights[route.order]
    options: Any = {"mode": "sum", "per_sample_weights": weights, "include_last_offset": True}
    return lambda data: functional.embedding_bag(ids, data, offsets, **options)


def _gather(options: Options, reduce: str) -> Contest:
    graph = Graph(options)
    edges = graph.sorted()
    weights = graph.normal(graph.edges).abs()
    data = graph.normal(graph.nodes, _FEATURES)
    grad = graph.normal(graph.nodes, _FEATURES)
    peers = {"PyG": lambda x: graph.scatter(weights[:, None] * x.index_select(0, graph.source), reduce)}
    if reduce == "sum":
        peers["sparse.mm"] = functools.partial(torch.sparse.mm, graph.matrix(weights))
    elif not is_gpu(graph.device):
        matrix = graph.multigraph_matrix(weights)
        peers["sparse.mm"] = lambda x: torch.sparse.mm(matrix, x, "amax")
    # Each way reads a row, an id and a weight for each edge. A maximum's backward also reads the data and the output.
    read = 2 * graph.edges * (4 * _FEATURES + 8) + (0 if reduce == "sum" else 2 * data.nbytes)
    ours = functools.partial(ops.gather_reduce, edges=edges, reduce=reduce, weights=weights)
    contest = _contest(ours, peers, grad, [data], read, 2 * data.nbytes)
    if reduce == "sum":
        along = _bags(edges.by_target, graph.source, weights)
        against = _bags(edges.by_source, graph.target, weights)
        contest.peers["embedding_bag both ways"] = lambda: (along(data), against(grad))  # type: ignore[index]
    return contest


def _dot(options: Options, heads: int) -> Contest:
    graph = Graph(options)
    edges = graph.sorted()
    sides = [graph.normal(graph.nodes, heads, _FEATURES // heads) for _ in range(2)]
    peers = {"PyG": lambda a, b: (a.index_select(0, graph.source) * b.index_select(0, graph.target)).sum(-1)}
    grad = graph.normal(graph.edges, heads)
    moved = (
        3 * graph.edges * (4 * _FEATURES + 4) + 2 * grad.nbytes + sides[0].nbytes,
        grad.nbytes + 2 * sides[0].nbytes,
    )
    return _contest(functools.partial(ops.edge_dot, edges=edges), peers, grad, sides, *moved)


def _with_edge_features(options: Options, layer: str) -> Contest:
    """The messages of GINE and of SchNet. Each edge's own features get a gradient too."""
    graph = Graph(options)
    edges = graph.sorted()
    inputs = [graph.normal(graph.nodes, _FEATURES), graph.normal(graph.edges, _FEATURES)]
    grad = graph.normal(graph.nodes, _FEATURES)

    def ours(data: Tensor, own: Tensor) -> Tensor:
        if layer == "GINE":
            return ops.gather_reduce(data, edges, "sum", addend=own, activation="relu")
        return ops.gather_reduce(data, edges, "sum", weights=own)

    def theirs(data: Tensor, own: Tensor) -> Tensor:
        rows = data.index_select(0, graph.source)
        return graph.scatter((rows + own).relu() if layer == "GINE" else rows * own, "sum")

    # Each way reads a source's row and the edge's own, and the backward also a row of `grad`.
    moved = (5 * inputs[1].nbytes + 32 * graph.edges, inputs[1].nbytes + 2 * grad.nbytes)
    return _contest(ours, {"PyG": theirs}, grad, inputs, *moved)


def _score(options: Options, heads: int) -> Contest:
    graph = Graph(options)
    edges = graph.sorted()
    sides = [graph.normal(graph.nodes, heads, _FEATURES // heads) for _ in range(2)]
    grad = graph.normal(graph.edges, heads)

    def theirs(source_data: Tensor, target_data: Tensor, vector: Tensor) -> Tensor:
        sums = source_data.index_select(0, graph.source) + target_data.index_select(0, graph.target)
        return (functional.leaky_relu(sums, 0.2) * vector).sum(-1)

    read = 3 * graph.edges * (4 * _FEATURES + 16) + 2 * grad.nbytes + 3 * sides[0].nbytes
    ours = functools.partial(ops.edge_score, edges=edges)
    inputs = [*sides, graph.normal(heads, _FEATURES // heads)]
    return _contest(ours, {"PyG": theirs}, grad, inputs, read, grad.nbytes + 2 * sides[0].nbytes)


def _scatter(options: Options, reduce: str) -> Contest:
    graph = Graph(options)
    data = graph.normal(graph.edges, _FEATURES)
    grad = graph.normal(graph.nodes, _FEATURES)
    peers: dict[str, Any] = {"PyG": functools.partial(graph.scatter, reduce=reduce)}
    if reduce == "sum":
        peers["index_add_"] = lambda x: x.new_zeros(grad.shape).index_add_(0, graph.target, x)
    else:  # No two rows tie, as the peers share a tie's gradient and torch_scatter does not.
        data = (torch.randperm(graph.edges, device=graph.device)[:, None] + 1.0) * data[:1].sign()
    arguments = {"index": graph.target, "dim": 0, "dim_size": graph.nodes, "reduce": reduce}
    if is_installed("torch_scatter"):
        import torch_scatter

        peers["torch_scatter"] = functools.partial(torch_scatter.scatter, **arguments)
    moved = [data.nbytes + grad.nbytes + graph.target.nbytes] * 2
    return _contest(functools.partial(ops.compat.scatter, **arguments), peers, grad, [data], *moved)


def _softmax(options: Options, features: int) -> Contest:
    from torch_geometric.utils import softmax

    graph = Graph(options)
    data = graph.normal(graph.edges, features)
    grad = graph.normal(graph.edges, features)
    peers = {"PyG": functools.partial(softmax, index=graph.target, num_nodes=graph.nodes)}

    def ours(data: Tensor) -> Tensor:
        return ops.segment_softmax(data, route=ops.route(graph.target, graph.nodes))

    return _contest(ours, peers, grad, [data], 3 * data.nbytes + graph.target.nbytes, 2 * data.nbytes)


def memory_note(ours: Implementation, theirs: Implementation) -> str:
    """Each is a first step, on a graph that is not sorted yet."""
    from examples.graph_network import peak_bytes

    peak = peak_bytes(ours)
    return f"peak memory {peak / 1e6:,.0f} MB with the sort, {peak / peak_bytes(theirs):.0%} of PyG's"


def _training(options: Options, name: str, is_batched: bool) -> Contest:
    """A mini-batch is a new `edge_index` at each step. The optimiser is left out, so that each step is the same."""
    import torch_geometric

    graph = Graph(options, _BATCH_DIVISOR if is_batched else 1)
    heads = {"heads": _HEADS} if name == "GAT" else {}
    theirs = getattr(torch_geometric.nn, name)(_FEATURES, _FEATURES, 2, **heads).to(graph.device)
    ours = accelerate(copy.deepcopy(theirs))
    x = graph.normal(graph.nodes, _FEATURES)
    labels = torch.randint(_FEATURES, (graph.nodes,), device=graph.device)

    def step(model: Any, edge_index: Tensor = graph.edge_index) -> tuple[Tensor, ...]:
        loss = functional.cross_entropy(model(x, edge_index.clone() if is_batched else edge_index), labels)
        return loss.detach(), torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, [*model.parameters()])])

    peers = {"PyG": functools.partial(step, theirs)}
    if name == "GraphSAGE" and not is_batched:
        matrix = graph.multigraph_matrix(x.new_ones(graph.edges))
        peers["PyG with a sorted sparse matrix"] = functools.partial(step, theirs, matrix)
    if is_gpu(graph.device) and not is_batched:
        torch.compiler.reset()
        peers["torch.compile of PyG"] = functools.partial(step, torch.compile(theirs, dynamic=False))
    note = memory_note(*(functools.partial(step, model, graph.edge_index.clone()) for model in (ours, theirs)))
    return Contest(functools.partial(step, ours), peers, check_against(peers["PyG"]), note=note)


def cases(options: Options) -> Iterator[Case]:
    has_pyg = is_installed("torch_geometric")
    missing = not_installed("torch_geometric", "torch_scatter")
    rows: list[tuple[Any, ...]] = [
        *[("gather_reduce", f"weighted {reduce}", _gather, reduce) for reduce in ("sum", "max")],
        ("gather_reduce", "sum with an addend and a ReLU", _with_edge_features, "GINE"),
        ("gather_reduce", "sum with a weight for each feature", _with_edge_features, "SchNet"),
        *[("edge_dot", f"{heads} head{'s' * (heads > 1)}", _dot, heads) for heads in (1, _HEADS)],
        ("edge_score", f"{_HEADS} heads", _score, _HEADS),
        *[("scatter", f"{reduce}, with its sort", _scatter, reduce) for reduce in ("sum", "max")],
        *[
            ("segment_softmax", f"{size} features, with its sort", _softmax, size)
            for size in (_HEADS, _FEATURES)
            if has_pyg
        ],
    ]
    for op, label, build, argument in rows:
        bound = functools.partial(build, options, argument)
        yield Case(op, _OPS, f"{op}, {label}", bound, None, missing, _OPS, sorts=build in (_scatter, _softmax))
    for is_batched, name in itertools.product((False, True), ("GCN", "GraphSAGE", "GAT") if has_pyg else ()):
        build = functools.partial(_training, options, name, is_batched)
        label = f"{name}, a new mini-batch at each step" if is_batched else name
        yield Case("accelerate", _STEPS, label, build, None, missing, None if is_batched else _STEPS)
