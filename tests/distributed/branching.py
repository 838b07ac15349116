"""Checks of the branching ops on DTensors."""

import itertools

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import ops

from .compare import PLAIN, P, R, S, compare, distribute


def _linear(index, x, weight, bias=None, gates=None):
    return ops.switch_linear(index, x, weight, bias, gates=gates)


def _calls(rows=5, branches=3, out=3, features=5):
    """The arguments of every form of call. Some entries name no branch."""
    forms = [
        ((), (), 4),
        ((rows,), (), 3),
        ((rows,), (), 5),
        ((rows, 2), (), 4),
        ((rows, 2), (), 5),
        ((rows, 2), (2,), 5),
    ]
    for index, choices, count in forms:
        shapes = [(rows, *choices, features), (branches, out, features), (branches, out), index]
        floats = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
        yield [torch.randint(-1, branches + 1, index) if index else torch.tensor(branches - 1), *floats][:count]


def _without_collectives(mesh, inputs, placements, gives):
    return compare(mesh, _linear, inputs, placements[: len(inputs)], gives=gives, collectives=(0, 0))


def rows_need_no_collective(mesh):
    for inputs, index in itertools.product([*_calls(), *_calls(rows=1)], (PLAIN, R, S(0))):
        index = index if inputs[0].ndim else PLAIN
        grads = _without_collectives(mesh, inputs, (index, S(0), R, R, S(0)), S(0))
        assert [grad.placements for grad in grads[:2]] == [(S(0),), (P,)]


def output_features_need_no_collective(mesh):
    for inputs in [*_calls(), *_calls(out=1)]:
        _without_collectives(mesh, inputs, (PLAIN, R, S(1), S(1), R), S(_linear(*inputs).ndim - 1))


def input_features_give_a_partial_result(mesh):
    for inputs in [*_calls(), *_calls(features=1)]:
        _without_collectives(mesh, inputs, (PLAIN, S(inputs[1].ndim - 1), S(2), R, R), P)


def branches_give_a_partial_result(mesh):
    for inputs in [*_calls(), *_calls(branches=1)]:
        _without_collectives(mesh, inputs, (PLAIN, R, S(0), S(0), R), P)


def every_placement_gives_the_right_result(mesh):
    def any_for(ndim, *others):
        options = [R, *others, *map(S, range(ndim))]
        return options[torch.randint(len(options), ())]

    for inputs in [call for _ in range(12) for call in _calls()]:
        placements = [any_for(inputs[0].ndim, PLAIN), *(any_for(tensor.ndim, P) for tensor in inputs[1:])]
        compare(mesh, _linear, inputs, placements, grads=any_for(_linear(*inputs).ndim, P))


def _layouts(ndim):
    """Of the index, `x`, the weight, the bias and the gates, for each row of the manual's table, and of the result."""
    yield (PLAIN, S(0), R, R, S(0)), S(0)
    yield (PLAIN, R, S(1), S(1), R), S(1)
    yield (PLAIN, S(ndim - 1), S(2), R, R), P
    yield (PLAIN, R, S(0), S(0), R), P


def a_route_and_a_transposed_weight_need_no_collective(mesh):
    index, x, weight, bias, gates = list(_calls())[-1]

    def function(index, x, weight, bias, gates):
        return ops.switch_linear(index, x, weight.mT, bias, gates=gates, route=ops.route(index, 3))

    for (*before, of_weight, of_bias, of_gates), gives in _layouts(x.ndim):
        placements = (*before, {S(1): S(2), S(2): S(1)}.get(of_weight, of_weight), of_bias, of_gates)
        inputs = (index, x, weight.mT.contiguous(), bias, gates)
        compare(mesh, function, inputs, placements, gives=gives, collectives=(0, 0))


def codes_stay_where_shards_start_on_blocks_and_bytes(mesh):
    """The second scheme has a half-empty byte and one scale a row. The third fits no cut, and is gathered."""
    ranks = mesh.size()
    for features, blocks, stays in [
        (4 * ranks, (1, 2, 4), True),
        (4 * ranks - 1, (-1, 1, 64), True),
        (5, (3, 3, 3), False),
    ]:
        index, x, weight, bias, gates = list(_calls(branches=2 * ranks, out=2 * ranks, features=features))[-2]
        q = ops.quantize(weight, "uint4", block_shape=blocks)

        def function(index, x, data, bias, gates, *scales, q=q):
            codes = ops.QTensor.from_packed(data, *scales, format=q.format, block_shape=q.block_shape, shape=q.shape)
            return _linear(index, x, codes, bias, gates)

        for placements, gives in _layouts(x.ndim):
            of_scales = R if placements[2] == R or q.scale.size(placements[2].dim) == 1 else placements[2]
            inputs = (index, x, q.data, bias, gates, q.scale, torch.rand_like(q.scale))
            expected = {"gives": gives, "collectives": (0, 0)} if stays else {}
            compare(mesh, function, inputs, (*placements, of_scales, of_scales), **expected)


