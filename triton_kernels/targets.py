"""What a GPU offers a kernel's tiles."""

import functools
from typing import Any, NamedTuple

import torch
import triton

from .launch import INTERPRETED

LEAST_SIDE = 16  # Of `tl.dot`.

# The shared memory of one block. Other NVIDIA GPUs have 99 KiB, and other AMD ones 64. The driver is not asked, so that
# what is compiled ahead of time, without the GPU, is what will be launched on it.
_SHARED_KIB: dict[int | str, int] = {70: 96, 75: 64, 80: 163, 87: 163, "gfx950": 160}
_SHARED_KIB |= dict.fromkeys((90, 100, 101, 103, 107, 110), 227)


class Gpu(NamedTuple):
    arch: int | str
    multiprocessors: int
    shared_bytes: int
    has_tensor_cores: bool  # That Triton uses.
    has_tf32: bool
    holds_large_tiles: bool  # Whether tensor cores read their operands from shared memory, which spares registers.


# It has so few multiprocessors that the programs of a persistent kernel take several jobs.
_INTERPRETER = Gpu("interpreter", 3, 227 << 10, True, True, True)


def gpu_of(device: torch.device) -> Gpu:
    """The GPU that kernels are compiled for, given tensors on `device`."""
    return _INTERPRETER if INTERPRETED else _describe(triton.runtime.driver.active, device)


@functools.cache
def _describe(driver: Any, device: torch.device) -> Gpu:
    with torch.cuda.device(-1 if device.index is None else device.index):  # -1 leaves the current one.
        target = driver.get_current_target()
        count = driver.utils.get_device_properties(driver.get_current_device())["multiprocessor_count"]
    arch = target.arch
    if target.backend == "cuda":
        return Gpu(arch, count, _SHARED_KIB.get(arch, 99) << 10, arch >= 80, arch >= 80, 90 <= arch < 120)
    has_tensor_cores = not arch.startswith(("gfx900", "gfx906", "gfx10"))
    return Gpu(arch, count, _SHARED_KIB.get(arch, 64) << 10, has_tensor_cores, False, False)
