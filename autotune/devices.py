"""What the tuner needs to know of the hardware and of the state of the process."""

import contextlib
import functools
import os
import platform
import re
from collections.abc import Iterator

import torch

from . import gpus
from .forks import usable_threads
from .system_files import read_text

INTERPRETER = "Triton interpreter"


def name(device: torch.device) -> str:
    """The model of the device, in enough detail that two of one name want the same configs."""
    if gpu := gpus.gpu_of(device):
        return gpu.name()
    threads = usable_threads()
    return f"{processor()}, {threads} thread{'s' * (threads > 1)}"


def names() -> set[str]:
    """Of the devices of this machine."""
    return {INTERPRETER, name(torch.device("cpu")), *(gpu.name() for gpu in gpus.all_gpus())}


@functools.cache
def processor() -> str:
    """A virtual machine may give several generations one name, and Arm gives none, so the numbers are kept too."""
    facts = dict(reversed(re.findall(r"^(.+?)\s*: (.+)$", read_text("/proc/cpuinfo"), re.MULTILINE)))
    model = facts.get("model name") or platform.processor() or platform.machine()
    numbers = [facts[field] for field in ("cpu family", "model", "CPU implementer", "CPU part") if field in facts]
    return " ".join(model.split()) + (f" ({'/'.join(numbers)})" if numbers else "")


def memory(device: torch.device) -> int | None:
    """The device's bytes of memory, or the container's if that is less; `None` where the system does not say."""
    if gpu := gpus.gpu_of(device):
        return gpu.memory()
    limits = [read_text(f"/sys/fs/cgroup/{file}").strip() for file in ("memory.max", "memory/memory.limit_in_bytes")]
    sizes = [int(limit) for limit in limits if limit.isdigit()]
    if hasattr(os, "sysconf"):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(sizes, default=None)


def is_capturing_or_tracing(device: torch.device) -> bool:
    """Whether calls are being made into a graph, which must take in no trial launch and no sync."""
    if (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._guards.TracingContext.try_get() is not None  # Inductor runs real ops to fold constants.
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()  # `make_fx` hides its mode while an op runs.
    ):
        return True
    if (gpu := gpus.gpu_of(device)) is None:
        return False
    if gpu.is_capturing():
        return True
    with gpu.current():
        return gpu.is_capturing()


@contextlib.contextmanager
def prepared_for_tuning(device: torch.device) -> Iterator[None]:
    if gpu := gpus.gpu_of(device):
        with gpu.current():  # Triton's timer records its events on the current device.
            yield
    elif (threads := torch.get_num_threads()) > usable_threads():
        torch.set_num_threads(1)  # Comparing results would wait for ever on the threads that the fork left behind.
        try:
            yield
        finally:
            torch.set_num_threads(threads)
    else:
        yield
