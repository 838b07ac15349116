"""Runs a kernel's tiles on torch's own OpenMP threads.

numba's `parallel=True` takes seconds to compile, keeps a thread count of its own, and aborts in a forked child. A
second pool would also fight torch's threads, which spin for a while after each op. So a kernel calls `GOMP_parallel` in
the OpenMP runtime that torch has loaded. Where there is none, and in a forked child, the tiles run on one thread.
"""

import ctypes
import os
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from autotune.devices import is_forked

Team = tuple[int, int]
"""The address of `GOMP_parallel`, and the number of threads to ask it for."""

_BYTES_PER_THREAD = 128 << 10  # Below this, waking a thread costs more than it saves.
_ALONE: Team = (0, 1)
_WORD, _LONG = ir.IntType(32), ir.IntType(64)


def _find_openmp() -> int:
    # Looking in torch's extension module searches the libraries that it links, whatever their names.
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return 0 if function is None or is_forked() else ctypes.cast(function, ctypes.c_void_p).value or 0


def _forget_openmp() -> None:
    global _openmp
    _openmp = 0


_openmp = _find_openmp()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_openmp)


def team(moved_bytes: int) -> Team:
    """The threads for a kernel that moves so many bytes: at most `torch.get_num_threads()`."""
    if moved_bytes < 2 * _BYTES_PER_THREAD or not _openmp:
        return _ALONE
    return _openmp, min(torch.get_num_threads(), moved_bytes // _BYTES_PER_THREAD)


def parallel(body: Any) -> Any:
    """Turns `body(first, last, *args)` into `run(team, tiles, args)`, for use inside a kernel.

    `run` cuts `range(tiles)` into one contiguous share a thread, so that no two threads fault in the same page, and
    calls `body` on each. Results must not depend on where the cuts fall.
    `body` is an `inline` function and never raises.
    """

    @intrinsic(prefer_literal=True)
    def run(typing: Any, team: Any, tiles: Any, args: Any) -> Any:
        body_type = typing.resolve_value_type(body)
        body_signature = typing.resolve_function_type(body_type, (types.int64, types.int64, *args), {})

        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
            openmp, threads = cgutils.unpack_tuple(builder, values[0])
            job = cgutils.make_anonymous_struct(builder, [_LONG(0), threads, values[1], values[2]])
            job_address = builder.bitcast(cgutils.alloca_once_value(builder, job), cgutils.voidptr_t)
            compiled = body.overloads[body_signature.args]
            context.add_linking_libs([compiled.library])
            worker = _define_worker(context, builder.module, job.type, compiled, args)
            with builder.if_else(builder.icmp_signed(">", threads, _LONG(1))) as (together, alone):
                with together:
                    start = ir.FunctionType(ir.VoidType(), [worker.type, cgutils.voidptr_t, _WORD, _WORD])
                    arguments = [worker, job_address, builder.trunc(threads, _WORD), _WORD(0)]
                    builder.call(builder.inttoptr(openmp, start.as_pointer()), arguments)
                with alone:
                    builder.call(worker, [job_address])
            return context.get_dummy_value()

        return types.none(team, types.int64, args), generate

    return run


def _define_worker(context: Any, module: ir.Module, job_type: ir.Type, body: Any, arg_types: Any) -> ir.Function:
    """What each thread runs. It claims shares until none is left, as OpenMP may give fewer threads than asked for."""
    worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t]), module.get_unique_name("worker"))
    worker.linkage = "internal"
    worker.attributes.add("noinline")
    entry, claim, work, done = (worker.append_basic_block(name) for name in ("entry", "claim", "work", "done"))

    builder = ir.IRBuilder(entry)
    job = builder.bitcast(worker.args[0], job_type.as_pointer())
    shares, tiles, args = (builder.load(cgutils.gep_inbounds(builder, job, 0, field)) for field in (1, 2, 3))
    builder.branch(claim)

    builder.position_at_end(claim)
    share = builder.atomic_rmw("add", cgutils.gep_inbounds(builder, job, 0, 0), _LONG(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", share, shares), work, done)

    builder.position_at_end(work)
    cuts = [builder.sdiv(builder.mul(index, tiles), shares) for index in (share, builder.add(share, _LONG(1)))]
    given = zip(cgutils.unpack_tuple(builder, args), arg_types, body.signature.args[2:], strict=True)
    values = [context.cast(builder, value, source, target) for value, source, target in given]
    context.call_internal_no_propagate(builder, body.fndesc, body.signature, [*cuts, *values])
    builder.branch(claim)

    builder.position_at_end(done)
    builder.ret_void()
    return worker
