"""Edges, routes and caches of more than 2**31 elements on the CPU. Each test needs up to 12 GB."""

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
    """Zeros, but for the first row and the last."""
    data = torch.zeros(ROWS, FEATURES, dtype=torch.bfloat16)
    data[0] = 1
    data[-1] = torch.arange(FEATURES)
    return data


def test_edges_reach_the_last_source_and_the_last_target(data):
    edges = ops.Edges(torch.tensor([ROWS - 1, 0]), torch.tensor([0, ROWS - 1]), ROWS, ROWS)
    gathered = ops.gather_reduce(data, edges, "sum", weights=torch.tensor([2, 3], dtype=data.dtype))
    assert_close(gathered[[0, 1, -1]], torch.stack([2 * data[-1], data[1], 3 * data[0]]))
    assert ops.edge_dot(data, data, edges).tolist() == [sum(range(FEATURES))] * 2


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
