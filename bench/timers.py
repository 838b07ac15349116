"""Takes one sample of an implementation's time, on a CPU or on a GPU."""

import time
from typing import NamedTuple

import torch

from . import heap
from .case import Implementation

_LEAST_SECONDS = 1e-3  # Quicker calls are repeated within a sample.
_MOST_RETAKES = 10
_FLUSHED_BYTES = 256 << 20  # Several times any GPU's L2 cache.
_MOST_CYCLES_PER_SECOND = 3e9
_LONGEST_HEAD_START = 0.02


class Sample(NamedTuple):
    seconds: float
    host_seconds: float | None = None  # On a GPU, how long the call took to return.
    device_seconds: float | None = None  # On a GPU, how long its kernels took.


class WallTimer:
    """Wall time, which includes allocating and freeing the result.

    A warm heap still grows now and then, at the cost of whoever runs. So a sample with page faults is taken again.
    """

    def __init__(self, implementation: Implementation, device: torch.device) -> None:
        self._implementation = implementation
        self._device = device
        self._repeats = 1
        self._retakes = _MOST_RETAKES if heap.current() == heap.WARM and device.type == "cpu" else 0

    def __call__(self) -> Sample:
        faults = self._retakes and heap.page_faults()
        while (seconds := self._time()) * self._repeats < _LEAST_SECONDS:
            self._repeats = int(2 * _LEAST_SECONDS / seconds)
        if self._retakes and heap.page_faults() > faults:
            self._retakes -= 1
            return self()
        return Sample(seconds)

    def _time(self) -> float:
        self._synchronize()
        start = time.perf_counter()
        for _ in range(self._repeats):
            self._implementation()
        self._synchronize()
        return (time.perf_counter() - start) / self._repeats

    def _synchronize(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)


class GpuTimer:
    """Wall time, as a user feels it, and apart from it the host's time and the device's.

    The device's is that between two CUDA events, from a cold L2 cache. It is kept busy while the host queues the call,
    so it never waits for Python unless the call itself syncs.
    """

    def __init__(self, implementation: Implementation, device: torch.device) -> None:
        self._implementation = implementation
        self._device = device
        self._wall_timer = WallTimer(implementation, device)

    def __call__(self) -> Sample:
        seconds = self._wall_timer().seconds
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            began = time.perf_counter()
            self._implementation()
            host_seconds = time.perf_counter() - began
            start = torch.cuda.Event(enable_timing=True)
            end = torch.cuda.Event(enable_timing=True)
            # Read and not written, so that the call does not pay for writing these lines back.
            torch.empty(_FLUSHED_BYTES // 4, device=self._device).sum()
            torch.cuda._sleep(int(min(2 * host_seconds, _LONGEST_HEAD_START) * _MOST_CYCLES_PER_SECOND))
            start.record()
            self._implementation()
            end.record()
            end.synchronize()
        return Sample(seconds, host_seconds, start.elapsed_time(end) / 1e3)


def timer(implementation: Implementation, device: torch.device) -> WallTimer | GpuTimer:
    return (GpuTimer if device.type == "cuda" else WallTimer)(implementation, device)
