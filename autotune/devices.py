"""What the tuner needs to know of the hardware and of the state of the process."""

import contextlib
import functools
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import torch

INTERPRETER = "Triton interpreter"


def name(device: torch.device) -> str:
    """The model of the device, in enough detail that two of one name want the same configs."""
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        architecture = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
        return f"{gpu.name} ({architecture}, {gpu.multi_processor_count} multiprocessors)"
    threads = 1 if is_forked() else torch.get_num_threads()
    return f"{processor()}, {threads} thread{'s' * (threads > 1)}"


def names() -> set[str]:
    """Of the devices of this machine."""
    gpus = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    return {INTERPRETER, name(torch.device("cpu")), *map(name, gpus)}


@functools.cache
def processor() -> str:
    """A virtual machine may give several generations one name, and Arm gives none, so the numbers are kept too."""
    facts = dict(reversed(re.findall(r"^(.+?)\s*: (.+)$", read_text("/proc/cpuinfo"), re.MULTILINE)))
    model = facts.get("model name") or platform.processor() or platform.machine()
    numbers = [facts[field] for field in ("cpu family", "model", "CPU implementer", "CPU part") if field in facts]
    return " ".join(model.split()) + (f" ({'/'.join(numbers)})" if numbers else "")


def read_text(path: str) -> str:
    """A file of the system's, or nothing if this system has none such."""
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def is_forked() -> bool:
    """Whether this process is a fork without an exec. OpenMP's threads do not survive that, so kernels run on one."""
    fields = read_text("/proc/self/stat").rpartition(")")[2].split()
    return len(fields) > 6 and bool(int(fields[6]) & 0x40)  # PF_FORKNOEXEC


def memory(device: torch.device) -> int | None:
    """The device's bytes of memory, or the container's if that is less; `None` where the system does not say."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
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
    if device.type != "cuda":
        return False
    if torch.cuda.is_current_stream_capturing():
        return True
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def prepared_for_tuning(device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        with torch.cuda.device(device):  # Triton's timer records its events on the current device.
            yield
    elif is_forked() and (threads := torch.get_num_threads()) > 1:
        torch.set_num_threads(1)  # Comparing results would wait for ever on the threads that the fork left behind.
        try:
            yield
        finally:
            torch.set_num_threads(threads)
    else:
        yield
