"""Counts the library's Python frames in a call, which unlike its time is the same on every machine."""

import contextlib
import sys

import torch
from torch.utils._pytree import tree_leaves

from .process import ROOT

MOST_FRAMES = 25

_OURS = ("<fanout", *(f"{ROOT / package}/" for package in ("ops", "autotune", "triton_kernels")))
_WARM_SIZES = (33, 34, 35, 36, 39, 42)  # Each remainder by 4. The new size's is on both sides, where a bucket may end.
_NEW_SIZE = 38


@contextlib.contextmanager
def entries():
    """Gives a list that gets, for each entry into the library, the names of all its frames until that returns."""
    found = []
    outermost = None

    def note(frame, event, _):
        nonlocal outermost
        if event == "call" and frame.f_code.co_filename.startswith(_OURS):
            if outermost is None:
                outermost = frame
                found.append([])
            found[-1].append(frame.f_code.co_qualname)
        elif event == "return" and frame is outermost:
            outermost = None

    sys.setprofile(note)
    try:
        yield found
    finally:
        sys.setprofile(None)


def _passes(call):
    with entries() as forward:
        results = call()
    outputs = [each for each in tree_leaves(results) if isinstance(each, torch.Tensor) and each.grad_fn]
    with entries() as backward:
        torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
    return forward, backward


def assert_few_frames(make_call, is_one_call, most=MOST_FRAMES):
    """Checks a warm call with a new length: plain, under autocast, and with its backward pass.

    Args:
        make_call: `make_call(size, trains)` gives a function without arguments.
        is_one_call: Whether that makes one public call, so that its whole backward pass counts as one.
        most: The bound, for a call that has one of its own.
    """
    excess = []
    for mode in ("plain", "autocast", "training"):
        for size in (*_WARM_SIZES, _NEW_SIZE):
            call = make_call(size, mode == "training")
            forward, backward = _passes(torch.autocast("cpu", torch.bfloat16)(call) if mode == "autocast" else call)
        assert forward, "no frame of the library ran"
        if is_one_call:
            backward = [[name for frames in backward for name in frames]]
        for stage, each in ((mode, forward), ("backward", backward)):
            excess += [f"{stage}: {len(frames)} frames: {' '.join(frames)}" for frames in each if len(frames) > most]
    assert not excess, "\n".join(excess)
