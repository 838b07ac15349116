"""Checks of the segment ops on DTensors. Sizes are odd, so that shards are uneven."""

import itertools
import math
from functools import partial

import pytest
import torch

import ops
from ops.graphs.gat import gat_weights

from .compare import PLAIN, P, R, S, compare, distribute

REDUCTIONS = ("sum", "max", "mean", "min", "prod")  # "max" follows "sum", whose rule it must not reuse.
LENGTHS = torch.tensor([2, 0, 4, 1])  # The third segment lies on both ranks.
SOFTMAXES = (ops.segment_softmax, ops.segment_log_softmax, ops.segment_logsumexp)
FUNCTIONS = [*(partial(ops.segment_reduce, reduce=reduce) for reduce in REDUCTIONS), *SOFTMAXES]


def _data(*shape):
    """Few distinct values, so that there are ties."""
    return torch.randint(1, 4, shape).double()


def _by(form, function, **options):
    return partial(
        lambda data, bounds, function, **more: function(data, **{form: bounds}, **more), function=function, **options
    )


def features_need_no_collective(mesh):
    for function, features, bounds in itertools.product(FUNCTIONS, (5, 1), (PLAIN, R)):
        inputs = (_data(7, features), LENGTHS)
        compare(mesh, _by("lengths", function), inputs, (S(1), bounds), gives=S(1), collectives=(0, 0))


def batches_need_no_collective(mesh):
    batched = torch.stack([LENGTHS, LENGTHS.flip(0), LENGTHS.roll(1)])
    bounds = [(LENGTHS, PLAIN), (batched, PLAIN), (batched, R), (batched, S(0)), (batched[:1], S(0))]
    for function, (lengths, where) in itertools.product(FUNCTIONS, bounds):
        inputs = (_data(len(lengths) if lengths.ndim == 2 else 3, 7, 2), lengths)
        compare(mesh, _by("lengths", function, axis=1), inputs, (S(0), where), gives=S(0), collectives=(0, 0))


def a_sum_or_mean_of_sharded_rows_is_partial(mesh):
    cases = [(7, "lengths", LENGTHS), (7, "offsets", torch.tensor([1, 1, 6])), (1, "indices", torch.tensor([2]))]
    for reduce, initial, (rows, form, bounds), where in itertools.product(
        ("sum", "mean"), (None, 3), cases, (PLAIN, R)
    ):
        function = _by(form, ops.segment_reduce, reduce=reduce, initial=initial)
        (grad,) = compare(mesh, function, (_data(rows, 3), bounds), (S(0), where), gives=P, collectives=(0, 0))
        assert grad.placements == (S(0),)
        compare(mesh, function, (_data(rows, 3), bounds), (P, where), gives=P, collectives=(0, 0))


def extrema_of_sharded_rows_share_ties_and_keep_nan(mesh):
    data = _data(7, 6)
    data[2:6, 0] = math.inf
    data[2:6, 1] = -math.inf
    for position in ((2, 2), (5, 3), (slice(3, 6), 4)):
        data[position] = math.nan
    data[2:6, 5] = torch.tensor([1, 3, 2, 2])
    for reduce, initial in itertools.product(("max", "min"), (None, 1, 2, 3, 5)):
        function = _by("lengths", ops.segment_reduce, reduce=reduce, initial=initial)
        for inputs in ((data, LENGTHS), (data[:1], torch.tensor([0, 1]))):
            (grad,) = compare(mesh, function, inputs, (S(0), PLAIN), gives=R, collectives=(2, 0))
            assert grad.placements == (S(0),)
            compare(mesh, torch.no_grad()(function), inputs, (S(0), PLAIN), collectives=(1, 0))


def rows_in_any_order(mesh):
    route = ops.route(torch.tensor([2, 0, 2, -1, 0, 3, 2], device=mesh.device_type), 4)

    def function(data):
        own = route if hasattr(data, "placements") else ops.Route(*(part.cpu() for part in route))
        return ops.segment_reduce(ops.segment_softmax(data, route=own), "max", route=own, empty=0)

    compare(mesh, function, (_data(7, 5),), (S(1),), gives=S(1), collectives=(0, 0))
    compare(mesh, function, (_data(7, 5),), (S(0),))


