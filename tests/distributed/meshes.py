"""Checks of all families together on other meshes. They hold for any even number of ranks."""

import functools
import itertools

import torch
from torch.distributed.tensor import DTensor, Partial, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard

import ops

from .compare import PLAIN, R, S, assert_equal, compare


def all_families(index, x, weight, bias, lengths, codes, scale):
    q = ops.QTensor.from_codes(codes, scale, format="int8", block_shape=(1, -1))
    hidden = ops.switch_linear(index, x + ops.dequantize_repeat(q, 1, 2), weight, bias)
    pooled = [ops.segment_reduce(hidden, reduce, lengths=lengths, initial=1) for reduce in ("sum", "max", "mean")]
    return *pooled, ops.segment_softmax(hidden, lengths=lengths)


def inputs_of(rows):
    index = torch.randint(2, (rows,))
    lengths = torch.tensor([1, 0, rows - 2, 1])
    codes = torch.randint(-9, 9, (rows, 2), dtype=torch.int8)
    x, weight, bias, scale = (torch.randn(shape).double() for shape in [(rows, 4), (2, 5, 4), (2, 5), (rows, 1)])
    return index, x, weight, bias, lengths, codes, scale


BY_ROWS = (PLAIN, S(0), R, R, PLAIN, S(0), S(0))
BY_FEATURES = (R, R, S(1), S(1), R, R, R)
BY_INPUTS = (PLAIN, S(1), S(2), R, PLAIN, R, R)


def a_mesh_of_one_dimension(mesh):
    for placements, rows in itertools.product((BY_ROWS, BY_FEATURES, BY_INPUTS), (3, 9)):
        compare(mesh, all_families, inputs_of(rows), placements)


def a_mesh_of_two_dimensions(mesh):
    shape = (2, mesh.size() // 2)
    for grid in (init_device_mesh(mesh.device_type, shape), init_device_mesh(mesh.device_type, shape[::-1])):
        for pair in itertools.product((BY_ROWS, BY_FEATURES, BY_INPUTS), repeat=2):
            placements = [PLAIN if PLAIN in both else both for both in zip(*pair, strict=True)]
            compare(grid, all_families, inputs_of(7), placements)


def blocks_and_bytes_on_a_mesh_of_two_dimensions(mesh):
    def function(data, scale, length):
        options = {"format": "int4", "block_shape": (1, 4), "shape": (3, length)}
        return ops.dequantize_repeat_interleave(ops.QTensor.from_packed(data, scale, **options), 2, 0)

    grid = init_device_mesh(mesh.device_type, (2, mesh.size() // 2))
    pairs = list(itertools.product((R, S(0), S(1)), repeat=2))
    for length, codes in itertools.product((7, 8, 12, 16), pairs):
        q = ops.quantize(torch.randn(3, length), "int4", block_shape=(1, 4))
        for scales in (codes, (R, R)):
            compare(grid, functools.partial(function, length=length), (q.data, q.scale), (codes, scales))


def other_kinds_of_placement_are_redistributed(mesh):
    """The strided shard is what FSDP2 makes of a parameter that is sharded already."""
    grid = init_device_mesh(mesh.device_type, (mesh.size() // 2, 2))
    shard = torch.randn(mesh.size(), 4, 3)[mesh.get_local_rank()].to(mesh.device_type)
    for placements in ([Partial("max")] * 2, [_StridedShard(0, split_factor=2), S(0)]):
        data = DTensor.from_local(shard, grid, placements)
        lengths = torch.tensor([3, len(data) - 3], device=mesh.device_type)
        expected = ops.segment_reduce(data.full_tensor(), "sum", lengths=lengths)
        assert_equal(ops.segment_reduce(data, "sum", lengths=lengths), expected.cpu())


def a_rank_outside_the_mesh_holds_nothing(mesh):
    first = torch.distributed.DeviceMesh(mesh.device_type, [0])
    data = DTensor.from_local(torch.ones(3, 2, device=mesh.device_type), first, [S(0)], shape=(3, 2), stride=(2, 1))
    result = ops.segment_reduce(data, "max", lengths=torch.tensor([1, 2], device=mesh.device_type))
    assert result.shape == (2, 2)
    assert result.to_local().tolist() == ([[1, 1], [1, 1]] if mesh.get_local_rank() == 0 else [])


CHECKS = {
    f"meshes: {check.__name__}": check
    for check in (
        a_mesh_of_one_dimension,
        a_mesh_of_two_dimensions,
        blocks_and_bytes_on_a_mesh_of_two_dimensions,
        other_kinds_of_placement_are_redistributed,
        a_rank_outside_the_mesh_holds_nothing,
    )
}
