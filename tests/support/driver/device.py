"""`stand_in`, and the device that it gives."""

import contextlib
import os
import sys
from unittest import mock

import torch

from autotune import gpus

from . import libcuda, reads


class Device(gpus.Gpu):
    """What the library asks of a GPU, and what it has done with this one.

    Attributes:
        reads: The name of each read of its memory, in order.
        executed: With `execute`, each `Launch` of the PTX executor.
    """

    def __init__(self, target, execute, sample):
        from .loader import Driver

        super().__init__(torch.device("cpu"))
        self.target = target
        self.reads = []
        self.executed = []
        self._sample = sample
        self._is_capturing = False
        self._driver = Driver(target, self._execute if execute else None)
        self._first_launch = libcuda.launches()
        self._last_launch = None

    @property
    def launches(self):
        return (libcuda.launches() if self._last_launch is None else self._last_launch) - self._first_launch

    @property
    def kernels(self):
        """The distinct `CompiledKernel`s that were loaded."""
        return list(self._driver.kernels.values())

    @property
    def compilations(self):
        return len(self._driver.kernels)

    @property
    def syncs(self):
        return len(self.reads)

    @contextlib.contextmanager
    def capturing(self):
        """The library finds a CUDA graph being captured, and a sync raises as it would there. Nothing is recorded."""
        with mock.patch.object(self, "_is_capturing", True):
            yield

    def name(self):
        limits = libcuda.LIMITS[self.target]
        return f"Stand-in for {limits.model} ({self.target}, {limits.multiprocessors} multiprocessors)"

    def memory(self):
        return libcuda.LIMITS[self.target].memory_gib << 30

    def current(self):
        return contextlib.nullcontext()

    def is_capturing(self):
        return self._is_capturing

    def stream(self):
        return 0

    def synchronize(self):
        self._note_read("synchronize")

    def pinned_zero(self):
        return reads.on_host(torch.zeros(1, dtype=torch.int64, device="cpu"))

    def generator(self):
        return torch.default_generator

    def seconds(self, launch):
        """It has no clock, so all configs tie and tuning keeps the default."""
        self.synchronize()
        return 1e-6

    def _note_read(self, name):
        if self._is_capturing:
            raise RuntimeError(f"{name}: operation not permitted when stream is capturing")
        self.reads.append(name)

    def _execute(self, kernel, grid, arguments, received):
        from ..ptx.launch import run

        with reads.unwatched():
            self.executed.append(run(kernel, grid, arguments, self._sample, received))


@contextlib.contextmanager
def stand_in(target="cuda:86", execute=False, sample=None, counts_syncs=True):
    """Has CPU tensors follow the rules of a GPU of `target`, in all threads, and gives its `Device`.

    Kernels are compiled, loaded and launched by Triton's own code. With `execute` they then run in the PTX executor,
    on the parameters that reached the driver; `sample` is as for `ptx.execute`. Otherwise their results are zeros.
    torch's own ops run on the CPU, where a device-side assertion raises at once. The hooks that count syncs slow those
    ops down, so timings turn them off.
    """
    if target not in libcuda.LIMITS:
        raise ValueError(f"expected one of {', '.join(libcuda.LIMITS)}, got {target!r}")
    if isinstance(gpus.gpu_of(torch.device("cpu")), Device):
        raise RuntimeError("a stand-in is active already")
    if "triton" in sys.modules and sys.modules["triton"].knobs.runtime.interpret:
        raise RuntimeError("Triton was imported under TRITON_INTERPRET, and cannot compile; see outside_interpreter")
    os.environ.pop("TRITON_INTERPRET", None)
    device = Device(target, execute, sample)
    with contextlib.ExitStack() as stack:
        stack.enter_context(device._driver.active())
        stack.enter_context(gpus.standing_in(device))
        if counts_syncs:
            stack.enter_context(reads.watched(device._note_read))
        if not execute:  # Every launcher allocates its results in this way.
            stack.enter_context(mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros))
        try:
            yield device
        finally:
            device._last_launch = libcuda.launches()
