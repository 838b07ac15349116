"""Fills new tensors with NaN or the like, so that an element which no kernel wrote shows."""

import contextlib
import ctypes

import torch


@contextlib.contextmanager
def poisoned_memory(on_gpu=False):
    """glibc fills the host's memory with ones. On a GPU, torch's deterministic mode fills each `empty`."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda option, value: None)
    mallopt(-6, 0x100)  # M_PERTURB: new memory gets the complement of the low byte.
    if on_gpu:
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        mallopt(-6, 0)
        if on_gpu:
            torch.use_deterministic_algorithms(False)
