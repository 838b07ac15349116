"""Watches every load and store that a kernel makes in Triton's interpreter."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass, field
from types import ModuleType
from unittest import mock

import numpy as np
import torch


@dataclass
class Launch:
    """One kernel launch: its arguments by name, and for each program the addresses it touched, by element size."""

    name: str
    arguments: dict
    programs: int
    loads: dict = field(default_factory=lambda: defaultdict(list))
    stores: dict = field(default_factory=lambda: defaultdict(list))

    def bytes_by_program(self):
        """An address counts once for each program that reads it, and once for each that writes it."""
        moved = np.zeros(self.programs, dtype=np.int64)
        for (program, size), addresses in (*self.loads.items(), *self.stores.items()):
            moved[program] += size * np.unique(np.concatenate(addresses)).size
        return moved


def bytes_moved(launches):
    return sum(int(launch.bytes_by_program().sum()) for launch in launches)


def _by_byte(accesses, tensor):
    start = tensor.data_ptr()
    counts = np.zeros(tensor.nbytes, dtype=np.int64)
    for (_, size), addresses in accesses:
        offsets = np.concatenate(addresses).astype(np.int64) - start
        offsets = offsets[(offsets >= 0) & (offsets < tensor.nbytes)]
        np.add.at(counts, (offsets[:, None] + np.arange(size)).ravel(), 1)
    return counts


def writes_by_byte(launches, tensor):
    """How often each byte of the contiguous `tensor` was written. Launches keep their tensors, so none is reused."""
    return _by_byte([access for launch in launches for access in launch.stores.items()], tensor)


def reads_by_byte(launches, tensor):
    return _by_byte([access for launch in launches for access in launch.loads.items()], tensor)


def _do_nothing(*args):
    pass


def _extents(arguments):
    for value in arguments:
        if isinstance(value, tuple):
            yield from _extents(value)
        elif isinstance(value, torch.Tensor) and value.numel():
            span = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
            yield value.data_ptr(), value.data_ptr() + span * value.element_size()


@contextlib.contextmanager
def watch(keep=True):
    """Yields the list of launches. An access outside the launch's tensors raises before it happens."""
    from triton.runtime import interpreter

    launches = []
    running = {}
    patched = {}
    execute = interpreter.GridExecutor.__call__
    patch_language = interpreter._patch_lang

    def record_launch(executor, *args, **kwargs):
        arguments = dict(zip(executor.arg_names, args, strict=False)) | kwargs
        extents = np.array(list(_extents(arguments.values())), dtype=np.uint64).reshape(-1, 2)
        running.update(launch=Launch(executor.fn.__name__, arguments, executor.grid[0]), extents=extents)
        if keep:
            launches.append(running["launch"])
        patched.clear()
        return execute(executor, *args, **kwargs)

    def patch_once(function):
        """The interpreter patches `triton.language` anew for every call in a kernel, which takes most of its time."""
        modules = frozenset(value.__name__ for value in function.__globals__.values() if isinstance(value, ModuleType))
        if (modules := modules & {"triton.language", "triton.language.core"}) not in patched:
            patched[modules] = patch_language(function)
        return patched[modules]

    def watched(method, direction, mask_position):
        original = getattr(interpreter.InterpreterBuilder, method)

        def access(builder, pointers, *args, **kwargs):
            addresses = pointers.data[np.broadcast_to(args[mask_position].data, pointers.data.shape).astype(bool)]
            size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
            starts, ends = running["extents"].T[:, :, None]
            if not ((addresses >= starts) & (addresses + size <= ends)).any(axis=0).all():
                raise AssertionError(
                    f"{running['launch'].name} {direction} out of bounds in program {builder.grid_idx[0]}"
                )
            if keep:
                getattr(running["launch"], direction)[builder.grid_idx[0], size].append(addresses)
            return original(builder, pointers, *args, **kwargs)

        return mock.patch.object(interpreter.InterpreterBuilder, method, access)

    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", record_launch),
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        # The overflow check asserts only in debug mode, yet is computed for every sum, at twice the cost of all else.
        mock.patch.object(type(interpreter.interpreter_semantic), "binary_op_sanitize_overflow_impl", _do_nothing),
        watched("create_masked_load", "loads", 0),
        watched("create_masked_store", "stores", 1),
    ):
        yield launches
