"""Shapes that depend on values, symbolic shapes, Inductor, and `vmap` over the bounds."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import ops


@pytest.mark.parametrize(("form", "extra"), [("lengths", 0), ("offsets", 1)])
def test_meta_and_symbolic_shapes(form, extra):
    def function(data, bounds):
        output = ops.segment_reduce(data, "max", axis=1, **{form: bounds})
        return output, ops.segment_reduce_backward(output, output, data, "max", axis=1, **{form: bounds})

    data = torch.empty(3, 11, 4)
    bounds = torch.empty(3, 6 + extra, dtype=torch.int32)
    assert [result.shape for result in function(data.to("meta"), bounds.to("meta"))] == [(3, 6, 4), (3, 11, 4)]
    graph = make_fx(function, tracing_mode="symbolic")(data, bounds).graph
    data, bounds = (node.meta["val"] for node in graph.find_nodes(op="placeholder"))
    output, gradient = (node.meta["val"] for node in graph.output_node().args[0])
    assert output.size(1).node.expr == bounds.size(1).node.expr - extra
    assert gradient.size(1).node.expr == data.size(1).node.expr
    assert output.size(1).node.expr.free_symbols
    assert gradient.size(1).node.expr.free_symbols


def test_meta_tensors_need_the_size():
    values = torch.empty(3, device="meta")
    bounds = torch.empty(3, dtype=torch.int64, device="meta")
    with pytest.raises(RuntimeError, match="give num_segments"):
        ops.segment_reduce(values, "sum", indices=bounds)
    with pytest.raises(RuntimeError, match="give size"):
        ops.segment_expand(values, lengths=bounds)


def test_inductor_with_sizes_that_depend_on_values():
    def function(data, indices, lengths):
        pooled = ops.segment_reduce(ops.segment_softmax(data, indices=indices) * data, "max", indices=indices)
        return ops.segment_expand(pooled, lengths=lengths)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for call, lengths in enumerate([torch.tensor([2, 1, 4, 2]), torch.tensor([5, 1, 1, 3, 2, 1])]):
        data = torch.randn(int(lengths.sum()), 3, requires_grad=True)
        indices = torch.repeat_interleave(lengths)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            result = compiled(data, indices, lengths)
        expected = function(data, indices, lengths)
        assert_close(result, expected)
        assert_close(*(torch.autograd.grad(output.square().sum(), data) for output in (result, expected)))


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_softmax_over_indices_runs_and_trains_on_any_number_of_segments(requires_grad, strict):
    class Softmax(torch.nn.Module):
        def forward(self, data, indices):
            return ops.segment_softmax(data, indices=indices)

    example = (torch.randn(5, 2, requires_grad=requires_grad), torch.tensor([0, 0, 1, 1, 1]))
    exported = torch.export.export(Softmax(), example, strict=strict).module()
    data = torch.randn(5, 2, requires_grad=True)
    indices = torch.tensor([0, 2, 2, 7, 7])
    with torch.no_grad():
        assert_close(exported(data, indices), Softmax()(data, indices))
    assert_close(*(torch.autograd.grad(each(data, indices).square().sum(), data) for each in (exported, Softmax())))


@pytest.mark.usefixtures("fresh_compiler")
def test_one_graph_takes_a_count_from_values_and_a_changing_empty():
    def function(data, ids, empty):
        return ops.segment_reduce(data, "max", route=ops.route(ids, ids.max().item() + 1), empty=empty)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for empty in (0.5, 1.5, 2.5):
        assert compiled(torch.tensor([1.0, 2.0]), torch.tensor([2, 0]), empty).tolist() == [2, empty, 1]


def test_a_compiled_call_still_checks_the_bounds():
    compiled = torch.compile(ops.segment_reduce, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="lengths must sum to the number of rows, 3, got 4"):
        compiled(torch.ones(3), "sum", lengths=torch.tensor([2, 2]))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("data_dim", [None, 0])
def test_vmap_over_the_bounds(axis, data_dim):
    def function(data, lengths):
        return ops.segment_expand(
            ops.segment_reduce(data, "max", lengths=lengths, axis=axis), lengths=lengths, axis=axis, size=5
        )

    data = torch.randn(3, 5, 5)
    lengths = torch.tensor([[1, 4], [3, 2], [5, 0]])
    expected = torch.stack([function(data[0 if data_dim is None else i], lengths[i]) for i in range(3)])
    assert_close(torch.vmap(function, (data_dim, 1))(data[0] if data_dim is None else data, lengths.T), expected)


def test_vmap_over_the_bounds_needs_the_size():
    bounds = torch.tensor([[0, 1], [1, 1]])
    with pytest.raises(RuntimeError, match="give num_segments"):
        torch.vmap(lambda indices: ops.segment_reduce(torch.ones(2), "sum", indices=indices))(bounds)
    with pytest.raises(RuntimeError, match="give size"):
        torch.vmap(lambda lengths: ops.segment_expand(torch.ones(2), lengths=lengths))(bounds)


def test_backward_inside_a_compiled_function_is_not_traced():
    def step(data, lengths):
        ops.segment_reduce(data, "max", lengths=lengths).sum().backward()

    torch.compiler.reset()
    data = torch.tensor([1.0, 3, 2], requires_grad=True)
    counter = CompileCounter()
    torch.compile(step, backend=counter)(data, torch.tensor([2, 1]))
    assert data.grad.tolist() == [0, 1, 1]
    assert counter.frame_count == 1