def edges_split_by_heads_or_features(mesh):
    source, target = torch.tensor([[0, 4, 4, -1, 2, 1], [1, 1, 0, 2, 4, 1]])

    def attend(data, reduce):
        edges = ops.Edges(source.to(data.device), target.to(data.device), 5, 5)
        return ops.gather_reduce(data, edges, reduce, weights=ops.edge_dot(data, data, edges))

    for reduce in ("mean", "max"):
        function = partial(attend, reduce=reduce)
        inputs = (_data(5, 3, 5),)
        compare(mesh, function, inputs, (S(1),), gives=S(1), collectives=(0, 0))
        compare(mesh, function, inputs, (S(2),), gives=S(2))
        compare(mesh, function, inputs, (S(0),))

    def with_edge_features(data, own, vector):
        edges = ops.Edges(source.to(data.device), target.to(data.device), 5, 5)
        scores = ops.edge_score(data, 2 * data, vector, edges, addend=own)
        data = ops.gather_reduce(data, edges, "sum", weights=scores, addend=own, activation="relu")
        return ops.gather_reduce(data, edges, "sum", weights=own, addend=own)

    inputs = (_data(5, 3, 5), _data(6, 3, 5), _data(3, 5))
    compare(mesh, with_edge_features, inputs, (S(1), S(1), S(0)), gives=S(1), collectives=(0, 0))
    compare(mesh, with_edge_features, inputs, (S(2), S(2), S(1)), gives=S(2))
    compare(mesh, with_edge_features, inputs, (S(0), S(0), S(1)))

    def weigh(scores):
        edges = ops.Edges(source.to(scores.device), target.to(scores.device), 5, 5)
        return gat_weights(scores, 2 * scores, None, edges, 0.2)

    compare(mesh, weigh, (_data(5, 3),), (S(1),), gives=S(1), collectives=(0, 0))
    compare(mesh, weigh, (_data(5, 3),), (S(0),))


def every_placement_gives_the_right_result(mesh):
    indices = torch.tensor([[0, 0, 2, 2, 2], [0, 1, 1, 1, 1], [1, 1, 1, 2, 2]])
    placements = (R, P, S(0), S(1), S(2))
    for function, data, grads in itertools.product(FUNCTIONS, placements, placements):
        bounds = (PLAIN, R, S(0), S(1))[torch.randint(4, ())]
        compare(mesh, _by("indices", function, axis=1), (_data(3, 5, 3), indices), (data, bounds), grads=grads)


def expand_and_the_standalone_backward(mesh):
    lengths = torch.tensor([[2, 0, 1], [1, 1, 1], [0, 5, 1]])
    for size, where, bounds in itertools.product((None, 6), (R, P, S(0), S(1), S(2)), (PLAIN, S(0))):
        function = _by("lengths", ops.segment_expand, axis=1, size=size, unsafe=True)
        free = where in (S(0), S(2)) and bounds is PLAIN
        compare(mesh, function, (_data(3, 3, 3), lengths), (where, bounds), collectives=(0, 0) if free else None)
    data = _data(7, 3)
    for reduce, where, small in itertools.product(REDUCTIONS, (S(0), S(1)), (R, S(0), S(1))):
        output = ops.segment_reduce(data, reduce, lengths=LENGTHS)
        backward = torch.no_grad()(
            lambda *args, reduce=reduce: ops.segment_reduce_backward(*args[:3], reduce, lengths=args[3])
        )
        free = (0, 0) if where == small == S(1) else None
        compare(mesh, backward, (_data(4, 3), output, data, LENGTHS), (small, small, where, PLAIN), collectives=free)


def other_dtypes(mesh):
    def check(reduce, data, **tolerance):
        function = _by("lengths", ops.segment_reduce, reduce=reduce, initial=2)
        for dim in (0, 1):
            compare(mesh, function, (data, LENGTHS), (S(dim), PLAIN), **tolerance)

    for reduce in ("sum", "max", "prod"):
        check(reduce, _data(7, 3).long())
    for reduce in ("sum", "mean"):
        check(reduce, torch.randn(7, 3, dtype=torch.complex128))
    check("max", _data(7, 3).bfloat16())
    check("mean", torch.full((7, 3), 40_000.0).half())  # The sum of two rows overflows.


