"""Notices each read of a tensor's values that would make the host wait for a GPU.

Modes would send the ops another way than a user's calls go. So this hooks the ATen ops in which CUDA's kernels wait,
and the three methods that read memory without an op.
"""

import contextlib
import sys
import threading
import weakref
from pathlib import Path
from unittest import mock

import torch

import ops
from ops._torch_private.dispatcher import unregister

_LIBRARY = tuple(f"{Path(ops.__file__).parents[1] / name}/" for name in ("ops", "autotune", "triton_kernels"))
_WAITING = (
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave.Tensor"),
    *("_unique2", "unique_consecutive", "unique_dim"),
)
_READING_ON_THE_CPU_ALONE = ("_assert_async", "_assert_async.msg")
_KEY = torch._C.DispatchKey.BackendSelect  # Every call passes it, and nothing of these ops is registered there.
_BELOW = torch._C._dispatch_keyset_full_after(_KEY)

_thread = threading.local()
_on_host = weakref.WeakSet()


def on_host(tensor):
    """Marks its memory as the host's, and gives it. What is computed from it counts as the device's again."""
    _on_host.add(tensor.untyped_storage())
    return tensor


@contextlib.contextmanager
def unwatched():
    """For what a GPU would do by itself."""
    was_inside = getattr(_thread, "is_inside", False)
    _thread.is_inside = True
    try:
        yield
    finally:
        _thread.is_inside = was_inside


def _is_in_library():
    """What it has torch or PyG do counts. What transformers reads for any attention, through our wrappers, does not."""
    frame = sys._getframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("transformers."):
        if frame.f_code.co_filename.startswith(_LIBRARY):
            return True
        frame = frame.f_back
    return False


def _waits(tensor):
    if getattr(_thread, "is_inside", False) or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return tensor.is_cpu and _is_in_library() and tensor.untyped_storage() not in _on_host


def _kernel(name, note):
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")

    def run(keys, tensor, *args, **kwargs):
        if name in _WAITING and kwargs.get("output_size") is None and _waits(tensor):
            note(packet)
        with unwatched():
            return op.redispatch(keys & _BELOW, tensor, *args, **kwargs)

    return run


def _method(name, note):
    original = getattr(torch.Tensor, name)

    def read(tensor, *args, **kwargs):
        result = original(tensor, *args, **kwargs)
        if torch.compiler.is_compiling() or not _waits(tensor):
            return result
        note(name)
        return on_host(result.clone()) if name == "cpu" else result

    return read


@contextlib.contextmanager
def watched(note):
    """Calls `note(name)` for each such read that is made during a call of the library."""
    library = torch.library.Library("aten", "IMPL")
    with contextlib.ExitStack() as stack:
        stack.callback(unregister, library)
        for name in (*_WAITING, *_READING_ON_THE_CPU_ALONE):
            library.impl(name, _kernel(name, note), _KEY.name, with_keyset=True)
        for name in ("tolist", "numpy", "cpu"):
            stack.enter_context(mock.patch.object(torch.Tensor, name, _method(name, note)))
        yield
