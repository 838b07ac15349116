"""The choice of a back end, and the shortcut past the dispatcher."""

import functools

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._vmap_internals import _vmap
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import ops
from ops._core.backends import backend_for
from ops.segments.backends import cpu
from tests.support.process import python

DATA = torch.ones(3)
LENGTHS = torch.tensor([1, 2])


def reduce(data=DATA):
    return ops.segment_reduce(data, "sum", lengths=LENGTHS)


@pytest.mark.parametrize(("value", "name"), [("", "cpu"), ("auto", "cpu"), ("PORTABLE", "portable"), (" Cpu ", "cpu")])
def test_the_setting(monkeypatch, value, name):
    monkeypatch.setenv("FANOUT_BACKEND", value)
    assert backend_for(DATA.device) == name


def test_an_unknown_name_lists_the_known_ones(monkeypatch):
    known = "unknown value 'cuda'; expected one of auto, triton, cpu, portable"
    with pytest.raises(RuntimeError, match=f"use_backend: {known}"), ops.use_backend("cuda"):
        pass
    monkeypatch.setenv("FANOUT_BACKEND", "cuda")
    with pytest.raises(RuntimeError, match=f"FANOUT_BACKEND: {known}"):
        reduce()


def test_blocks_nest_and_win_over_the_setting(monkeypatch):
    monkeypatch.setenv("FANOUT_BACKEND", "portable")
    with ops.use_backend("auto"):
        with ops.use_backend("Portable"):
            assert backend_for(DATA.device) == "portable"
        assert backend_for(DATA.device) == "cpu"
    assert backend_for(DATA.device) == "portable"


def test_triton_refuses_cpu_tensors_without_the_interpreter():
    script = "import ops, torch; ops.segment_reduce(torch.ones(1), 'sum', lengths=torch.tensor([1]))"
    done = python("-c", script, check=False, FANOUT_BACKEND="triton", TRITON_INTERPRET=None)
    assert "RuntimeError: the triton back end needs tensors on a GPU" in done.stderr


def test_a_kernel_that_fails_raises(monkeypatch):
    reduce()
    for key in list(cpu.kernels.reduce):
        monkeypatch.setitem(cpu.kernels.reduce, key, lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        reduce()


def test_function_modes_subclasses_and_tracers_see_the_ops():
    seen = []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    class Subclass(torch.Tensor):
        pass

    with Mode():
        reduce()
    assert "fanout.segment_reduce.v3" in seen
    assert [type(reduce(DATA.as_subclass(Subclass))) for _ in range(2)] == [Subclass, Subclass]
    assert reduce(torch.complex(DATA, DATA).conj().imag).tolist() == [-1, -2]  # A lazily negated view.


def test_a_fake_mode_sees_a_call_that_has_a_plan():
    reduce()
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert isinstance(reduce(), FakeTensor)


def test_selective_checkpointing_saves_a_call_that_has_a_plan():
    data = DATA.clone().requires_grad_()
    seen = []

    def policy(ctx, op, *args, **kwargs):
        seen.append(op)
        return CheckpointPolicy.MUST_SAVE

    def squares(data):
        return reduce(data).square().sum()

    squares(data)
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    checkpoint(squares, data, use_reentrant=False, context_fn=contexts).backward()
    assert torch.ops.fanout.segment_reduce.v3 in seen
    assert data.grad.tolist() == [2, 4, 4]


def test_nested_legacy_vmaps():
    data = torch.arange(18.0).view(2, 3, 3)
    expected = torch.stack([data[..., 0], data[..., 1] + data[..., 2]], -1)
    assert torch.equal(_vmap(_vmap(reduce))(data), expected)
    lengths = torch.tensor([[1, 2], [3, 0]])
    pairs = _vmap(lambda own: _vmap(lambda row: ops.segment_reduce(row, "sum", lengths=own))(data[0]))(lengths)
    assert pairs.tolist() == [[[0, 3], [3, 9], [6, 15]], [[3, 0], [12, 0], [21, 0]]]


def test_dual_tensors_are_refused_rather_than_given_no_tangent():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        reduce(torch.autograd.forward_ad.make_dual(DATA, DATA))


def test_a_default_device_does_not_move_results():
    with torch.device("meta"):
        assert reduce().tolist() == [1, 2]