def second_derivatives(mesh):
    def gradient(data, lengths, function):
        return torch.autograd.grad(function(data, lengths=lengths).sin().sum(), data, create_graph=True)

    for function, dim in itertools.product([*FUNCTIONS[:4], *SOFTMAXES], (0, 1)):
        compare(mesh, partial(gradient, function=function), (_data(7, 3), torch.tensor([2, 4, 1])), (S(dim), PLAIN))
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor|sharding strategy"):
        compare(mesh, partial(gradient, function=FUNCTIONS[4]), (_data(7, 3), LENGTHS), (S(1), PLAIN))


def compat(mesh):
    functions = (ops.compat.segment_max_csr, ops.compat.segment_mean_csr)
    for function, dim in itertools.product(functions, (0, 1)):
        inputs = (_data(7, 3), torch.tensor([0, 2, 2, 7]))
        compare(mesh, function, inputs, (S(dim), PLAIN), collectives=(0, 0) if dim else None)
    index = torch.tensor([3, 0, 0, 1, 3, 3, 0])
    for name, dim in itertools.product(("std", "softmax", "logsumexp"), (0, 1)):
        compare(mesh, partial(getattr(ops.compat, f"scatter_{name}"), dim=0), (_data(7, 3), index), (S(dim), PLAIN))
    compare(mesh, partial(ops.compat.scatter_mean, dim=0), (_data(7, 3).long(), index), (S(1), PLAIN))
    compare(mesh, partial(ops.compat.scatter_max, dim=0), (_data(7, 3), index), (S(1), S(0)))
    sorted_index = index.sort().values
    compare(mesh, ops.compat.segment_sum_coo, (_data(7, 3), sorted_index), (S(0), PLAIN), gives=P, collectives=(0, 0))
    with torch.inference_mode():
        compare(mesh, partial(ops.compat.scatter_mean, dim=0), (_data(7, 3).long(), index), (S(1), PLAIN))


def every_backend_takes_a_rank_with_few_rows(mesh):
    for backend, reduce in itertools.product(("auto", "triton"), ("sum", "max")):
        with ops.use_backend(backend):
            function = _by("lengths", ops.segment_reduce, reduce=reduce)
            compare(mesh, function, (torch.full((7, 2), -math.inf), LENGTHS), (S(0), PLAIN))
            compare(mesh, function, (torch.ones(1, 2), torch.tensor([0, 1])), (S(0), PLAIN))


def bad_calls_are_refused_on_every_rank(mesh):
    data = distribute(_data(7, 3), mesh, S(0))
    lengths = LENGTHS.to(mesh.device_type)
    with pytest.raises(RuntimeError, match="must sum to the number of rows, 7"):
        ops.segment_reduce(data, "sum", lengths=lengths[:3])
    with pytest.raises(RuntimeError, match="segment_reduce: data must be a DTensor, as lengths is"):
        ops.segment_reduce(data.full_tensor(), "sum", lengths=distribute(lengths, mesh, R))
    wide, narrow = (distribute(_data(4, features), mesh, S(1)) for features in (4, 3))  # The same on the first rank.
    with pytest.raises(RuntimeError, match=r"grad must have shape \[4, 3\]"):
        ops.segment_reduce_backward(wide, narrow, distribute(_data(7, 3), mesh, S(1)), "max", lengths=lengths)


CHECKS = {
    f"segments: {check.__name__}": check
    for check in (
        features_need_no_collective,
        batches_need_no_collective,
        a_sum_or_mean_of_sharded_rows_is_partial,
        extrema_of_sharded_rows_share_ties_and_keep_nan,
        rows_in_any_order,
        edges_split_by_heads_or_features,
        every_placement_gives_the_right_result,
        expand_and_the_standalone_backward,
        other_dtypes,
        second_derivatives,
        compat,
        every_backend_takes_a_rank_with_few_rows,
        bad_calls_are_refused_on_every_rank,
    )
}
