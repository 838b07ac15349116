"""Edges, routes and caches of more than 2**31 elements on the CPU. Each test needs up to 12 GB."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import ops
from tests.ops.attention.caches import Cache

pytestmark = pytest.mark.slow

FEATURES = 128
ROWS = 2**31 // FEATURES + 1000
PER_TOKEN = (1, 1, 1, -1)


@pytest.fixture
def data():
    """Zeros, but for the first row and the last. numpy's zeros take no memory until they are written."""
    data = torch.from_numpy(np.zeros((ROWS, FEATURES), np.int16)).view(torch.bfloat16)
    data[0] = 1
    data[-1] = torch.arange(FEATURES)
    return data


def test_edges_reach_the_last_source_and_the_last_target(data):
    edges = ops.Edges(torch.tensor([ROWS - 1, 0]), torch.tensor([0, ROWS - 1]), ROWS, ROWS)
    gathered = ops.gather_reduce(data, edges, "sum", weights=torch.tensor([2, 3], dtype=data.dtype))
    assert_close(gathered[[0, 1, -1]], torch.stack([2 * data[-1], data[1], 3 * data[0]]))
    assert ops.edge_dot(data, data, edges).tolist() == [sum(range(FEATURES))] * 2


def test_edge_score_reaches_the_last_source_and_the_last_target(data):
    edges = ops.Edges(torch.tensor([ROWS - 1, 1]), torch.tensor([0, ROWS - 1]), ROWS, ROWS)
    vector = torch.zeros(FEATURES, dtype=data.dtype).index_fill_(0, torch.tensor(5), 2)
    data.requires_grad_()
    scores = ops.edge_score(data, data.detach(), vector, edges)
    assert scores.tolist() == [12, 10]
    assert torch.autograd.grad(scores.sum(), data)[0][[0, 1, -1], 5].tolist() == [0, 2, 2]


def test_the_last_edge_has_its_own_features(data):
    """The first edge leads from node 0 to 1, the last from 1 to 0, and all others from 2 to 2."""
    source = torch.full((ROWS,), 2)
    source[[0, -1]] = torch.tensor([0, 1])
    edges = ops.Edges(source, torch.tensor([1, 0, 2])[source], 3, 3)
    nodes = torch.tensor([[2], [-3], [0]], dtype=data.dtype).repeat(1, FEATURES)
    own = data[[-1, 0, 1]]
    senders = nodes[[1, 0, 2]]
    assert_close(ops.gather_reduce(nodes, edges, "max", weights=data), senders * own)
    scores = ops.edge_score(nodes, nodes, nodes[0], edges, negative_slope=0, addend=data)
    assert_close(scores[[-1, 0, 1]], 2 * (senders + nodes + own).relu().sum(-1))
    result = ops.gather_reduce(nodes, edges, "sum", addend=data.requires_grad_(), activation="relu")
    assert_close(result, (senders + own).relu())
    (grad,) = torch.autograd.grad(result.sum(), data)
    assert_close(grad[[-1, 0, 1]], (senders + own > 0).to(grad.dtype))


def test_a_route(data):
    ids = torch.arange(ROWS - 1, -1, -1) // (ROWS - 1)  # The first row is alone in the second segment.
    route = ops.route(ids, 2)
    sums = ops.segment_reduce(data, "sum", route=route)
    assert_close(sums, data[[-1, 0]])
    assert_close(ops.segment_expand(sums, route=route)[[0, 1, -1]], data[[0, -1, -1]])


def test_a_cache(data):
    cache = ops.quantize(data[None, None], block_shape=PER_TOKEN)
    assert_close(ops.dequantize(cache[0, 0, -1], data.dtype), data[-1])
    token = -data[-1].float().view(1, 1, 1, -1)
    ops.quantize_into(cache, token, 2, ROWS - 2)
    assert_close(ops.quantized_attention(token, cache, cache), token)  # No other token gets any weight.


def test_a_cache_with_keys_by_channel(data):
    """The token that is looked for lies past 2**31 elements, and is old enough to be held as codes."""
    data[-200] = -data[-1]
    tokens = data[None, None]
    query = data[-200].view(1, 1, 1, -1)
    attended = Cache(tokens, tokens, "int8", ROWS).write(tokens, tokens).attend(query)
    assert_close(attended, query, rtol=0, atol=1)


def test_mxfp4(data):
    data[-1] = 3
    q = ops.quantize(data, "float4_e2m1fn", block_shape=(1, 32), scale_dtype=torch.float8_e8m0fnu)
    assert_close(ops.dequantize(q, data.dtype)[[0, 1, -1]], data[[0, 1, -1]])
    assert_close(ops.dequantize(ops.quantized_index_select(q, 0, torch.tensor([ROWS - 1])), data.dtype), data[-1:])


@pytest.mark.parametrize("features", [8, FEATURES])
def test_a_scatter(data, features):
    src = data.view(-1, features)
    ids = torch.zeros(len(src), dtype=torch.int32)
    ids[-1] = 1
    sums = ops.compat.scatter_sum(src, ids, 0, dim_size=2)
    assert_close(sums[1], src[-1])
    assert_close(sums[0], src[: FEATURES // features].sum(0) + src[-FEATURES // features : -1].sum(0))
