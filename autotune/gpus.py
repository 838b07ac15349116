"""The one place that says whether a tensor follows a GPU's rules, and all that the library asks of a GPU's runtime.

No other module reads `is_cpu`, `is_cuda` or `torch.cuda` to choose a branch, so a stand-in takes every one of them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .settings import outdate_launchers


class Gpu:
    """A CUDA or ROCm device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def name(self) -> str:
        """Its model, in enough detail that two of one name want the same configs."""
        facts = torch.cuda.get_device_properties(self.device)
        architecture = facts.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{facts.major}{facts.minor}"
        return f"{facts.name} ({architecture}, {facts.multi_processor_count} multiprocessors)"

    def memory(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """Makes it the device that Triton compiles for and times on."""
        return torch.cuda.device(self.device)

    def is_capturing(self) -> bool:
        """Whether this thread's launches go into a CUDA graph, which can hold no sync."""
        return torch.cuda.is_current_stream_capturing()

    def stream(self) -> int:
        """What tells this thread's stream from others."""
        return torch.cuda.current_stream(self.device).cuda_stream

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def pinned_zero(self) -> torch.Tensor:
        """An int64 in host memory that kernels can write."""
        return torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)

    def generator(self) -> torch.Generator:
        torch.cuda.init()
        return torch.cuda.default_generators[self.device.index]

    def seconds(self, launch: Callable[[], Any]) -> float:
        """The device's time for `launch`, from a cold L2 cache."""
        from triton.testing import do_bench

        return do_bench(launch, warmup=1, rep=5, return_mode="median") / 1e3


_stand_in: Gpu | None = None
_real = functools.cache(Gpu)


def gpu_of(device: torch.device) -> Gpu | None:
    """The GPU whose rules the tensors of `device` follow, if there is one."""
    if device.type == "cuda":
        return _real(device)
    return _stand_in if device.type == "cpu" else None


def on_host(tensor: torch.Tensor) -> bool:
    """Whether its values can be read without waiting for a device."""
    return tensor.is_cpu and _stand_in is None


def is_capturing(tensor: torch.Tensor) -> bool:
    """Whether work on it goes into a CUDA graph."""
    gpu = None if on_host(tensor) else gpu_of(tensor.device)
    return gpu is not None and gpu.is_capturing()


def all_gpus() -> list[Gpu]:
    """Those of this machine."""
    if _stand_in is not None:
        return [_stand_in]
    return [_real(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]


@contextlib.contextmanager
def standing_in(gpu: Gpu) -> Iterator[None]:
    """Has CPU tensors follow the rules of `gpu`, in all threads. For tests and benchmarks."""
    global _stand_in
    previous = _stand_in
    _stand_in = gpu
    outdate_launchers()
    try:
        yield
    finally:
        _stand_in = previous
        outdate_launchers()
