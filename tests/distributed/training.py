"""Checks of compiled calls and of whole training runs."""

import copy
import functools
import itertools

import torch
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.utils.checkpoint import checkpoint

import ops
from examples import spmd

from .compare import PLAIN, P, R, S, assert_equal, compare, place

traced = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)


def _run(layout, adam, mesh, compiler):
    """The losses of three steps, and the gradients of each."""
    training, seen = spmd.Training(layout, adam, mesh, documents=4, width=12, compiler=compiler), []
    for _ in range(3):
        loss = training.of_batch(training.step())
        grads = [parameter.grad for parameter in training.model.parameters()]
        seen.append([torch.tensor(loss), *(g.full_tensor() if isinstance(g, DTensor) else g.clone() for g in grads)])
    return training, seen


def example_trains_as_on_one_process(mesh, layout):
    _, expected = _run("whole", "foreach", mesh, None)
    assert expected[-1][0] < expected[0][0]
    for adam in ("fused", "foreach"):
        training, seen = _run(layout, adam, mesh, "inductor" if layout == "rows" else "aot_eager")
        torch.testing.assert_close(seen, expected)
    if layout in ("ddp", "fsdp"):
        assert (spmd.KINDS - 1 in training.batch.kinds) == (mesh.get_local_rank() == 0)


def _step(index, x, weight, bias, lengths, codes, scale):
    q = ops.QTensor.from_codes(codes, scale, format="int8", block_shape=(1, -1))
    hidden = ops.switch_linear(index, x + ops.dequantize_repeat(q, 1, 2), weight, bias)
    pooled = [ops.segment_reduce(hidden, reduce, lengths=lengths, initial=1) for reduce in ("sum", "max", "mean")]
    return *pooled, ops.segment_softmax(hidden, lengths=lengths)


def _inputs(rows):
    index, lengths = torch.randint(2, (rows,)), torch.tensor([1, 0, rows - 2, 1])
    codes = torch.randint(-9, 9, (rows, 2), dtype=torch.int8)
    x, weight, bias, scale = (torch.randn(shape).double() for shape in [(rows, 4), (2, 5, 4), (2, 5), (rows, 1)])
    return index, x, weight, bias, lengths, codes, scale


BY_ROWS = (PLAIN, S(0), R, R, PLAIN, S(0), S(0))
BY_FEATURES = (R, R, S(1), S(1), R, R, R)
BY_INPUTS = (PLAIN, S(1), S(2), R, PLAIN, R, R)


def all_families_compile(mesh):
    for placements, rows in [(BY_ROWS, 7), (BY_FEATURES, 7), (BY_INPUTS, 6)]:
        torch._dynamo.reset()
        compare(mesh, _step, _inputs(rows), placements, through=traced)


def dynamic_shapes(mesh):
    torch._dynamo.reset()
    for rows in (14, 18):
        compare(mesh, _step, _inputs(rows), BY_ROWS, through=functools.partial(traced, dynamic=True))


def sizes_from_values_compile(mesh):
    def function(data, indices):
        return ops.segment_reduce(data, "sum", indices=indices)

    def expand(values, lengths):
        return ops.segment_expand(values, lengths=lengths)

    torch._dynamo.reset()
    for f in (function, expand):
        compare(mesh, torch.no_grad()(f), (torch.randn(4, 6), torch.tensor([0, 0, 2, 3])), (S(1), PLAIN), through=traced)


def checkpointing(mesh):
    checkpointed = functools.partial(checkpoint, _step, use_reentrant=False)
    compare(mesh, checkpointed, _inputs(7), BY_ROWS)


def no_rank_loads_the_compiled_code_of_another(mesh):
    """Both ranks have shards of one shape, and share a cache. The second compiles once the first has."""
    data, lengths = torch.randn(8, 3), torch.tensor([1, 5, 2])
    sharded, bounds = place(data, mesh, S(0)), lengths.to(mesh.device_type)
    torch._dynamo.reset()
    for turn in range(mesh.size()):
        if turn == mesh.get_local_rank():
            result = torch.compile(lambda data, bounds: ops.segment_reduce(data, "sum", lengths=bounds))(sharded, bounds)
        torch.distributed.barrier()
    assert_equal(result, ops.segment_reduce(data, "sum", lengths=lengths))


def a_mesh_of_two_dimensions(mesh):
    shape = (2, mesh.size() // 2)
    for grid in (init_device_mesh(mesh.device_type, shape), init_device_mesh(mesh.device_type, shape[::-1])):
        for pair in itertools.product((BY_ROWS, BY_FEATURES, BY_INPUTS), repeat=2):
            placements = [PLAIN if PLAIN in both else both for both in zip(*pair, strict=True)]
            compare(grid, _step, _inputs(7), placements)


def a_rank_outside_the_mesh_holds_nothing(mesh):
    first = torch.distributed.DeviceMesh(mesh.device_type, [0])
    data = DTensor.from_local(torch.ones(3, 2, device=mesh.device_type), first, [S(0)], shape=(3, 2), stride=(2, 1))
    result = ops.segment_reduce(data, "max", lengths=torch.tensor([1, 2], device=mesh.device_type))
    assert result.shape == (2, 2)
    assert result.to_local().tolist() == ([[1, 1], [1, 1]] if mesh.get_local_rank() == 0 else [])


CHECKS = {
    f"training: {check.__name__}": check
    for check in (
        all_families_compile,
        dynamic_shapes,
        sizes_from_values_compile,
        checkpointing,
        no_rank_loads_the_compiled_code_of_another,
        a_mesh_of_two_dimensions,
        a_rank_outside_the_mesh_holds_nothing,
    )
} | {
    f"training: example_{layout}": functools.partial(example_trains_as_on_one_process, layout=layout)
    for layout in ("rows", "features", "ddp", "fsdp")
}
