"""`switch` under export and the other tracers, against eager mode."""

import io

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import ops
from tests.ops.test_contract import Module

from .switches import (
    Experts,
    mixed_leaves,
    nested,
    returns_operands_and_views,
)

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def test_fake_tensors_and_make_fx():
    def function(index, x):
        return ops.switch(index, [torch.sin, lambda x: x.t()], (x,))

    with FakeTensorMode():
        assert function(torch.empty((), dtype=torch.int64), torch.empty(3, 3)).shape == (3, 3)
    x = torch.randn(3, 3)
    for mode in ("real", "symbolic"):
        assert_close(make_fx(function, tracing_mode=mode)(torch.tensor(0), x)(torch.tensor(1), x), x.t())


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_and_loads_all_branches(strict):
    model = Experts()
    file = io.BytesIO()
    shapes = (None, {0: torch.export.Dim("rows")})
    program = torch.export.export(model, (torch.tensor(0), torch.randn(5, 4)), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    x = torch.randn(9, 4)
    for index in map(torch.tensor, (-1, 1, 2, 3)):
        assert_close(loaded(index, x), model(index, x))


@pytest.mark.parametrize("function", [mixed_leaves, returns_operands_and_views, nested])
def test_export_of_closures_aliases_and_ints(function):
    x = torch.randn(4, 4)
    w = torch.randn(4, 4)
    program = torch.export.export(Module(function), (torch.tensor(0), x, w), strict=False).run_decompositions()
    for index in map(torch.tensor, range(3)):
        assert_close(program.module()(index, x, w), function(index, x, w))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_size_as_the_index(strict):
    model = Module(lambda x: ops.switch(x.shape[0] - 3, [torch.sin, torch.cos, torch.exp], (x,)))
    shapes = {"inputs": ({0: torch.export.Dim("rows")},)}
    program = torch.export.export(model, (torch.ones(4),), dynamic_shapes=shapes, strict=strict)
    for x in map(torch.randn, (2, 4, 9)):
        assert_close(program.module()(x), model(x))


def test_export_warns_that_an_int_keeps_one_branch():
    with pytest.warns(UserWarning, match="Index is a Python constant.*keeps only that"):
        torch.export.export(Experts(), (1, torch.randn(5, 4)), strict=False)
