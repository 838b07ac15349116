"""DTensors pass through `switch`, in eager mode and compiled, on two processes."""

import sys

import torch
import torch.distributed as dist
from torch.testing import assert_close

import ops
from tests.support.process import python


def check_on_one_rank(rank, store):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    x = torch.randn(5, 4)
    w = torch.randn(4, 4)

    def function(index, x, w):
        branches = [lambda x: torch.nn.functional.linear(x, w), lambda x: x, lambda x: (x * x).sum(0).expand(5, 4)]
        return ops.switch(index, branches, (x,))

    def outcome(run, index, x, w, gathered):
        x = x.detach().requires_grad_()
        w = w.detach().requires_grad_()
        result = gathered(run(torch.tensor(index), x, w))
        result.sin().sum().backward()
        return result, *(torch.zeros(given.shape) if given.grad is None else gathered(given.grad) for given in (x, w))

    shared = distribute_tensor(w, mesh, [Replicate()])
    for sharded in (distribute_tensor(x, mesh, [Shard(0)]), DTensor.from_local(x * (rank * 3 - 1), mesh, [Partial()])):
        for run in (function, torch.compile(function, backend="aot_eager", fullgraph=True)):
            for index in range(3):
                actual = outcome(run, index, sharded, shared, DTensor.full_tensor)
                assert_close(actual, outcome(function, index, x, w, lambda tensor: tensor))

    elementwise = torch.compile(
        lambda i, x: ops.switch(i, [torch.sin, torch.cos], (x,)), backend="aot_eager", fullgraph=True
    )
    index = distribute_tensor(torch.tensor(1), mesh, [Replicate()])
    result = elementwise(index, distribute_tensor(x, mesh, [Shard(1)]))
    assert result.placements == (Shard(1),)
    assert_close(result.full_tensor(), x.cos())
    dist.destroy_process_group()


def test_values_and_gradients_equal_those_of_one_process(tmp_path):
    python("-m", __name__, tmp_path / "store", GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else None)


if __name__ == "__main__":
    torch.multiprocessing.spawn(check_on_one_rank, (sys.argv[1],), nprocs=2)
