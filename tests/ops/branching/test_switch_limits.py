"""What a compiled branch cannot do, as docs/branching.md lists it."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ops

from .switches import assert_as_eager, mixed_leaves, random, with_gradients

pytestmark = pytest.mark.usefixtures("fresh_compiler")


STATE = torch.zeros(4)
LOG = []

BREAK_THE_GRAPH = {
    "dropout": (F.dropout, "branch1 draws random numbers"),
    "random in a checkpoint": (lambda x: checkpoint(F.dropout, x, use_reentrant=False), "branch1 draws random numbers"),
    "attention dropout": (
        lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.5)[0, 0],
        "branch1 draws random numbers",
    ),
    "edits an operand": (lambda x: x[0].add_(1) + x, "branch1 cannot be compiled.*mutate its inputs"),
    "edits a buffer": (lambda x: STATE.add_(1) + x, "branch1 cannot be compiled.*mutate its inputs"),
    "edits through data": (lambda x: STATE.data.add_(1) + x, "branch1 cannot be compiled.*mutate its inputs"),
    "batch norm": (lambda x: F.batch_norm(x, STATE, torch.ones(4), training=True), "branch1 .*mutate its inputs"),
    "edits a shape": (lambda x: x.t_() + 1, "branch1 cannot be compiled.*mutate its inputs"),
    "edits a list": (lambda x: LOG.append(1) or x, "branch1 cannot be compiled.*Python state"),
    "reads a value": (lambda x: x if x.sum() > 0 else -x, "branch1 cannot be compiled.*break the graph"),
}
ONLY_WITH_GRADIENTS = {"edits an operand", "edits a buffer", "edits through data", "batch norm"}


@pytest.mark.parametrize(
    ("name", "needs_gradient"),
    [(name, on) for name in BREAK_THE_GRAPH for on in (False, True) if on or name not in ONLY_WITH_GRADIENTS],
)
def test_fullgraph_refuses(name, needs_gradient):
    branch, message = BREAK_THE_GRAPH[name]
    compiled = torch.compile(
        lambda i, x: ops.switch(i, [torch.neg, branch], (x * 1,)), backend="aot_eager", fullgraph=True
    )
    with torch.set_grad_enabled(needs_gradient), pytest.raises(RuntimeError, match=message):
        compiled(torch.tensor(0), random(4, 4))


@pytest.mark.parametrize("name", ["dropout", "edits a buffer", "edits a list"])
def test_without_fullgraph_they_run_as_in_eager_mode(name):
    def function(index, x):
        return ops.switch(index, [torch.neg, BREAK_THE_GRAPH[name][0]], (x * 1,)) + 1

    x = random(4, 4)
    outcomes = []
    for run in (function, torch.compile(function, backend="aot_eager")):
        STATE.zero_()
        LOG.clear()
        torch.manual_seed(0)
        results = [with_gradients(run(torch.tensor(index), x), [x]) for index in (0, 1, 0, 1)]
        outcomes.append([results, STATE.clone(), len(LOG)])
    assert_close(*outcomes)


def test_without_fullgraph_ints_that_differ_are_right():
    assert_as_eager(mixed_leaves, random(4, 4), random(4, 4), fullgraph=False, indices=(0, 1))


def test_other_tensor_subclasses_are_refused():
    from torch.testing._internal.two_tensor import TwoTensor

    compiled = torch.compile(lambda i, x: ops.switch(i, [torch.neg, torch.abs], (x,)), backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="cannot read a TwoTensor"):
        compiled(torch.tensor(0), TwoTensor(torch.ones(2), torch.ones(2)))


@pytest.mark.parametrize(
    ("branch", "message"),
    [
        (lambda x: x, "Unmatched output spec from torch.switch branches: branch1 returns another pytree"),
        (lambda x: (x.double(), None), "result 0 of branch1 is a torch.float64 tensor of rank 2"),
        (lambda x: (x[0], None), "result 0 of branch1 is a torch.float32 tensor of rank 1"),
        (lambda x: (x, 1), "result 1 of branch1 is int; expected NoneType"),
        (lambda x: (x[:2], None), r"must agree in size where gradients are needed.*\[2, 4\]; expected \[4, 4\]"),
        (lambda x: (x, "text"), "must return tensors, ints or None"),
    ],
)
def test_branches_that_disagree_are_refused(branch, message):
    compiled = torch.compile(
        lambda i, x: ops.switch(i, [lambda x: (x, None), branch], (x,)), backend="eager", fullgraph=True
    )
    with pytest.raises(RuntimeError, match=message):
        compiled(torch.tensor(0), random(4, 4))
