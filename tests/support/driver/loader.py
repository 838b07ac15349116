"""Triton's own loader and launcher, over the stand-in for `libcuda`."""

import contextlib
import itertools
import weakref
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia
from triton.compiler import CompiledKernel

from . import libcuda

_numbers = itertools.count()


class Driver:
    """Each has a device number of its own, under which Triton finds no kernel loaded yet.

    Attributes:
        kernels: By hash, a twin of each `CompiledKernel` that was loaded. The original's life is left to its users.
    """

    def __init__(self, target, after_launch):
        libcuda.describe(target)
        self.utils = nvidia.CudaUtils()
        self.kernels = {}
        self._target = GPUTarget("cuda", int(target.removeprefix("cuda:")), 32)
        self._number = next(_numbers)
        self._after_launch = after_launch
        self._loaded = weakref.WeakSet()

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return self._number

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        launch = nvidia.CudaLauncher(source, metadata)
        if self._after_launch is None:
            return launch
        count = _count_parameters(tuple(source.signature.values()))

        def launch_and_tell(*args):
            received = libcuda.library().keep_parameters(count)
            launch(*args)
            self._after_launch(self.kernels[metadata.hash], args[:3], args[9:], received[:count])

        return launch_and_tell

    @contextlib.contextmanager
    def active(self):
        load = CompiledKernel._init_handles

        def load_and_note(kernel):
            load(kernel)
            self._loaded.add(kernel)
            if kernel.metadata.hash not in self.kernels:
                self.kernels[kernel.metadata.hash] = CompiledKernel(kernel.src, kernel.metadata_group, kernel.hash)

        with mock.patch.object(triton.runtime.driver, "_active", self):
            try:
                with mock.patch.object(CompiledKernel, "_init_handles", load_and_note):
                    yield
            finally:
                self._unload()

    def _unload(self):
        """A kernel would ask for the driver of the day when it is collected."""
        for kernel in list(self._loaded):
            libcuda.library().cuModuleUnload(kernel.module)
            kernel.module = None
            kernel.src.fn.device_caches.pop(self._number, None)


def _count_parameters(signature):
    return sum(map(_count_parameters, signature)) if isinstance(signature, tuple) else signature != "constexpr"
