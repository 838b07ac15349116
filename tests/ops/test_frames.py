"""Every public op, in every form, stays within a few Python frames of ours for a warm call with a new length."""

from functools import partial

import pytest
import torch

import ops
from tests.support.calls import all_calls
from tests.support.frames import MOST_FRAMES, assert_few_frames, entries

from .forms import FORMS, Inputs

CALLS = {call.name: call for call in all_calls()}
# `switch_rows` gathers each leaf by an op of its own, which is 6 frames under autograd. These calls have two leaves.
OWN_BOUNDS = dict.fromkeys(("switch_rows-gated", "switch_rows-routed"), MOST_FRAMES + 6)


def check_form(name, most=MOST_FRAMES):
    assert_few_frames(lambda size, trains: FORMS[name](Inputs(size, trains)), is_one_call=True, most=most)


def check_call(name, most):
    """Such a call may chain several public ones, each of which is counted by itself."""
    call = CALLS[name]

    def make_call(size, trains):
        needs_grad = trains and call.differentiable
        inputs = [each.detach().requires_grad_(needs_grad and each.is_floating_point()) for each in call.inputs(size)]
        return partial(call.function, *inputs)

    assert_few_frames(make_call, is_one_call=False, most=most)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("name", FORMS)
def test_a_form(name):
    check_form(name)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_of_the_contract(name):
    check_call(name, OWN_BOUNDS.get(name, MOST_FRAMES))


def test_atens_op_once_it_is_replaced():
    def make_call(size, trains):
        inputs = Inputs(size, trains)
        return partial(torch.segment_reduce, inputs.data(), "max", lengths=inputs.lengths)

    with ops.replace_aten():
        assert_few_frames(make_call, is_one_call=True)


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_every_public_name_has_a_form():
    called = {form(Inputs(8, trains=False)).func for form in FORMS.values()}
    public = {name: getattr(module, name) for module in (ops, ops.compat) for name in module.__all__}
    public |= {"QTensor": ops.QTensor.from_codes, "QBuffer": ops.QBuffer.q.fget}
    missing = {name for name, value in public.items() if value not in called}
    assert missing == {"Route", "compat", "install", "use_backend", "replace_aten"}  # No op, or tested above.


def test_a_first_call_exceeds_the_limit():
    """So the count sees the library's frames."""
    data = torch.ones(3, 1, 1, 1, 1, 1, 7)
    with entries() as found:
        ops.segment_reduce(data, "sum", lengths=torch.tensor([3]))
    (frames,) = found
    assert len(frames) > MOST_FRAMES