def complex_data_and_autocast(mesh):
    index, *floats = list(_calls())[-2]
    for placements in [(PLAIN, S(0), R, R, S(0)), (PLAIN, R, S(1), S(1), R), (PLAIN, S(1), S(2), R, R)]:
        compare(mesh, _linear, [index, *(torch.complex(part, part.flip(0)) for part in floats)], placements)

    def in_bfloat16(*inputs):
        with torch.autocast(inputs[1].device.type, torch.bfloat16):
            return _linear(*inputs)

    inputs = [index, *(part.float() for part in floats)]
    compare(mesh, in_bfloat16, inputs, (PLAIN, S(0), R, R, S(0)), gives=S(0), rtol=0.03, atol=0.03)


def a_plain_weight_is_refused(mesh):
    index, x, weight = (tensor.to(mesh.device_type) for tensor in list(_calls())[1])
    with pytest.raises(RuntimeError, match="switch_linear: weight must be a DTensor, as x is"):
        ops.switch_linear(index, distribute(x, mesh, S(0)), weight)


def route_and_switch_rows_gather(mesh):
    index = torch.randint(-1, 2, (5, 2))
    x = torch.randn(5, 3)
    gates = torch.randn(5, 2)
    compare(mesh, lambda index: ops.route(index, 2), [index], [S(0)], gives=R)

    def rows(index, x, gates):
        return ops.switch_rows(index, [torch.sin, torch.cos], (x,), gates=gates)

    for placements in [(PLAIN, S(0), S(0)), (S(0), S(1), R)]:
        compare(mesh, rows, (index, x, gates), placements)


def switch_passes_dtensors_through(mesh):
    def function(index, x, y):
        return ops.switch(index, [torch.add, lambda x, y: x * y * 2], (x, y))

    for index, where, placement in itertools.product((0, 1), (PLAIN, R), (S(0), S(1), R)):
        inputs = (torch.tensor(index), torch.randn(5, 3), torch.randn(5, 3))
        compare(mesh, function, inputs, (where, placement, placement), gives=placement, collectives=(0, 0))


def switch_has_the_values_and_gradients_of_one_process(mesh):
    x = torch.randn(5, 4).to(mesh.device_type)
    w = torch.randn(4, 4).to(mesh.device_type)

    def function(index, x, w):
        branches = [lambda x: torch.nn.functional.linear(x, w), lambda x: x, lambda x: (x * x).sum(0).expand(5, 4)]
        return ops.switch(index, branches, (x,))

    def outcome(run, index, inputs, gathered):
        leaves = [each.detach().requires_grad_() for each in inputs]
        result = gathered(run(torch.tensor(index), *leaves))
        result.sin().sum().backward()
        grads = [None if leaf.grad is None else gathered(leaf.grad) for leaf in leaves]
        return result, *(torch.zeros_like(full) if g is None else g for g, full in zip(grads, (x, w), strict=True))

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for placement, run, index in itertools.product((S(0), P), (function, compiled), range(3)):
        actual = outcome(run, index, (distribute(x, mesh, placement), distribute(w, mesh, R)), DTensor.full_tensor)
        assert_close(actual, outcome(function, index, (x, w), lambda tensor: tensor))


def a_compiled_switch_keeps_its_placement(mesh):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def function(index, x):
        return ops.switch(index, [torch.sin, torch.cos], (x,))

    x = torch.randn(5, 4)
    result = function(distribute(torch.tensor(1), mesh, R), distribute(x, mesh, S(1)))
    assert result.placements == (S(1),)
    assert_close(result.full_tensor().cpu(), x.cos())


CHECKS = {
    f"branching: {check.__name__}": check
    for check in (
        rows_need_no_collective,
        output_features_need_no_collective,
        input_features_give_a_partial_result,
        branches_give_a_partial_result,
        every_placement_gives_the_right_result,
        a_route_and_a_transposed_weight_need_no_collective,
        codes_stay_where_shards_start_on_blocks_and_bytes,
        complex_data_and_autocast,
        a_plain_weight_is_refused,
        route_and_switch_rows_gather,
        switch_passes_dtensors_through,
        switch_has_the_values_and_gradients_of_one_process,
        a_compiled_switch_keeps_its_placement,
    )
}
