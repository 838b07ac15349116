"""The step of `examples/spmd.py` on one process and on two with the same cores, and the bytes that the two send."""

import contextlib
import functools
import math
import multiprocessing
import os
import socket
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .case import Case, Contest, Options

_DOCUMENTS = 256
_WIDTH = 256
_TABLE = f"Training step of examples/spmd.py: {_DOCUMENTS} documents, width {_WIDTH}, compiled, fused Adam"
_LAYOUTS = {"rows": "DTensor by rows", "features": "DTensor by features", "ddp": "DDP", "fsdp": "FSDP2"}


def cases(options: Options) -> Iterator[Case]:
    device = options.device.type
    if options.quick or device not in ("cpu", "cuda") or not dist.is_available():
        return  # Starting the processes alone would take too long for a quick run.
    yield Case("training", _TABLE, "one process", functools.partial(_contest, device, 1, "whole"))
    if device == "cpu" or torch.cuda.device_count() >= 2:
        for layout, label in _LAYOUTS.items():
            yield Case("training", _TABLE, f"two processes, {label}", functools.partial(_contest, device, 2, layout))


def _contest(device: str, ranks: int, layout: str) -> Contest:
    """The third step of each must have the loss of the third step of one process in eager mode."""
    one = _team(device, 1)
    team = _team(device, ranks)
    one("start", "whole", None)
    expected = one("step")
    team("start", layout, None)
    note = f"a rank passes {team('count_bytes'):,} bytes to collectives in a step" if ranks > 1 else ""
    team("start", layout, "inductor")
    if ranks > 1:
        one("start", "whole", "inductor")

    def check(loss: float) -> None:
        assert math.isclose(loss, expected, rel_tol=1e-4), f"the loss is {loss}, expected {expected}"

    peers = {"one process": functools.partial(one, "step")} if ranks > 1 else {}
    return Contest(functools.partial(team, "step"), peers, check, note=note)


class _Team:
    """Processes that each hold a `_Rank`, and end when this one does."""

    def __init__(self, device: str, ranks: int) -> None:
        context = multiprocessing.get_context("spawn")
        threads = max(torch.get_num_threads() // ranks, 1)
        self._folder = tempfile.TemporaryDirectory()
        self._pipes = []
        for rank in range(ranks):
            near, far = context.Pipe()
            arguments = (far, Path(self._folder.name) / "store", device, rank, ranks, threads)
            context.Process(target=_serve, args=arguments, daemon=True).start()
            far.close()
            self._pipes.append(near)

    def __call__(self, method: str, *args: Any) -> Any:
        """Calls a method on every rank, and gives the largest result. It raises `EOFError` if a rank has died."""
        for pipe in self._pipes:
            pipe.send((method, args))
        waiting = list(self._pipes)
        results = []
        while waiting:
            ready: Any = wait(waiting)[0]
            results.append(ready.recv())
            waiting.remove(ready)
        return max(results)


_team = functools.cache(_Team)


def _serve(pipe: Connection, store: Path, device: str, rank: int, ranks: int, threads: int) -> None:
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    # A daemon may not start the compiler's pool of processes.
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, TORCHINDUCTOR_COMPILE_THREADS="1")
    torch.set_num_threads(threads)
    if device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store.as_uri(), rank=rank, world_size=ranks)
    worker = _Rank(dist.init_device_mesh(device, (ranks,)))
    with contextlib.suppress(EOFError):  # The benchmark has ended.
        while True:
            method, args = pipe.recv()
            pipe.send(getattr(worker, method)(*args))


class _Rank:
    def __init__(self, mesh: Any) -> None:
        self._mesh = mesh

    def start(self, layout: str, compiler: str | None) -> float:
        """Starts anew, and takes two steps."""
        from examples import spmd

        self._training = spmd.Training(layout, "fused", self._mesh, _DOCUMENTS, _WIDTH, compiler)
        self.step()
        return self.step()

    def step(self) -> float:
        return self._training.of_batch(self._training.step())

    def count_bytes(self) -> int:
        with CollectiveBytes() as counter:
            self._training.step()
        return counter.total


class CollectiveBytes(TorchDispatchMode):
    """Adds up the sizes of the tensors that eager code hands to collectives as their input."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(tensor_type.__name__ == "DTensor" for tensor_type in types):
            return NotImplemented  # Its collectives come back here.
        if func.namespace in ("c10d", "_c10d_functional", "_dtensor") and "_wrap_" not in func.__name__:
            for argument, value in zip(func._schema.arguments, args, strict=False):
                if argument.name.startswith("input") or argument.name == "tensors":
                    self.total += sum(leaf.nbytes for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))
        return func(*args, **(kwargs or {}))
