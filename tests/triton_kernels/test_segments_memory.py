"""The memory audit of the segment kernels: each byte moves about once, and every program moves about as many."""

import pytest
import torch

import ops
from tests.support.audit import bytes_moved, writes_by_byte

FEATURES = 64


def zipf():
    fractions = 1 / (torch.randperm(110) + 1.0)
    return (fractions / fractions.sum() * 2000).round().long()


SHAPES = {"zipf": zipf, "giant": lambda: torch.tensor([3, 40, 2000, 7, 1, 0, 16, 2])}


def assert_sound(launches, result, least_bytes, allowance, imbalance=4):
    assert (writes_by_byte(launches, result) == 1).all()
    assert least_bytes * 0.98 <= bytes_moved(launches) <= least_bytes * allowance
    for launch in launches:
        if launch.name in ("_reduce_tiles", "_broadcast_tiles"):
            moved = launch.bytes_by_program()
            assert launch.programs >= 4
            assert moved.max() <= imbalance * moved.mean()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min", "prod"])
def test_forward_and_backward(launches, shape, reduce):
    lengths = SHAPES[shape]()
    data = torch.randn(int(lengths.sum()), FEATURES)
    output = ops.segment_reduce(data, reduce, lengths=lengths)
    assert_sound(launches, output, data.nbytes + output.nbytes + lengths.nbytes, 1.25)

    launches.clear()
    gradient = ops.segment_reduce_backward(torch.ones_like(output), output, data, reduce, lengths=lengths)
    is_linear = reduce in ("sum", "mean")
    least_bytes = (data.nbytes + output.nbytes) * (1 if is_linear else 2) + lengths.nbytes
    assert_sound(launches, gradient, least_bytes, 1.25 if is_linear else 2)


def test_autograd_spares_the_backward_of_max_a_pass(launches):
    lengths = zipf()
    data = torch.randn(int(lengths.sum()), FEATURES, requires_grad=True)
    output = ops.segment_reduce(data, "max", lengths=lengths)
    launches.clear()
    (gradient,) = torch.autograd.grad(output, data, torch.ones_like(output))
    assert [launch.name for launch in launches] == ["_broadcast_tiles"]
    assert_sound(launches, gradient, 2 * (data.nbytes + output.nbytes), 1.25)


def test_softmax_reads_its_rows_twice_and_writes_them_once(launches):
    lengths = zipf()
    data = torch.randn(int(lengths.sum()), FEATURES, requires_grad=True)
    output = ops.segment_softmax(data, lengths=lengths)
    assert_sound(launches, output, 3 * data.nbytes, 1.15)
    launches.clear()
    (gradient,) = torch.autograd.grad(output, data, torch.ones_like(output))
    assert_sound(launches, gradient, 5 * data.nbytes, 1.15)


def test_empty_segments_and_rows_in_no_segment_are_split_evenly_and_written_once(launches):
    offsets = torch.tensor([300] * 400 + [700])
    data = torch.randn(1000, FEATURES)
    output = ops.segment_reduce(data, "sum", offsets=offsets)
    # A round of the reduction is one empty segment, or a chunk of eight rows.
    assert_sound(launches, output, 400 * FEATURES * 4 + output.nbytes, 1.25, imbalance=8)
    launches.clear()
    assert_sound(launches, ops.segment_expand(output, offsets=offsets, size=1000), data.nbytes, 1.25)


def test_scratch_grows_with_the_tiles_and_not_the_rows(launches):
    data = torch.randn(2000, FEATURES)
    ops.segment_reduce(data, "sum", lengths=torch.tensor([2000]))
    assert launches[0].arguments["scratch"].nbytes <= launches[0].programs * (4 * FEATURES + 1) * 8 < data.nbytes / 16
