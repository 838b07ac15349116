"""The one way in which a kernel is started."""

import functools
from typing import Any

import numpy as np
import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret
VECTOR_BYTES = 16  # The widest access of a thread.
SECTOR_BYTES = 32  # The least that memory moves.


def launch(kernel: Any, programs: int, first: torch.Tensor, *args: Any, **options: Any) -> None:
    """Runs `programs` instances of `kernel(first, *args)` on the device of `first`.

    Grids have one axis, because the other two stop at 65,535.
    """
    if programs == 0:
        return
    if INTERPRETED:
        with np.errstate(all="ignore"):  # The interpreter computes with numpy, which warns of each inf and NaN.
            kernel[(programs,)](first, *args, **options)
    elif first.is_cuda and first.device.index != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            kernel[(programs,)](first, *args, **options)
    else:
        kernel[(programs,)](first, *args, **options)


def warp_size() -> int:
    """Threads in a warp of the GPU that kernels are compiled for: 32, or 64 on AMD's data-centre parts."""
    return 32 if INTERPRETED else _target(triton.runtime.driver.active).warp_size


def all_registers() -> dict[str, int]:
    """The launch options under which ptxas never spills a few registers to fit one more block on a multiprocessor."""
    return {} if INTERPRETED or _target(triton.runtime.driver.active).backend != "cuda" else {"maxnreg": 255}


@functools.lru_cache(maxsize=1)
def _target(driver: Any) -> Any:
    return driver.get_current_target()


# Triton's own `cdiv` and `next_power_of_2` go through its constexpr machinery, at microseconds a call.
def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    """The least power of two that is at least `size`, and at least 1."""
    return 1 << max(size - 1, 0).bit_length()
