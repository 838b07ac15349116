"""Trains one compiled model on several processes: with DTensor, DDP and FSDP2.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/spmd.py [--layout rows fsdp] [--adam foreach]

The model sends each token through the linear layer of its expert, and pools the tokens of each document. Every layout
prints the losses that one process gets, which `--layout whole` shows.
"""

import argparse
import itertools
import os
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import ops

EXPERTS = 4
HEADS = 4
CLASSES = 10

LAYOUTS = {
    "whole": "every process does all the work",
    "rows": "DTensor, tokens sharded",
    "features": "DTensor, hidden features sharded",
    "ddp": "DDP, documents shared out",
    "fsdp": "FSDP2, documents shared out",
}


class Batch(NamedTuple):
    tokens: Tensor  # [rows, heads, features]
    expert_ids: Tensor  # [rows]
    lengths: Tensor  # [documents]
    targets: Tensor  # [documents, classes]


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, width, width))
        self.bias = nn.Parameter(torch.zeros(EXPERTS, width))
        self.of_mean = nn.Parameter(torch.randn(width, CLASSES) / width)
        self.of_max = nn.Parameter(torch.randn(width, CLASSES) / width)

    def forward(self, batch: Batch) -> Tensor:
        # A DTensor has the size, the number of elements and the strides of the whole tensor.
        rows = batch.tokens.size(0)
        x = batch.tokens.view(rows, batch.tokens.numel() // rows)
        hidden = F.silu(ops.switch_linear(batch.expert_ids, x * x.stride(0) ** -0.5, self.weight, self.bias))
        mean = ops.segment_reduce(hidden, "mean", lengths=batch.lengths)
        peak = ops.segment_reduce(hidden, "max", lengths=batch.lengths)
        return (mean @ self.of_mean + peak @ self.of_max - batch.targets).square().mean()


def make_batch(documents: int, width: int) -> Batch:
    """Only the first document has tokens for the last expert, so that one gets no rows on the other ranks."""
    lengths = torch.randint(1, 128, (documents,))
    expert_ids = torch.randint(EXPERTS - 1, (int(lengths.sum()),))
    expert_ids[0] = EXPERTS - 1
    return Batch(
        torch.randn(len(expert_ids), HEADS, width // HEADS), expert_ids, lengths, torch.randn(documents, CLASSES)
    )


def own_documents(batch: Batch, mesh: DeviceMesh) -> Batch:
    """An equal slice of the documents, so that the mean of the ranks' losses is the loss of the batch."""
    rank = mesh.get_local_rank()
    ranks = mesh.size()
    lengths = batch.lengths.unflatten(0, (ranks, -1))
    rows = lengths.sum(1).tolist()
    tokens = batch.tokens.split(rows)[rank]
    expert_ids = batch.expert_ids.split(rows)[rank]
    return Batch(tokens, expert_ids, lengths[rank], batch.targets.chunk(ranks)[rank])


def distribute(model: Model, batch: Batch, layout: str, mesh: DeviceMesh) -> tuple[nn.Module, Batch]:
    if layout == "whole":
        return model, batch
    if layout == "ddp":
        return DistributedDataParallel(model, process_group=mesh.get_group()), own_documents(batch, mesh)
    if layout == "fsdp":
        fully_shard(model, mesh=mesh)
        return model, own_documents(batch, mesh)

    dims = {"tokens": 0} if layout == "rows" else {"weight": 1, "bias": 1, "of_mean": 0, "of_max": 0}

    def placed(name: str, tensor: Tensor) -> DTensor:
        return distribute_tensor(tensor.detach(), mesh, [Shard(dims[name]) if name in dims else Replicate()])

    for name, parameter in model.named_parameters():
        model.register_parameter(name, nn.Parameter(placed(name, parameter)))
    # The expert ids and the lengths stay plain tensors.
    return model, batch._replace(tokens=placed("tokens", batch.tokens), targets=placed("targets", batch.targets))


class Training:
    """The model, one batch and an optimizer, which start alike in every layout."""

    def __init__(
        self, layout: str, adam: str, mesh: DeviceMesh, documents: int, width: int, compiler: str | None = "inductor"
    ) -> None:
        torch.manual_seed(0)
        model = Model(width).to(mesh.device_type)
        batch = make_batch(documents, width)
        if compiler is not None:  # Just the forward: DDP and FSDP2 communicate in hooks around it.
            model.forward = torch.compile(model.forward, backend=compiler, fullgraph=True, dynamic=False)  # type: ignore[method-assign]
        self.model, self.batch = distribute(model, Batch(*(part.to(mesh.device_type) for part in batch)), layout, mesh)
        self.optimizer = torch.optim.Adam(
            self.model.parameters(), 0.003, fused=adam == "fused", foreach=adam != "fused"
        )
        self.layout = layout
        self.mesh = mesh

    def step(self) -> Tensor:
        """Returns this rank's view of the loss."""
        self.optimizer.zero_grad()
        loss = self.model(self.batch)
        loss.backward()
        for parameter in self.model.parameters():
            if isinstance(parameter, DTensor) and isinstance(parameter.grad, DTensor):
                # Sums a partial gradient once, where each of the optimizer's ops would.
                parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        self.optimizer.step()
        return loss.detach()

    def of_batch(self, loss: Tensor) -> float:
        """The loss of the whole batch."""
        if isinstance(loss, DTensor):
            return loss.full_tensor().item()
        loss = loss / self.mesh.size()
        dist.all_reduce(loss, group=self.mesh.get_group())
        return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layout", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--adam", nargs="+", choices=("fused", "foreach"), default=["fused", "foreach"])
    parser.add_argument("--compiler", default="inductor", help="a backend of torch.compile, or none")
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun --nproc-per-node 2")

    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    compiler = None if arguments.compiler == "none" else arguments.compiler
    for layout, adam in itertools.product(arguments.layout, arguments.adam):
        torch.compiler.reset()  # Else all these models would count as recompilations of one function.
        training = Training(layout, adam, mesh, documents=16 * mesh.size(), width=64, compiler=compiler)
        losses = [training.of_batch(training.step()) for _ in range(arguments.steps)]
        if dist.get_rank() == 0:
            print(f"{LAYOUTS[layout]:34} {adam:8}", *(f"{loss:.5f}" for loss in losses), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
