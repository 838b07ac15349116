"""Checks of compiled calls and of whole training runs."""

import functools

import torch
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import ops
from bench.training import CollectiveBytes
from examples import spmd

from .compare import PLAIN, S, assert_equal, compare, distribute
from .meshes import BY_FEATURES, BY_INPUTS, BY_ROWS, all_families, inputs_of

traced = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)


def _run(layout, adam, mesh, compiler):
    """The losses of three steps, and the gradients of each."""
    training = spmd.Training(layout, adam, mesh, documents=4, width=12, compiler=compiler)
    seen = []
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
        assert (spmd.EXPERTS - 1 in training.batch.expert_ids) == (mesh.get_local_rank() == 0)


def a_step_sends_no_tokens(mesh):
    """It also checks the benchmark's count, against the sizes of the parameters and of the pooled rows."""
    sent = {}
    for layout in ("rows", "ddp"):
        training = spmd.Training(layout, "fused", mesh, documents=4, width=12, compiler=None)
        for _ in range(3):  # DDP rebuilds its buckets in the second.
            with CollectiveBytes() as counter:
                training.step()
        sent[layout] = counter.total
    parameters = 4 * sum(parameter.numel() for parameter in training.model.parameters())
    assert sent["ddp"] == parameters
    assert 0 < sent["rows"] - parameters <= 4 * (4 * 4 * 12), sent


def all_families_compile(mesh):
    for placements, rows in [(BY_ROWS, 7), (BY_FEATURES, 7), (BY_INPUTS, 6)]:
        torch._dynamo.reset()
        compare(mesh, all_families, inputs_of(rows), placements, through=traced)


def dynamic_shapes(mesh):
    torch._dynamo.reset()
    for rows in (14, 18):
        compare(mesh, all_families, inputs_of(rows), BY_ROWS, through=functools.partial(traced, dynamic=True))


def sizes_from_values_compile(mesh):
    def function(data, indices):
        return ops.segment_reduce(data, "sum", indices=indices)

    def expand(values, lengths):
        return ops.segment_expand(values, lengths=lengths)

    functions = [
        function,
        expand,
        lambda data, indices: ops.segment_logsumexp(data, indices=indices),
        lambda data, indices: ops.segment_softmax(data, indices=indices),
        lambda data, index: ops.compat.scatter_sum(data, index, 0),
        lambda data, index: ops.compat.scatter_max(data, index, 0)[0],
        ops.compat.segment_sum_coo,
    ]
    for f in functions:
        torch._dynamo.reset()
        compare(
            mesh, torch.no_grad()(f), (torch.randn(4, 6), torch.tensor([0, 0, 2, 3])), (S(1), PLAIN), through=traced
        )


def checkpointing(mesh):
    checkpointed = functools.partial(checkpoint, all_families, use_reentrant=False)
    compare(mesh, checkpointed, inputs_of(7), BY_ROWS)


def no_rank_loads_the_compiled_code_of_another(mesh):
    """Both ranks have shards of one shape, and share a cache. The second compiles once the first has."""
    data = torch.randn(8, 3)
    lengths = torch.tensor([1, 5, 2])
    sharded = distribute(data, mesh, S(0))
    bounds = lengths.to(mesh.device_type)
    torch._dynamo.reset()
    for turn in range(mesh.size()):
        if turn == mesh.get_local_rank():
            result = torch.compile(lambda data, bounds: ops.segment_reduce(data, "sum", lengths=bounds))(
                sharded, bounds
            )
        torch.distributed.barrier()
    assert_equal(result, ops.segment_reduce(data, "sum", lengths=lengths))


CHECKS = {
    f"training: {check.__name__}": check
    for check in (
        a_step_sends_no_tokens,
        all_families_compile,
        dynamic_shapes,
        sizes_from_values_compile,
        checkpointing,
        no_rank_loads_the_compiled_code_of_another,
    )
} | {
    f"training: example_{layout}": functools.partial(example_trains_as_on_one_process, layout=layout)
    for layout in ("rows", "features", "ddp", "fsdp")
}
