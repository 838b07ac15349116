"""Each patch of Inductor is applied on the torch versions that have its fault, and for `switch` alone."""

import pytest
import torch

import ops
from ops._torch_private import inductor

from .switches import (
    assert_as_eager,
    closes_over_a_transpose,
    operands_whose_layout_the_compiler_chooses,
    random,
    same_tensor_twice_and_views,
)


@pytest.fixture(autouse=True)
def compiles_afresh(fresh_compiler):
    """Inductor's caches do not know which patches were on."""
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def goes_wrong(function):
    try:
        assert_as_eager(function, random(4, 4), random(4, 4), backend="inductor")
    except AssertionError:
        return True
    return False


@pytest.mark.parametrize(
    ("patch", "functions"),
    [
        ("CHANGES_STRIDES", [operands_whose_layout_the_compiler_chooses]),
        ("OVERWRITES_INPUTS", [closes_over_a_transpose, same_tensor_twice_and_views]),
    ],
)
def test_without_a_patch_its_fault_shows_exactly_where_it_is_applied(patch, functions, monkeypatch):
    is_applied = getattr(inductor, patch)
    monkeypatch.setattr(inductor, patch, False)
    assert any(map(goes_wrong, functions)) == is_applied


def test_other_control_flow_is_compiled_as_ever(monkeypatch):
    class Asked(list):
        def __bool__(self):
            self.append(True)
            return True

    def function(index, x):
        return ops.switch(index, [torch.sin, torch.cos], (x,)) + torch.cond(index > 0, torch.exp, torch.neg, (x,))

    asked = Asked()
    monkeypatch.setattr(inductor, "CHANGES_STRIDES", asked)
    assert_as_eager(function, torch.ones(3), backend="inductor", indices=(0, 1))
    assert len(asked) == 1
