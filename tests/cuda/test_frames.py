"""The limit on Python frames of `tests/ops/test_frames.py`, on the CUDA path."""

import pytest

from tests.ops.test_frames import CALLS, FORMS, check_call, check_form
from tests.ops.test_frames import OWN_BOUNDS as CPU_BOUNDS
from tests.support.compiled import outside_interpreter
from tests.support.driver import stand_in
from tests.support.frames import MOST_FRAMES
from tests.support.settings import default_settings

# Each form compiles kernels, so the others are slow tests.
QUICK = (
    "segment_reduce-sum",
    "gather_reduce-sum",
    "quantized_repeat-int8",
    "quantize_into-int8",
    "quantized_attention-int8",
    "switch_linear-one token",
)
# A launch of these families takes two or three frames.
OWN_BOUNDS = CPU_BOUNDS | {
    "switch_linear-torch.complex64": 34,  # Its complex gates take each of the backward's five launches twice.
    "switch_linear-quantized": 26,  # Its scales are trained, which takes a second backward and three more ops.
    "compat-scatter_std": 27,  # A sort, two reductions with their fix-ups, and a broadcast.
    "scatter_log_softmax-eps": 27,  # A sort, and six passes.
    "from_offsets-bags": 29,  # It expands and checks the offsets, and sorts twice.
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in FORMS])
@outside_interpreter
def test_a_form(name):
    with stand_in("cuda:90", counts_syncs=False), default_settings():
        check_form(name, OWN_BOUNDS.get(name, MOST_FRAMES))


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
@outside_interpreter
def test_a_call_of_the_contract(name):
    with stand_in("cuda:90", counts_syncs=False), default_settings():
        check_call(name, OWN_BOUNDS.get(name, MOST_FRAMES))
