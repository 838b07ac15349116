"""Runs a kernel's tiles on torch's own threads, through `torch_parallel_for` of its stable C interface.

So kernels follow `torch.set_num_threads`, and no second pool fights torch's threads, which spin after each op.
"""

import ctypes
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from autotune.forks import usable_threads

from .compiler import access, machine, trees
from .compiler.builder import builder
from .compiler.control import Definition, abort_if, choose
from .compiler.types import BYTES, I32, I64
from .compiler.values import Value, call, constant, convert
from .jit import inline, primitive
from .pointer import failure_flag

Team = int
"""The number of threads. A kernel's tiles are cut into one contiguous chunk for each."""

ALONE: Team = 1

_BYTES_PER_THREAD = 128 << 10  # Below this, waking a thread costs more than it saves.
_PARALLEL_FOR = "fanout_parallel_for"

# Except on Windows, looking in torch's extension module searches the libraries that it links, wherever they lie.
_LIBRARY = Path(torch.__file__).parent / "lib" / "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__
machine.provide(_PARALLEL_FOR, ctypes.CDLL(str(_LIBRARY)).torch_parallel_for)


def team(moved_bytes: int) -> Team:
    """The threads for a kernel that moves so many bytes: at most `torch.get_num_threads()`."""
    if moved_bytes < 2 * _BYTES_PER_THREAD:
        return ALONE
    return min(usable_threads(), moved_bytes // _BYTES_PER_THREAD)


def team_for(most_bytes: int) -> Callable[[int], Team]:
    """`team`, for a launcher that never moves more than so many bytes. Where that is always 1, it costs no frame."""
    return team if team(most_bytes) > ALONE else ALONE.__pow__


@inline
def _run_chunks(body: Any, first: int, last: int, chunks: int, tiles: int, args: Any) -> None:
    """Thread `i` takes chunk `i`, as in torch's ops, so it finds its data in its own cache. It may be given more."""
    for chunk in range(first, last):
        body(chunk * tiles // chunks, (chunk + 1) * tiles // chunks, *args)


def parallel(body: Any) -> Callable[..., Any]:
    """Turns `body(first, last, *args)` into `run(team, tiles, args)`, for use inside a kernel.

    `run` cuts `range(tiles)` into one contiguous chunk a thread, so that no two threads fault in the same page, and
    calls `body` on each. Results must not depend on where the cuts fall.
    `body` is an `inline` function. If it finds no memory on any thread, the kernel raises once all have ended.
    """

    @primitive
    def run(team: Any, tiles: Any, args: tuple[Any, ...]) -> None:
        chunks = convert(team, I64)
        job = (failure_flag(), chunks, convert(tiles, I64), args)
        values = trees.values_in(job)
        if any(value.type.lanes for value in values):
            raise TypeError("a vector cannot be passed to other threads")

        def work(first: Value, last: Value, slots: Value) -> None:
            own = [access.load_as(slots + 8 * position, value.type) for position, value in enumerate(values)]
            builder.function.failure, *rest = trees.with_values(job, own)
            _run_chunks(body, first, last, *rest)

        worker = Definition("worker", [I64, I64, BYTES], work)
        slots = Value(BYTES, builder.reserve(f"[{len(values)} x i64]"))
        for position, value in enumerate(values):
            access.store_as(slots + 8 * position, value)
        zero = constant(0, I64)
        one = constant(1, I64)

        def start_threads() -> None:
            call(_PARALLEL_FOR, I32, zero, chunks, one, Value(BYTES, f"@{worker.name}"), slots)

        choose(chunks > 1, start_threads, lambda: worker(zero, one, slots))
        abort_if(access.read(failure_flag()) != 0)

    return run
