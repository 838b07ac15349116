"""`quantized_attention` against attention in float64 on the dequantized cache."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import ops
from ops.attention import attention, call
from ops.attention.backends import portable
from tests.ops.quantized import reference
from tests.support.allocations import largest_allocation

F16 = torch.float16
BF16 = torch.bfloat16
F32 = torch.float32
F64 = torch.float64
PER_TOKEN = (1, 1, 1, -1)
INT8 = {"format": "int8", "block_shape": PER_TOKEN}
INT4 = {"format": "int4", "block_shape": (1, 1, 1, 16), "symmetric": False, "scale_dtype": F16}
# Keys, values, features, heads for each of the cache's, queries. The CPU compiles a kernel for each of the first four.
LAYOUTS = {
    "int8": (INT8, INT8, 32, 4, 1),
    "int4 keys, float8 values": (INT4, {"format": "float8_e4m3fn", "block_shape": PER_TOKEN}, 32, 3, 3),
    "blocks of tokens and heads": (
        {"format": "uint2", "block_shape": (1, 2, 5, 32), "scale_dtype": BF16},
        {"format": "float8_e5m2", "block_shape": (-1, -1, -1, -1)},
        48,
        1,
        1,
    ),
    "16 queries": (INT8, INT8, 32, 5, 16),
    "per channel": ({"format": "uint8", "block_shape": (1, 1, 32, 1), "symmetric": False}, INT8, 16, 2, 2),
    "odd features": ({"format": "uint4", "block_shape": (2, 1, 1, 3)}, INT4, 7, 2, 1),
    "int32": ({"format": "int32", "block_shape": PER_TOKEN}, INT8, 8, 1, 2),
    "a prompt": (INT4, INT8, 32, 2, 17),
}


def operands(layout="int8", tokens=150, device="cpu", dtype=F32, batch=3):
    key_scheme, value_scheme, features, group, queries = LAYOUTS[layout] if isinstance(layout, str) else layout
    with ops.use_backend("portable"):
        keys, values = (
            ops.quantize(torch.randn(batch, 2, tokens, features) * torch.rand(tokens, 1) * 2, **scheme).to(device)
            for scheme in (key_scheme, value_scheme)
        )
    return torch.randn(batch, queries, 2 * group, features).to(device, dtype).transpose(1, 2), keys, values


def assert_right(query, keys, values, mask=None, **options):
    result = ops.quantized_attention(query, keys, values, mask, **options)
    expected = reference.attention(query, *(reference.dequantize(q, F32) for q in (keys, values)), mask, **options)
    assert (result.dtype, result.is_contiguous()) == (query.dtype, True)
    tolerance = 2e-5 if query.itemsize > 2 else 4 * torch.finfo(query.dtype).eps
    assert_close(result.cpu().double(), expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return result


def check_options(layout, device, dtype=F32, tokens=150):
    query, keys, values = operands(layout, tokens, device, dtype)
    lengths = torch.tensor([tokens - 1, 0, 2], device=device)
    assert_right(query, keys, values)
    assert_right(query, keys, values, torch.rand(3, 1, 1, tokens, device=device) < 0.7, causal=True, lengths=lengths)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(layout, device):
    check_options(layout, device)


@pytest.mark.parametrize("dtype", [F16, BF16, F64], ids=str)
def test_every_dtype(dtype, device):
    check_options("int8", device, dtype, 70)


@pytest.mark.parametrize("layout", ["int8", "a prompt"])
def test_additive_masks_and_a_fully_masked_query(layout, device):
    query, keys, values = operands(layout, 70, device)
    mask = torch.randn(*query.shape[1:3], 70, device=device)
    mask[0] = -torch.inf
    mask[1, :, :65] = -torch.inf
    for dtype in (F32, BF16):
        assert not assert_right(query, keys, values, mask.to(dtype), scale=0.3)[:, 0].any()
    assert_right(query, keys, values, causal=True)


def check_softcap_and_sinks(layout, device, dtype=F32):
    query, keys, values = operands(layout, 70, device, dtype)
    sinks = (torch.randn(query.size(1), 2) * 3).to(device, dtype)[:, 0]
    sinks[0] = -torch.inf
    sinks[1] = 200
    mask = torch.randn(70, device=device)
    lengths = torch.tensor([69, 0, 2], device=device)
    assert_right(query, keys, values, mask, causal=True, lengths=lengths, softcap=1.5, sinks=sinks)


@pytest.mark.parametrize("layout", ["int8", "int4 keys, float8 values", "a prompt"])
def test_softcap_and_sinks(layout, device):
    check_softcap_and_sinks(layout, device)


def test_a_large_softcap_loses_no_digits(device):
    assert_right(*operands(tokens=9, device=device), softcap=10**6)


def test_it_is_torchs_attention():
    query, keys, values = operands("int4 keys, float8 values", 9)
    mask = torch.randn(3, 9)
    floats = [ops.dequantize(q, F32) for q in (keys, values)]
    expected = F.scaled_dot_product_attention(query, *floats, mask, scale=0.1, enable_gqa=True)
    assert_close(ops.quantized_attention(query, keys, values, mask, scale=0.1), expected)


def test_splits_are_combined_whatever_their_scores(device):
    """The maximum score comes first in one head and last in the other, far beyond the range of `exp`."""
    query, keys, values = operands(tokens=1300, device=device, batch=1)
    keys.scale[0, 0, 0] *= 500
    keys.scale[0, 1, -1] *= 500
    assert torch.equal(assert_right(query, keys, values), ops.quantized_attention(query, keys, values))


def test_any_number_of_threads_gives_the_same_bits(request):
    given = operands(tokens=1300)
    lengths = torch.tensor([1300, 3, 600], dtype=torch.int32)
    alone = ops.quantized_attention(*given, lengths=lengths)
    request.getfixturevalue("seven_threads")
    assert torch.equal(assert_right(*given, lengths=lengths), alone)


@pytest.mark.parametrize("layout", ["int8", "int4 keys, float8 values", "a prompt"])
def test_what_lies_beyond_the_lengths_has_no_effect(layout, device):
    query, keys, values = operands(layout, 70, device)
    for q in (keys, values):
        q.scale[:, :, 66:] = torch.nan
        q.data.view(torch.uint8)[:, :, 66:] = 255
    assert assert_right(query, keys, values, lengths=torch.tensor([66, 64, 1], device=device)).isfinite().all()


def test_a_nan_reaches_the_heads_that_see_it_and_no_others(device):
    query, keys, values = operands(tokens=70, device=device)
    keys.scale[0, 0, 3] = torch.nan
    values.scale[1, 1, 69] = torch.nan
    query[2, 1, 0, 5] = torch.nan
    assert int(assert_right(query, keys, values).isnan().all(3).sum()) == 4 + 4 + 1


def test_views_of_a_larger_cache_and_strided_codes(device):
    query, keys, values = operands(tokens=80, device=device)
    assert_right(query[1:], keys[1:, :, 3:71], values[:2, :, 9:77])
    assert_right(query, dataclasses.replace(keys, data=keys.data.mT.contiguous().mT), values[..., :16])


@pytest.mark.parametrize("layout", ["int8", "a prompt"])
def test_no_tokens_give_zeros(layout, device):
    query, keys, values = operands(layout, 0, device)
    assert torch.equal(ops.quantized_attention(query, keys, values), torch.zeros_like(query))


@pytest.mark.parametrize("name", ["cpu", "portable"])
def test_decoding_allocates_nothing_of_the_caches_size(name):
    query, keys, values = operands(tokens=8192)
    with ops.use_backend(name):
        assert 0 < largest_allocation(ops.quantized_attention, query, keys, values) < keys.nbytes / 4


@pytest.mark.parametrize("lengths", [None, [9, 0, 2], [7, 0, 2], [5, 5, 5], [0, 0, 0]], ids=str)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("softcap", [None, 1.5])
def test_gradients(softcap, causal, lengths, monkeypatch, without_kernels):
    monkeypatch.setattr(portable, "_SCORED_QUERIES", 2)
    query, keys, values = operands("int4 keys, float8 values", 9, dtype=F64)
    keys = dataclasses.replace(keys, scale=keys.scale.double(), zero_point=keys.zero_point.double())
    values = dataclasses.replace(values, scale=values.scale.double())
    mask = torch.randn(3, 9, dtype=F64)
    leaves = [leaf.requires_grad_() for leaf in (query, mask, keys.scale, keys.zero_point, values.scale)]
    options = {"causal": causal, "lengths": lengths and torch.tensor(lengths)}
    if softcap:
        leaves.append(torch.randn(query.size(1), dtype=F64, requires_grad=True))
        options |= {"softcap": softcap, "sinks": leaves[-1]}
    grad = torch.randn_like(query)
    expected = reference.attention(query, reference.dequantize(keys), reference.dequantize(values), mask, **options)
    result = ops.quantized_attention(query, keys, values, mask, **options)
    assert_close(torch.autograd.grad(result, leaves, grad), torch.autograd.grad(expected, leaves, grad))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda query, keys: {"query": query[0]}, RuntimeError, "query has shape"),
        (lambda query, keys: {"query": query[:, :3]}, RuntimeError, "heads that divide 3"),
        (lambda query, keys: {"query": query[:2]}, RuntimeError, "a batch of 2"),
        (lambda query, keys: {"query": query.long()}, RuntimeError, "query has dtype"),
        (lambda query, keys: {"keys": keys[:, :, 1:]}, RuntimeError, "values has shape"),
        (lambda query, keys: {"keys": query}, TypeError, "keys must be"),
        (lambda query, keys: {"mask": torch.ones(8)}, RuntimeError, "mask has shape"),
        (lambda query, keys: {"mask": torch.ones(9).long()}, RuntimeError, "mask has dtype"),
        (lambda query, keys: {"lengths": torch.tensor([1, 10, 1])}, RuntimeError, "lengths holds 10"),
        (lambda query, keys: {"lengths": torch.tensor([1, -1, 1])}, RuntimeError, "lengths holds -1"),
        (lambda query, keys: {"lengths": torch.tensor([1])}, RuntimeError, "lengths has shape"),
        (lambda query, keys: {"scale": "1"}, TypeError, "scale must be"),
        (lambda query, keys: {"softcap": "1"}, TypeError, "softcap must be"),
        (lambda query, keys: {"softcap": 0}, RuntimeError, "softcap is 0"),
        (lambda query, keys: {"softcap": torch.nan}, RuntimeError, "softcap is nan"),
        (lambda query, keys: {"sinks": torch.ones(2)}, RuntimeError, "sinks has shape"),
        (lambda query, keys: {"sinks": torch.ones(8).long()}, RuntimeError, "sinks has dtype"),
    ],
)
def test_bad_input_also_after_a_good_call(change, error, message):
    query, keys, values = operands(tokens=9)
    good = {"query": query, "keys": keys, "values": values, "lengths": torch.tensor([9, 9, 9]), "softcap": 9.0}
    ops.quantized_attention(**good)
    with pytest.raises(error, match=message):
        ops.quantized_attention(**good | change(query, keys))


@pytest.mark.parametrize("part", ["data", "scale", "zero_point"])
def test_a_part_of_a_cache_that_is_no_tensor(part):
    query, keys, values = operands(tokens=9)
    keys = dataclasses.replace(keys, **{part: 1})
    with pytest.raises(TypeError, match=f"keys.{part} must be a Tensor, got int"):
        ops.quantized_attention(query, keys, values, torch.ones(9))
    with pytest.raises(TypeError, match=f"q.{part} must be a Tensor, got int"):
        ops.quantize_into(keys, query, 2, 0)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_a_finite_mask_hides_no_token_from_a_prompt_of_a_narrower_dtype(dtype, without_kernels):
    ones = ops.quantize(torch.ones(1, 1, 3, 16), **INT8)
    mask = torch.full((17, 3), torch.finfo(F32).min)
    mask[0] = -torch.inf
    attended = ops.quantized_attention(torch.zeros(1, 1, 17, 16, dtype=dtype), ones, ones, mask)
    assert attended[0, 0, :, 0].tolist() == [0] + [1] * 16


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_a_prompt_does_not_round_a_wider_mask(dtype, without_kernels):
    query, keys, values = operands("a prompt", 20, dtype=dtype)
    assert_right(query, keys, values, torch.randn(20) + 3000)


@pytest.mark.parametrize("tokens", [3, 17, 40])
def test_a_prompt_in_several_chunks(tokens, monkeypatch, without_kernels):
    monkeypatch.setattr(portable, "_PREFILL_QUERIES", 5)
    monkeypatch.setattr(portable, "_SCORED_QUERIES", 5)
    check_options("a prompt", "cpu", tokens=tokens)
    query, keys, values = operands("a prompt", tokens)
    assert_right(query, keys, values, torch.randn(17, tokens))
    assert_right(query, keys, values[..., :16])
    assert_right(query, keys, values[..., :16], causal=True, sinks=torch.randn(4))
    assert_right(query, keys, values, causal=True, lengths=torch.full((3,), tokens - 1))


@pytest.mark.parametrize("lowest", [-1e9, torch.finfo(F32).min])
def test_the_gradient_under_a_mask_that_is_hugely_negative_throughout(lowest, without_kernels):
    cache = ops.quantize(torch.tensor([1.0, 2.0]).view(1, 1, 2, 1), **INT8)
    query = torch.zeros(1, 1, 1, 1, requires_grad=True)
    ops.quantized_attention(query, cache, cache, torch.full((2,), lowest)).backward()
    assert_close(query.grad.item(), 0.25)


@pytest.mark.parametrize("layout", ["int8", "a prompt"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 3e38])
def test_a_nan_or_an_overflow_stays_in_its_head_in_the_backward_too(layout, poison, device):
    def run(query, keys, values):
        leaves = [leaf.requires_grad_() for leaf in (query, keys.scale, values.scale)]
        result = ops.quantized_attention(query, keys, values, causal=True, lengths=lengths)
        return [each.unflatten(1, (2, -1)) for each in (result, *torch.autograd.grad(result.sum(), leaves))]

    query, keys, values = operands(layout, 70, device)
    keys = dataclasses.replace(keys, scale=keys.scale.float())
    lengths = torch.tensor([69, 5, 66], device=device)
    clean = run(query.clone(), keys.clone(), values.clone())
    keys.scale[0, 0] = poison
    values.scale[1, 1] = poison
    query[2, 0] = poison
    is_clean = torch.tensor([[False, True], [True, False], [False, True]])
    for found, expected in zip(run(query, keys, values), clean, strict=True):
        assert torch.equal(found[is_clean], expected[is_clean])


def prompt(length, capacity):
    cache = ops.QTensor.zeros((1, 1, capacity, 16), **INT8)
    ops.quantize_into(cache, torch.randn(1, 1, length, 16), 2, 0)
    return torch.randn(1, 2, length, 16, requires_grad=True), cache


def training_step(query, cache, **options):
    ops.quantized_attention(query, cache, cache, causal=True, **options).sum().backward()


@pytest.mark.parametrize("length", [3, 64])
def test_the_capacity_beyond_the_lengths_costs_nothing(length, without_kernels):
    query, cache = prompt(length, 32768)
    with_spare = largest_allocation(lambda: training_step(query, cache, lengths=torch.tensor([length])))
    assert with_spare == largest_allocation(training_step, query, cache[:, :, :length])


@pytest.mark.parametrize(("spare", "features"), [(0, 16), (1, 16), (0, 8)])
def test_a_prompts_memory_is_linear_in_its_length(spare, features, monkeypatch, without_kernels):
    def step(query, cache):
        ops.quantized_attention(query, cache, cache[..., :features], causal=True).sum().backward()

    monkeypatch.setattr(portable, "_PREFILL_QUERIES", 256)
    short, long = (largest_allocation(step, *prompt(length, length + spare)) for length in (512, 1024))
    assert long <= 2.1 * short


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_a_prompt_goes_to_torch_unless_its_cache_is_much_larger(device, monkeypatch):
    for module in (attention, call):
        monkeypatch.setattr(module, "on_host", lambda tensor: False)
    prefill = mock.Mock(wraps=portable.prefill)
    monkeypatch.setattr(portable, "prefill", prefill)
    for capacity, by_torch in ((68, True), (69, False), (67, True)):  # One bucket of sizes, around 4 times 17 queries.
        query, keys, values = operands("a prompt", capacity, device, batch=1)
        prefill.reset_mock()
        assert_right(query, keys, values, causal=True, lengths=torch.tensor([20], device=device))
        assert prefill.called == by_torch


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_a_prompt_with_lengths_that_the_host_cannot_read_goes_to_the_kernel(device, monkeypatch):
    for module in (attention, call):
        monkeypatch.setattr(module, "on_host", lambda tensor: False)
    monkeypatch.delattr(portable, "prefill")
    query, keys, values = operands((INT4, INT8, 32, 3, 37), 300, device, batch=2)
    mask = torch.randn(37, 300, device=device)
    lengths = torch.tensor([70, 20], device=device)
    assert_right(query, keys, values, mask, causal=True, lengths=lengths)
