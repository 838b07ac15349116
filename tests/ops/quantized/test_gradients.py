"""Gradients of scales and zero points."""

import random

import pytest
import torch

import ops

from . import reference, test_law
from .reference import random_qtensor


def learning(q):
    scale = q.scale.requires_grad_()
    zero_point = q.zero_point.requires_grad_()
    return q, (scale, zero_point)


def assert_same_gradients(result, expected, leaves):
    upstream = torch.randn_like(expected)
    found = torch.autograd.grad(result, leaves, upstream.to(result.device))
    torch.testing.assert_close(found, torch.autograd.grad(expected, leaves, upstream))


def draw_learning(draw, device):
    shape = test_law.draw_shape(draw)[-3:]
    block_shape = [draw.choice(test_law.BLOCKS) for _ in shape]
    return learning(random_qtensor("int4", shape, block_shape, torch.float64, torch.float64, device))


@pytest.mark.parametrize("op", test_law.COPIES)
def test_through_copies(op, backend, device):
    for seed in range(5 if backend == "triton" else 25):
        draw = random.Random(seed)
        q, leaves = draw_learning(draw, device)
        result, expected = op(draw, q)
        assert_same_gradients(ops.dequantize(result), expected, leaves)


def test_through_fused_dequantization(backend, device):
    for seed in range(5 if backend == "triton" else 25):
        draw = random.Random(seed)
        q, leaves = draw_learning(draw, device)
        repeats = test_law.draw_repeats(draw, q)
        dim = test_law.draw_dim(draw, q)
        counts = test_law.draw_counts(draw, q, dim)
        assert_same_gradients(ops.dequantize_repeat(q, repeats), reference.dequantize(q).repeat(repeats), leaves)
        expected = reference.dequantize(q).repeat_interleave(test_law.on_cpu(counts), dim)
        assert_same_gradients(ops.dequantize_repeat_interleave(q, counts, dim), expected, leaves)


def test_second_derivatives():
    q, leaves = learning(random_qtensor("int4", (3, 5), (2, 3), torch.float64, torch.float64))

    def function(scale, zero_point):
        given = ops.QTensor.from_codes(q.codes(), scale, zero_point, format="int4", block_shape=(2, 3))
        selected = ops.quantized_index_select(ops.quantized_repeat(given, 2, 1), 0, torch.tensor([4, 0, 4]))
        return ops.dequantize_repeat_interleave(selected, torch.tensor([1, 0, 2]), 0)

    assert torch.autograd.gradgradcheck(function, leaves)


def test_the_gradient_of_a_bfloat16_scale_is_summed_in_float32():
    scale = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    q = ops.QTensor.from_codes(torch.ones(2, dtype=torch.int8), scale, format="int8", block_shape=(1,))
    ops.dequantize(ops.quantized_index_select(q, 0, torch.zeros(1000, dtype=torch.int64))).sum().backward()
    assert scale.grad.tolist() == [1000, 0]


@pytest.mark.parametrize(
    "copy", [lambda q: ops.quantized_repeat(q, 2, 1), lambda q: ops.quantized_cat([q, q], 0), lambda q: q[1:]]
)
@pytest.mark.parametrize("learns", ["scale", "zero_point"])
def test_only_the_part_that_learns_needs_a_gradient_afterwards(learns, copy):
    """Float8 codes are floats, which autograd would take for differentiable."""
    q = random_qtensor("float8_e4m3fn", (4, 3), (2, 1), zero_point_dtype=torch.float32)
    getattr(q, learns).requires_grad_()
    result = copy(q)
    assert [name for name in ("data", "scale", "zero_point") if getattr(result, name).requires_grad] == [learns]


def test_each_part_of_a_concatenation_gets_its_own():
    layouts = [((1, 4), torch.float64), ((-1, -1), None), ((3, 2), torch.float32)]
    parts = [random_qtensor("int4", (3, 6), blocks, torch.float64, dtype) for blocks, dtype in layouts]
    leaves = [leaf.requires_grad_() for leaf in (parts[0].zero_point, parts[1].scale, parts[2].zero_point)]
    for dim in (0, 1):
        expected = torch.cat([reference.dequantize(part) for part in parts], dim)
        assert_same_gradients(ops.dequantize(ops.quantized_cat(parts, dim)), expected, leaves)
