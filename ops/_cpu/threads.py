"""Runs a kernel's tiles on torch's own OpenMP threads.

numba's `parallel=True` takes seconds to compile, keeps a thread count of its own, and aborts in a forked child. A
second pool would also fight torch's threads, which spin for a while after each op. So a kernel calls `GOMP_parallel` in
the OpenMP runtime that torch has loaded. Where there is none, and in a forked child, the tiles run on one thread.
"""

import ctypes
import os
from types import SimpleNamespace
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.callconv import RETCODE_USEREXC, excinfo_ptr_t
from numba.extending import intrinsic

from autotune.devices import is_forked

Team = tuple[int, ...]
"""The addresses of `_FUNCTIONS`, and then the number of threads to ask for."""

_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
_BYTES_PER_THREAD = 128 << 10  # Below this, waking a thread costs more than it saves.
ALONE: Team = (0, 0, 0, 1)
_WORD, _LONG = ir.IntType(32), ir.IntType(64)


def _find_openmp() -> Any:
    # Looking in torch's extension module searches the libraries that it links, whatever their names.
    library = ctypes.CDLL(torch._C.__file__)
    if is_forked() or not all(hasattr(library, name) for name in _FUNCTIONS):
        return ()
    return tuple(ctypes.cast(getattr(library, name), ctypes.c_void_p).value for name in _FUNCTIONS)


def _forget_openmp() -> None:
    global _openmp
    _openmp = ()


_openmp = _find_openmp()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_openmp)


def team(moved_bytes: int) -> Team:
    """The threads for a kernel that moves so many bytes: at most `torch.get_num_threads()`."""
    if moved_bytes < 2 * _BYTES_PER_THREAD or not _openmp:
        return ALONE
    return *_openmp, min(torch.get_num_threads(), moved_bytes // _BYTES_PER_THREAD)


def parallel(body: Any) -> Any:
    """Turns `body(first, last, *args)` into `run(team, tiles, args)`, for use inside a kernel.

    `run` cuts `range(tiles)` into one contiguous share a thread, so that no two threads fault in the same page, and
    calls `body` on each. Results must not depend on where the cuts fall.
    `body` is an `inline` function. If it raises on any thread, `run` raises the same once all have ended.
    """

    @intrinsic(prefer_literal=True)
    def run(typing: Any, team: Any, tiles: Any, args: Any) -> Any:
        body_type = typing.resolve_value_type(body)
        body_signature = typing.resolve_function_type(body_type, (types.int64, types.int64, *args), {})

        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
            openmp, _, _, threads = cgutils.unpack_tuple(builder, values[0])
            failure = cgutils.alloca_once_value(builder, excinfo_ptr_t(None))
            job = cgutils.make_anonymous_struct(builder, [*values, failure])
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
            with builder.if_then(cgutils.is_not_null(builder, exception := builder.load(failure)), likely=False):
                status = SimpleNamespace(code=RETCODE_USEREXC, excinfoptr=exception)
                context.call_conv.return_status_propagate(builder, status)

        return types.none(team, types.int64, args), generate

    return run


def _define_worker(context: Any, module: ir.Module, job_type: ir.Type, body: Any, arg_types: Any) -> ir.Function:
    """What each thread runs. Thread `i` takes share `i`, as in torch's ops, so it finds its data in its own cache."""
    worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t]), module.get_unique_name("worker"))
    worker.linkage = "internal"
    worker.attributes.add("noinline")
    builder = ir.IRBuilder(worker.append_basic_block())
    job = builder.bitcast(worker.args[0], job_type.as_pointer())
    team, tiles, args, failure = (builder.load(cgutils.gep_inbounds(builder, job, 0, field)) for field in range(4))
    _, *queries, threads = cgutils.unpack_tuple(builder, team)

    slots = [cgutils.alloca_once_value(builder, _LONG(alone)) for alone in (0, 1)]
    with builder.if_then(builder.icmp_signed(">", threads, _LONG(1))):  # OpenMP may give fewer than were asked for.
        for query, slot in zip(queries, slots, strict=True):
            function = builder.inttoptr(query, ir.FunctionType(_WORD, []).as_pointer())
            builder.store(builder.sext(builder.call(function, []), _LONG), slot)
    share, shares = map(builder.load, slots)

    cuts = [builder.sdiv(builder.mul(index, tiles), shares) for index in (share, builder.add(share, _LONG(1)))]
    given = zip(cgutils.unpack_tuple(builder, args), arg_types, body.signature.args[2:], strict=True)
    values = [context.cast(builder, value, source, target) for value, source, target in given]
    status, _ = context.call_internal_no_propagate(builder, body.fndesc, body.signature, [*cuts, *values])
    with builder.if_then(status.is_error, likely=False):
        builder.store_atomic(status.excinfoptr, failure, "monotonic", 8)
    builder.ret_void()
    return worker
