"""Trains an unmodified PyTorch Geometric model twice from one seed: on ATen's kernels, and under `ops.replace_aten()`.

PyTorch Geometric calls `torch.segment_reduce` where it has sorted segments as a `ptr` and torch_scatter is not
installed.
"""

import argparse
import contextlib
import statistics
import time
from typing import Any

import torch
import torch_geometric.typing
from torch import Tensor, nn
from torch_geometric import EdgeIndex
from torch_geometric.nn import SAGEConv
from torch_geometric.nn.aggr import AttentionalAggregation

import ops

CLASSES = 4


class Classifier(nn.Module):
    """Two GraphSAGE layers that take the mean and the maximum of a node's neighbours, then attention pooling."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # Aggregations that are made in deterministic mode use `ptr` where they have it, and not the unsorted `index`.
        torch.use_deterministic_algorithms(True)
        self.layers = nn.ModuleList(SAGEConv(width, width, aggr) for aggr in ("mean", "max"))
        self.pool = AttentionalAggregation(nn.Linear(width, 1))
        torch.use_deterministic_algorithms(False)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, nodes: Tensor, edges: Any, graph_ptr: Tensor) -> Tensor:
        for layer in self.layers:
            nodes = layer(nodes, edges).tanh()
        return self.head(self.pool(nodes, ptr=graph_ptr))


def random_graphs(graphs: int, width: int) -> tuple[Tensor, Any, Tensor, Tensor]:
    """Graphs of 20 to 200 nodes with skewed in-degrees. A graph's class shifts one feature of its nodes."""
    sizes, labels = torch.randint(20, 200, (graphs,)), torch.randint(CLASSES, (graphs,))
    ptr, graph = nn.functional.pad(sizes.cumsum(0), (1, 0)), torch.repeat_interleave(sizes)
    nodes = torch.randn(len(graph), width) + nn.functional.one_hot(labels[graph], width) / 4
    targets = torch.repeat_interleave((torch.randn(len(graph)) + 2.3).exp().long().clamp(1, 500))
    sources = ptr[graph[targets]] + (torch.rand(len(targets)) * sizes[graph[targets]]).long()
    # Repeated edges would tie in the maximum, where ATen's gradient is wrong, and the two runs would drift apart.
    pairs = (targets * len(graph) + sources).unique()
    edges = EdgeIndex(
        torch.stack([pairs % len(graph), pairs // len(graph)]), sparse_size=(len(graph), len(graph)), sort_order="col"
    )
    return nodes, edges, ptr, labels


def train(graphs: int, width: int, steps: int) -> dict[str, tuple[list[float], float]]:
    """For each way its losses, and the median seconds of a step. The two ways take turns."""
    torch.manual_seed(0)
    *inputs, labels = random_graphs(graphs, width)
    ways: dict[str, Any] = {"ATen": contextlib.nullcontext, "replace_aten": ops.replace_aten}
    runs: dict[str, Any] = {}
    for name in ways:
        torch.manual_seed(1)
        model = Classifier(width)
        runs[name] = (model, torch.optim.SGD(model.parameters(), lr=0.2), [], [])
    for _ in range(steps):
        for name, (model, optimizer, losses, seconds) in runs.items():
            with ways[name]():
                start = time.perf_counter()
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(*inputs), labels)
                loss.backward()
                optimizer.step()
                seconds.append(time.perf_counter() - start)
            losses.append(loss.item())
    return {name: (losses, statistics.median(seconds)) for name, (_, _, losses, seconds) in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=128)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    torch_geometric.typing.WITH_TORCH_SCATTER = False  # Or it would not call ATen at all.
    results = train(arguments.graphs, arguments.width, arguments.steps)
    for name, (losses, seconds) in results.items():
        print(f"{name:>12}: loss {losses[0]:.6f} -> {losses[-1]:.6f}, {seconds * 1e3:.0f} ms a step")
    (theirs, their_seconds), (ours, our_seconds) = results.values()
    difference = max(abs(a - b) for a, b in zip(theirs, ours, strict=True))
    print(f"The losses differ by at most {difference:.1e}. A step is {their_seconds / our_seconds:.2f}× as fast.")


if __name__ == "__main__":
    main()
