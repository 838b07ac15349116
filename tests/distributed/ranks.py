"""Runs the checks of some modules on several ranks in one launch, because starting processes is slow.

A check is a function of the mesh that asserts. Each rank writes how each one went to a file.
"""

import datetime
import functools
import gc
import importlib
import json
import os
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.process import ROOT, python

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}


def torchrun(processes, *args, **environment):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--nproc-per-node", processes, "--master-addr", "127.0.0.1", "--master-port", port]
    return python("-m", "torch.distributed.run", *options, *args, **ON_LOOPBACK, **environment)


def launch(folder, modules, ranks=2):
    """For each check, the tracebacks of the ranks on which it failed, or "" if it passed on all."""
    environment = {**os.environ, **ON_LOOPBACK, "PYTHONPATH": str(ROOT), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    if torch.cuda.device_count() < ranks:  # No rule depends on the back end, and each rank would compile every kernel.
        environment["FANOUT_BACKEND"] = "portable"
    logs = [folder / f"{rank}.log" for rank in range(ranks)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, "-m", __name__, folder, str(rank), str(ranks), *modules]
            with log.open("w") as output:
                processes.append(subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output))
        codes = [process.wait(1200) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(codes), "\n".join(log.read_text() for log in logs)
    reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
    return {name: "".join(report[name] for report in reports) for name in reports[0]}


def main(folder, rank, ranks, modules):
    from torch.distributed.device_mesh import init_device_mesh

    gc.set_threshold(50_000)  # As in conftest.py.
    device = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
    if device == "cuda":
        torch.cuda.set_device(rank)
    # A check that fails on one rank leaves the others waiting for it, until the timeout.
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=ranks,
        timeout=datetime.timedelta(seconds=300),
    )
    mesh = init_device_mesh(device, (ranks,))
    # transformers makes a mesh at each load. Its groups are never freed, and each has a thread that polls.
    dist.init_device_mesh = functools.cache(init_device_mesh)
    report = {}
    for module in modules:
        for name, check in importlib.import_module(module).CHECKS.items():
            torch.manual_seed(0)
            start = time.process_time()
            try:
                check(mesh)
                report[name] = ""
            except BaseException:  # pytest's failures are no `Exception`s.
                report[name] = f"rank {rank}: {traceback.format_exc()}"
            print(name, f"{time.process_time() - start:.1f} s", report[name], flush=True)
    (folder / f"{rank}.json").write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
