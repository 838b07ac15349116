"""How many threads a forked process can use.

GNU OpenMP gives a thread a pool of workers at its first parallel region. A fork copies the record of that pool but not
the workers, and the child's next parallel region waits for them for ever. A child that has inherited no pool, as
under `forkserver`, can start its own. LLVM's and Intel's OpenMP start afresh after any fork.

No function tells whether there is a pool, so this looks at the runtime's thread-local memory. It assumes no layout: a
new thread shows which words a parallel region sets. Where that fails, the child uses one thread.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from typing import Any

import torch

from .system_files import read_text

_WORDS = 16  # The pool's address is the 13th or 14th.
_RTLD_DI_TLS_MODID = 9
_PF_FORKNOEXEC = 0x40
# Among the fields of /proc/PID/stat that follow the name.
_FLAGS = 6
_STACK = 25


class _SymbolInfo(ctypes.Structure):
    _fields_ = (
        ("path", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def usable_threads() -> int:
    """`torch.get_num_threads()`, or 1 where a parallel region would never end."""
    threads = torch.get_num_threads()
    return 1 if _is_forked and threads > 1 and _has_lost_its_pool() else threads


@functools.cache
def _torch() -> Any:
    """Its extension module, through which the libraries that it links are searched."""
    return ctypes.CDLL(torch._C.__file__)


def _has_gnu_openmp() -> bool:
    return hasattr(_torch(), "GOMP_parallel") and not hasattr(_torch(), "__kmpc_fork_call")


def _thread_state() -> list[int] | None:
    """The first words of the calling thread's memory in GNU OpenMP, if the system can find it."""
    system = ctypes.CDLL(None)
    if not _has_gnu_openmp() or not all(hasattr(system, name) for name in ("dladdr", "dlinfo", "__tls_get_addr")):
        return None
    symbol = _SymbolInfo()
    if not system.dladdr(_torch().GOMP_parallel, ctypes.byref(symbol)):
        return None
    handle = ctypes.c_void_p(ctypes.CDLL(os.fsdecode(symbol.path))._handle)
    module_and_offset = (ctypes.c_size_t * 2)()
    if system.dlinfo(handle, _RTLD_DI_TLS_MODID, module_and_offset) or not module_and_offset[0]:
        return None
    locate = system["__tls_get_addr"]
    locate.restype = ctypes.POINTER(ctypes.c_size_t)
    return locate(module_and_offset)[:_WORDS]


def _words_of_a_pool() -> list[int]:
    found: list[int] = []

    def probe() -> None:
        _torch().omp_set_num_threads(2)  # This sets a word too, and starts no pool.
        before = _thread_state() or []
        _torch().GOMP_parallel(_torch().omp_get_thread_num, None, 2, 0)
        found.extend(position for position, word in enumerate(_thread_state() or []) if word and not before[position])

    thread = threading.Thread(target=probe)
    with contextlib.suppress(RuntimeError):  # No thread can be started.
        thread.start()
        thread.join()
    return found


@functools.cache
def _has_lost_its_pool() -> bool:
    if not _has_gnu_openmp():
        return False
    words = _words_of_a_pool()
    return _inherited is None or not words or any(_inherited[position] for position in words)


def _status(process: int | str, field: int) -> int:
    fields = read_text(f"/proc/{process}/stat").rpartition(")")[2].split()
    return int(fields[field]) if len(fields) > field else 0


def _was_forked_before_import() -> bool:
    """From a parent that may have had OpenMP. One that has adopted us has its stack elsewhere, and proves nothing."""
    if not _status("self", _FLAGS) & _PF_FORKNOEXEC:
        return False
    parent = os.getppid()
    libraries = read_text(f"/proc/{parent}/maps")
    return not libraries or "libgomp" in libraries or _status(parent, _STACK) != _status("self", _STACK)


def _note_fork() -> None:
    """As early as can be, since a pool that the child starts looks like an inherited one."""
    global _is_forked, _inherited
    _is_forked = True
    _inherited = _thread_state() if threading.get_native_id() == os.getpid() else None
    _has_lost_its_pool.cache_clear()


_is_forked = False
_inherited: list[int] | None = None  # The state of the thread that the fork copied.

if sys.platform == "linux":
    os.register_at_fork(after_in_child=_note_fork)
    if _was_forked_before_import():
        _note_fork()
