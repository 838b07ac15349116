"""Trains a small top-2 mixture of experts twice from the same weights, and compares the losses.

One run uses `ops.switch_linear` under `torch.compile(fullgraph=True)`. The other is the usual eager loop over masks.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ops

WIDTH, HIDDEN, CLUSTERS = 64, 128, 16

Batch = tuple[Tensor, Tensor]


class MixtureOfExperts(nn.Module):
    def __init__(self, experts: int) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, experts)
        self.up = nn.Parameter(torch.randn(experts, HIDDEN, WIDTH) * WIDTH**-0.5)
        self.up_bias = nn.Parameter(torch.zeros(experts, HIDDEN))
        self.down = nn.Parameter(torch.randn(experts, WIDTH, HIDDEN) * HIDDEN**-0.5)

    def choose(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores, index = self.router(x).topk(2)
        return index, scores.softmax(1)

    def forward(self, x: Tensor) -> Tensor:
        index, gates = self.choose(x)
        hidden = F.gelu(ops.switch_linear(index, x, self.up, self.up_bias))  # [rows, 2, HIDDEN]
        return ops.switch_linear(index, hidden, self.down, gates=gates)  # [rows, WIDTH]

    def loop_over_masks(self, x: Tensor) -> Tensor:
        index, gates = self.choose(x)
        out = torch.zeros_like(x)
        for expert, (up, bias, down) in enumerate(zip(self.up, self.up_bias, self.down, strict=True)):
            rows, choices = torch.where(index == expert)
            out.index_add_(0, rows, F.linear(F.gelu(F.linear(x[rows], up, bias)), down) * gates[rows, choices, None])
        return out


def make_batches(steps: int, rows: int, device: str) -> list[Batch]:
    """Points from several clusters, each with a linear map of its own to learn."""
    centres, maps = torch.randn(CLUSTERS, WIDTH), torch.randn(CLUSTERS, WIDTH, WIDTH) * WIDTH**-0.5
    cluster = torch.randint(CLUSTERS, (steps * rows,))
    x = centres[cluster] + 0.5 * torch.randn(steps * rows, WIDTH)
    target = ops.switch_linear(cluster, x, maps)
    return list(zip(x.to(device).split(rows), target.to(device).split(rows), strict=True))


def train(model: nn.Module, forward: Callable[[Tensor], Tensor], batches: Sequence[Batch]) -> tuple[list[float], float]:
    """The loss of each step, and the median seconds that a step took."""
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)
    losses, seconds = [], []
    for x, target in batches:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = F.mse_loss(forward(x), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds)


def compare(experts: int, steps: int, rows: int, device: str) -> tuple[list[float], list[float]]:
    torch.manual_seed(0)
    batches, model = make_batches(steps, rows, device), MixtureOfExperts(experts).to(device)
    twin = copy.deepcopy(model)
    ours, our_seconds = train(model, torch.compile(model, fullgraph=True), batches)
    loop, loop_seconds = train(twin, twin.loop_over_masks, batches)
    print(f"{'step':>6} {'switch_linear':>14} {'loop over masks':>16}")
    for step in sorted({0, *range(steps - 1, 0, -max(steps // 5, 1))}):
        print(f"{step + 1:6} {ours[step]:14.6f} {loop[step]:16.6f}")
    print(f"{'ms':>6} {our_seconds * 1e3:14.2f} {loop_seconds * 1e3:16.2f}")
    return ours, loop


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=16)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rows", type=int, default=1024, help="in a batch")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if arguments.experts < 2 or arguments.steps < 1 or arguments.rows < 1:
        parser.error("--experts must be at least 2, and --steps and --rows at least 1")
    compare(arguments.experts, arguments.steps, arguments.rows, arguments.device)


if __name__ == "__main__":
    main()
