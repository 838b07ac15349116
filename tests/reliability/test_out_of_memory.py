"""With the address space capped, a call gives its result, its own error, or that of memory."""

import contextlib
import resource
from pathlib import Path

import pytest
import torch

import ops
from ops._cpu.jit import kernel
from ops._cpu.pointer import address_of, allocate, release
from tests.support.process import python


def address_space():
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


@contextlib.contextmanager
def spare(megabytes):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (address_space() + (megabytes << 20), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def scratch_of_a_parallel_body():
    arguments = torch.zeros(4, dtype=torch.int64), torch.ones(4, 1 << 20), torch.ones(1, 4, 1 << 20)
    assert (ops.switch_linear(*arguments) == 1 << 20).all()
    with spare(2), pytest.raises(torch.OutOfMemoryError, match="scratch of a CPU kernel"):
        ops.switch_linear(*arguments)
    assert (ops.switch_linear(*arguments) == 1 << 20).all()


@kernel
def _allocate_thrice(out, first_size, last_size):
    release(allocate(first_size, 0))
    first = allocate(first_size, 0)
    last = allocate(last_size, 0)
    out[0] = address_of(first) % 64 + address_of(last) % 64
    release(first)
    release(last)


def test_a_kernel_that_finds_no_memory_frees_what_it_holds():
    misalignment = torch.ones(1, dtype=torch.int64)
    _allocate_thrice(misalignment, 3, 5)
    assert misalignment == 0
    before = address_space()
    for _ in range(16):
        with pytest.raises(torch.OutOfMemoryError, match="scratch of a CPU kernel"):
            _allocate_thrice(misalignment, 1 << 24, 1 << 58)
    assert address_space() - before < 4 * (8 << 24)


def bad_values_that_name_a_large_size():
    data = torch.ones(3)
    unsorted = torch.tensor([7, 3, 400_000_000])
    q = ops.quantize(torch.ones(2))
    negative = torch.tensor([4_000_000_000, -1])
    calls = [
        (lambda: ops.segment_reduce(data, "sum", indices=unsorted), "must be sorted"),
        (lambda: ops.segment_softmax(data, indices=unsorted), "must be sorted"),
        (lambda: ops.compat.segment_coo(data, unsorted), "sort"),
        (lambda: ops.segment_expand(data[:2], lengths=negative), "must not be negative"),
        (lambda: ops.segment_expand(data[:2], offsets=torch.tensor([0, 5_000_000_000, 4_000_000_000])), "decrease"),
        (lambda: ops.quantized_repeat_interleave(q, negative, 0), "negative"),
    ]
    for backend in ("cpu", "portable"):
        for call, message in calls:
            with ops.use_backend(backend), spare(1024), pytest.raises(RuntimeError, match=message):
                call()


@pytest.mark.parametrize("check", [scratch_of_a_parallel_body, bad_values_that_name_a_large_size])
def test_in_a_process_of_its_own(check):
    """With one arena and a fixed threshold, glibc has no memory in reserve."""
    script = f"from {__name__} import {check.__name__} as check; check()"
    python("-c", script, MALLOC_ARENA_MAX=1, MALLOC_MMAP_THRESHOLD_=1 << 17)
