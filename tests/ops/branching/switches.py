"""Uses of `switch` that a compiler can get wrong, and their comparison with eager mode."""

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import ops


def with_gradients(result, inputs):
    leaves = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    if not leaves:
        return [result, *map(torch.zeros_like, wanted)]
    loss = sum((leaf * 1.5).sin().abs().sum() for leaf in leaves)
    return [result, *torch.autograd.grad(loss, wanted, materialize_grads=True)]


def assert_as_eager(function, *inputs, backend="aot_eager", indices=(0, 1, 2, -5, 99), parameters=(), **options):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(function, backend=counter, **{"fullgraph": True} | options)
    before = [tensor.detach().clone() for tensor in inputs]
    for index in map(torch.tensor, indices):
        assert_close(*(with_gradients(run(index, *inputs), [*inputs, *parameters]) for run in (compiled, function)))
    assert_close(list(inputs), before, rtol=0, atol=0)
    return counter.frame_count


def random(*shape, **options):
    return torch.randn(shape, requires_grad=True, **options)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


def needs_gradient_in_one_branch(index, x, w):
    return ops.switch(index, [torch.sin, torch.ones_like, torch.Tensor.detach], (x,))


def same_tensor_twice_and_views(index, x, w):
    return ops.switch(index, [lambda a, b, c: a * b + c, lambda a, b, c: b - c * x[2]], (x, x, x[1]))


def strides_differ(index, x, w):
    return ops.switch(index, [torch.exp, lambda x: x.t() * 2, lambda x: x[0].expand(4, 4)], (x,))


def closes_over_a_transpose(index, x, w):
    transposed = w.t()
    return ops.switch(index, [lambda x: x @ w.t(), lambda x: x @ transposed.tanh() + w, torch.neg], (x,))


def returns_operands_and_views(index, x, w):
    def twice(x):
        doubled = x * 2
        return doubled, doubled, doubled[2]

    return ops.switch(index, [lambda x: (x, w, x[1]), twice, lambda x: (x.t(), x, w[:, 3])], (x,))


def operands_whose_layout_the_compiler_chooses(index, x, w):
    image = F.conv2d(x.view(1, 4, 2, 2), w.view(4, 4, 1, 1))
    operands = (x.t() * 2, image, (w.t() + 1)[1:, ::2], x[0].sin().expand(4, 4), x[:, :1].t().cos())
    branches = [
        lambda a, b, c, d, e: (a @ d + c.sum(), b * 2, e),
        lambda a, b, c, d, e: (a * d, b.sin() * c[0], e.t().view(1, 4)),
    ]
    return ops.switch(index, branches, operands)


def mixed_leaves(index, x, w):
    branches = [
        lambda given: {"y": given["x"].sin(), "size": 2, "same": 7, "none": None, "ids": x.argmax(0), "mask": x > 0},
        lambda given: {"y": given["x"] * w, "size": 3, "same": 7, "none": None, "ids": w.argmin(0), "mask": w < 0},
    ]
    result = ops.switch(index, branches, [{"x": x}])
    return result, x.new_ones(result["size"]).sum()


def nested(index, x, w):
    return ops.switch(
        index, [torch.cos, lambda x: ops.switch(index - 1, [lambda y: y @ w, torch.tanh], (x * 2,))], (x,)
    )


def untaken_branch_gives_nan(index, x, w):
    return ops.switch(index.clamp(max=1), [torch.sin, torch.cos, lambda x: (-w.abs()).sqrt() * x], (x,))


def custom_backward_constants_and_local_edits(index, x, w):
    branches = [
        lambda x: StraightThrough.apply(x),
        lambda x: (x @ w).relu_(),
        lambda x: x * torch.tensor([1.0, 2, 3, 4]),
    ]
    return ops.switch(index, branches, (x,))


def no_operands_and_no_inputs(index, x, w):
    return x * ops.switch(index, [lambda: torch.ones(4), lambda: torch.arange(4.0)])


def reads_torch_state(index, x, w):
    def scaled(x):
        fan = nn.init._calculate_correct_fan(w, "fan_in")
        return x / fan if not torch.is_complex(x) and torch.get_autocast_dtype("cpu") == torch.bfloat16 else x

    return ops.switch(index, [scaled, torch.neg], (x,))


def dropout_that_is_off(index, x, w):
    def attention(x):
        return F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]

    return ops.switch(index, [attention, lambda x: F.dropout(x, training=False)], (x,))


def checkpointed_outside(index, x, w):
    return checkpoint(closes_over_a_transpose, index, x.sin(), w, use_reentrant=False).cos()


def checkpointed_inside(index, x, w):
    return ops.switch(index, [lambda x: checkpoint(torch.mm, x.sin(), w, use_reentrant=False), torch.neg], (x,))


def complex_data(index, x, w):
    z = torch.complex(x, w)
    return ops.switch(index, [torch.conj, lambda z: z @ z, torch.ones_like], (z,))


def our_other_ops(index, x, w):
    choice = (x[:, 0] > 0).long()
    branches = [
        lambda x: ops.switch_linear(choice, x, torch.stack([w, -w])),
        lambda x: ops.switch_rows(choice, [torch.sin, lambda rows: rows @ w], (x,)),
    ]
    return ops.switch(index, branches, (x,))


class Experts(nn.Module):
    def __init__(self, count=3):
        super().__init__()
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)) for _ in range(count))

    def forward(self, index, x):
        return ops.switch(index, self.experts, (x,))
