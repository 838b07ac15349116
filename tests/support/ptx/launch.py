"""Takes Triton's launches on CPU tensors, and executes the PTX that it has compiled for a GPU."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from autotune.offline import stand_in

from .errors import Unsupported
from .executor import Program
from .memory import Storage
from .meter import Counts

_FLOATS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
_RUNS = 16  # A sample is so many runs of neighbouring blocks, which keeps what neighbours share.

_program = functools.lru_cache(maxsize=256)(Program)


class Launch(NamedTuple):
    kernel: Any  # Triton's `CompiledKernel`.
    grid: tuple[int, ...]
    counts: Counts


@contextlib.contextmanager
def execute(target: str = "cuda:80", sample: int | None = None) -> Iterator[list[Launch]]:
    """Executes each Triton launch as it is compiled for `target`. The list receives the launches.

    With `sample`, only about so many blocks of each grid run. That is enough for costs, but leaves results unfinished.
    """
    if target not in ("cuda:80", "cuda:86", "cuda:89", "cuda:90"):
        raise ValueError(f"expected cuda:80, cuda:86, cuda:89 or cuda:90, got {target!r}")
    launches: list[Launch] = []

    with stand_in(target, lambda *launch: launches.append(run(*launch, sample))):
        yield launches


def run(
    kernel: Any,
    grid: tuple[int, ...],
    arguments: tuple[Any, ...],
    sample: int | None,
    received: list[int] | None = None,
) -> Launch:
    """Executes one launch. `received` has the bits of its parameters, as the stand-in driver got them.

    Without, they are packed here: that driver cannot share a process with a real one, and `execute` must also work on
    a machine with a GPU.
    """
    options = kernel.metadata
    blocks = math.prod(grid)
    if options.num_ctas > 1 or options.global_scratch_size or options.profile_scratch_size:
        raise Unsupported("clusters and scratch memory")
    values: list[int] = []
    storages: list[Storage] = []

    def add(name: str, signature: Any, value: Any) -> None:
        if isinstance(signature, tuple):
            for number, each in enumerate(zip(signature, value, strict=True)):
                add(f"{name}[{number}]", *each)
        elif signature.startswith("*"):
            tensor = value if isinstance(value, torch.Tensor) else value.base  # Or else from `triton.reinterpret`.
            storage = tensor.untyped_storage()  # `Tensor.numpy` would forbid it ever to be resized.
            data = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
            storages.append(Storage(name, np.frombuffer(memoryview(data), np.uint8)))
            values.append(value.data_ptr())
        elif signature in _FLOATS:
            bits = torch.tensor([value], dtype=torch.float64).to(_FLOATS[signature]).view(torch.uint8)
            values.append(int.from_bytes(bits.tolist(), "little"))
        elif signature != "constexpr":  # That covers `None`, and the integers that were specialised away.
            values.append(int(value))

    for (name, signature), value in zip(kernel.src.signature.items(), arguments, strict=True):
        add(name, signature, value)
    chosen = np.arange(blocks)
    if sample is not None and sample < blocks:
        length = -(-sample // _RUNS)
        chosen = np.unique(np.linspace(0, blocks - length, _RUNS).astype(int)[:, None] + np.arange(length))
    parameters = [*(values if received is None else received), 0, 0]
    counts = _program(kernel.asm["ptx"]).run(parameters, storages, grid, options.num_warps, options.shared, chosen)
    return Launch(kernel, grid, counts)
