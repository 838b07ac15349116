"""The choice of a back end, and the shortcut past the dispatcher."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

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
    assert type(reduce(DATA.as_subclass(Subclass))) is Subclass
    assert reduce(torch.complex(DATA, DATA).conj().imag).tolist() == [-1, -2]  # A lazily negated view.


def test_dual_tensors_are_refused_rather_than_given_no_tangent():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        reduce(torch.autograd.forward_ad.make_dual(DATA, DATA))


def test_a_default_device_does_not_move_results():
    with torch.device("meta"):
        assert reduce().tolist() == [1, 2]
