"""Weights that are not plain: transposed views, floats of another dtype under autocast, and codes."""

import dataclasses
import math

import pytest
import torch
from torch.testing import assert_close

import autotune
import ops
from ops.experts.backends import weight as weights
from ops.quantized.formats import FORMATS
from tests.ops.quantized import reference as quantized_reference

from . import reference
from .test_switch_linear import check, layer, operands

# Per channel, in groups, per tensor, per expert, ragged on all sides, for each input, for each element.
LAYOUTS = [(1, 1, -1), (1, 1, 64), (-1, -1, -1), (1, -1, -1), (2, 5, 24), (1, -1, 1), (1, 1, 1)]


@pytest.fixture(autouse=True)
def short_runs_take_the_gemv(monkeypatch):
    monkeypatch.setattr("ops.experts.backends.cpu._WORTH_A_PASS", 0)


def short_and_long_runs(form="gated choices", **options):
    """Branch 0 has a run that is worth packing, 1 has three entries, 2 has one, and 3 has none."""
    index, *floats = operands(form, rows=12, branches=4, **options)
    entries = torch.tensor([0] * 18 + [1, 1, 1, 2, -1, 4], device=index.device)
    return entries[torch.randperm(24)].view(12, 2), *floats


def transposed(tensor):
    return tensor.detach().mT.contiguous().mT.requires_grad_(tensor.requires_grad)


def quantized(weight, format, block_shape, symmetric=True):
    """Blocks differ in size, so that a wrong scale shows."""
    sizes = 2 ** torch.linspace(-2, 1, weight.numel(), device=weight.device).view(weight.shape)
    return ops.quantize(weight.detach() * sizes, format, block_shape=block_shape, symmetric=symmetric)


def check_codes(index, x, q, bias, gates, of_scales=False):
    """Against the loop over rows, with values that are worked out from the codes in float64."""
    codes = quantized_reference.numbers_of(q).double()
    names = ["scale", "zero_point"][: 1 + (q.zero_point is not None)]
    scales = [getattr(q, name).detach() for name in names]
    scales = [part.requires_grad_(of_scales) for part in scales if part.is_floating_point()]

    def ours(x, bias, gates, *scales):
        return layer(index, x, dataclasses.replace(q, **dict(zip(names, scales, strict=False))), bias, gates)

    def exact(x, bias, gates, scale, zero_point=q.zero_point):
        def broadcast(part):
            return 0 if part is None else quantized_reference.by_element(part.cpu(), q.shape, q.block_shape)

        return reference.switch_linear(index, x, (codes.cpu() - broadcast(zero_point)) * broadcast(scale), bias, gates)

    reference.assert_matches(ours, exact, x, bias, gates, *scales)


def largest_allocation(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    return max(event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")


# Transposed weights


@pytest.mark.parametrize("widths", [(1, 1), (3, 70), (300, 37)], ids=str)
@pytest.mark.parametrize("form", ["gated choices", "choices of own x"])
def test_transposed_weights_for_runs_of_any_length(device, form, widths):
    index, x, weight, bias, gates = short_and_long_runs(form, widths=widths, device=device)
    check(index, x, transposed(weight), bias, gates)


def test_the_gradient_of_a_transposed_weight_is_laid_out_like_it(device):
    index, x, weight, _, _ = operands(device=device)
    weight = transposed(weight)
    (grad,) = torch.autograd.grad(layer(index, x, weight).sum(), weight)
    assert grad.stride() == weight.stride()


def test_second_derivatives_of_a_transposed_weight():
    index, x, weight, bias, gates = operands(rows=4, widths=(2, 3), dtype=torch.float64)
    floats = (x, weight.detach().mT.contiguous().requires_grad_(), bias, gates)
    with ops.use_backend("portable"):
        assert torch.autograd.gradgradcheck(lambda x, w, *rest: layer(index, x, w.mT, *rest), floats, fast_mode=True)


@pytest.mark.parametrize("lay_out", [torch.clone, transposed])
def test_an_infinite_weight_reaches_only_its_own_column(device, lay_out):
    index, x, weight, _, _ = short_and_long_runs(widths=(7, 5), device=device)
    weight.detach()[:, 4, 6] = math.inf
    result = layer(index, x, lay_out(weight))[(index >= 0) & (index < 4)]
    assert result[:, :4].isfinite().all()
    assert result[:, 4].isinf().all()


@pytest.mark.parametrize("lay_out", [torch.clone, transposed])
@pytest.mark.parametrize(("rows", "widths"), [(21, (1, 3)), (31, (67, 131)), (801, (529, 277))], ids=str)
def test_bfloat16_is_exact_on_small_integers_for_odd_sizes_across_blocks(seven_threads, lay_out, rows, widths):
    """A processor may multiply it in pairs, of features or of rows. No sum here needs more than one rounding."""
    index, *floats = operands("rows", rows=rows, branches=2, widths=widths, dtype=torch.bfloat16)
    x, weight, bias, upstream = (each.detach().round() for each in (*floats[:3], torch.randn(rows, widths[1])))
    index = torch.arange(rows) // (rows - 2)
    floats = [each.requires_grad_() for each in (x, lay_out(weight), bias)]
    exact = [reference.wide(tensor) for tensor in floats]
    with ops.use_backend("portable"):
        expected = reference.with_gradients(layer(index, *exact), exact, upstream.double())
    actual = reference.with_gradients(layer(index, *floats), floats, upstream.bfloat16())
    assert_close(actual, [tensor.bfloat16() for tensor in expected], rtol=0, atol=0)


# Autocast


def test_autocast_rounds_the_weight_as_a_cast_does(device):
    index, *floats = short_and_long_runs(widths=(40, 33), device=device)
    x, weight, bias, gates = floats
    with torch.autocast(device.type, torch.bfloat16):
        result = layer(index, *floats)
    expected = layer(index, x.bfloat16(), weight.bfloat16(), bias.bfloat16(), gates)
    upstream = torch.randn_like(result)
    assert_close(*(reference.with_gradients(each, floats, upstream) for each in (result, expected)), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["portable", "cpu"], indirect=True)
def test_autocast_casts_no_weight_that_is_not_chosen(backend):
    index = torch.tensor([[3, 9]])
    x = torch.randn(1, 64)
    weight = torch.randn(16, 64, 64)
    with torch.autocast("cpu", torch.bfloat16):
        assert largest_allocation(lambda: layer(index, x, weight)) <= weight[0].nbytes


# Codes


@pytest.mark.parametrize(  # Each costs two kernels. The slow ones are read as another format is.
    "format",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in ("uint8", "int4", "float8_e5m2"))) for name in FORMATS],
)
def test_every_format(device, format):
    index, x, weight, bias, gates = short_and_long_runs(widths=(128, 19), device=device)
    check_codes(index, x, quantized(weight, format, (1, 1, 64), format[0] != "u"), bias, gates)


@pytest.mark.parametrize("block_shape", LAYOUTS, ids=str)
@pytest.mark.parametrize(
    ("format", "widths"), [("int8", (128, 19)), ("uint4", (128, 19)), ("uint4", (301, 70))], ids=str
)
def test_every_layout_with_the_gradient_of_its_scales(device, format, widths, block_shape):
    index, x, weight, bias, gates = short_and_long_runs(widths=widths, device=device)
    check_codes(index, x, quantized(weight, format, block_shape, format[0] != "u"), bias, gates, of_scales=True)


@pytest.mark.parametrize("block_shape", [(1, 1, -1), (3, 5, 24), (-1, -1, -1)], ids=str)
def test_the_gradient_of_scales_in_several_passes(device, block_shape, monkeypatch):
    """Three experts fit a pass, which takes two of the four."""
    monkeypatch.setattr("ops.experts.linear_plans._FLOATS_PER_PASS", 3 * 32 * 7)
    index, x, weight, bias, gates = short_and_long_runs(widths=(32, 7), device=device)
    q = quantized(weight, "int8", block_shape)
    check_codes(index, x, dataclasses.replace(q, zero_point=torch.rand_like(q.scale)), bias, gates, of_scales=True)


@pytest.mark.parametrize("format", ["int8", "uint4"])
def test_codes_and_scales_with_any_strides(device, format):
    index, x, weight, bias, gates = short_and_long_runs("choices of own x", widths=(64, 40), device=device)
    q = quantized(weight, format, (1, 3, 32), format[0] != "u")
    apart = torch.stack([q.data, q.data], -1)[..., 1]
    for change in ({"data": transposed(q.data)}, {"data": apart}, {"scale": transposed(q.scale)}):
        check_codes(index, x, dataclasses.replace(q, **change), bias, gates, of_scales=True)


def test_16_bit_rows_and_scales_with_float_zero_points(device):
    index, x, weight, bias, gates = short_and_long_runs(widths=(64, 19), dtype=torch.bfloat16, device=device)
    q = quantized(weight, "int4", (1, 1, 32))
    q = dataclasses.replace(q, scale=q.scale.bfloat16(), zero_point=torch.rand_like(q.scale))
    check_codes(index, x, q, bias, gates, of_scales=True)


@pytest.mark.parametrize("empty", [{"rows": 0}, {"branches": 0}, {"widths": (0, 3)}, {"widths": (3, 0)}], ids=str)
def test_zero_sizes(device, empty):
    index, x, weight, bias, gates = operands(**empty, device=device)
    check_codes(index, x, quantized(weight, "int8", (1, 1, -1)), bias, gates, of_scales=True)


def test_torchs_matmul_takes_codes_a_slab_at_a_time(monkeypatch):
    monkeypatch.setattr(weights, "_SLAB_ELEMENTS", 1)
    index, x, weight, bias, gates = short_and_long_runs(widths=(301, 290))
    q = quantized(weight, "uint4", (1, 7, 24), False)
    kernels = [autotune.kernels()[f"{name}.llvmlite"] for name in ("switch_linear", "switch_linear_x_grad")]
    with ops.use_backend("cpu"):
        layer(index, x, q)
        configs = [{**kernel.candidates[0], "blas_from": 3} for kernel in kernels]
        with kernels[0].forced(configs[0]), kernels[1].forced(configs[1]):
            check_codes(index, x, q, bias, gates)


@pytest.mark.parametrize("backend", ["portable", "cpu"], indirect=True)
def test_no_pass_makes_floats_of_all_the_weights(backend):
    index, x, weight, bias, gates = operands(rows=40, branches=6, widths=(1024, 1024))
    q = quantized(weight, "int8", (1, 1, -1))
    q.scale.requires_grad_()
    assert largest_allocation(lambda: layer(index, x, q, bias, gates).sum().backward()) <= 2 * weight[0].nbytes
    assert q.scale.grad.any()


def test_second_derivatives_of_scales_and_zero_points():
    index, x, weight, bias, gates = operands(rows=4, widths=(3, 2), dtype=torch.float64)
    q = quantized(weight, "int4", (2, 1, 2))

    def function(x, bias, gates, scale, zero_point):
        return layer(index, x, dataclasses.replace(q, scale=scale, zero_point=zero_point), bias, gates)

    floats = (x, bias, gates, q.scale.requires_grad_(), torch.rand_like(q.scale).requires_grad_())
    with ops.use_backend("portable"):
        assert torch.autograd.gradgradcheck(function, floats)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda q: q[0], RuntimeError, r"weight must have shape \[branches, out, in\], got \[7, 5\]"),
        (lambda q: q[:, :, :4], RuntimeError, r"x must have shape \[9, 4\]"),
        (lambda q: q.to("meta"), RuntimeError, "weight is on meta"),
        (lambda q: dataclasses.replace(q, scale=q.scale[1:]), RuntimeError, r"scale has shape \[2, 7, 1\]"),
        (lambda q: dataclasses.replace(q, scale=None), TypeError, "scale must be a Tensor"),
        (lambda q: dataclasses.replace(q, format="int3"), RuntimeError, ".*int3"),
    ],
)
def test_errors(change, error, message):
    index, x, weight, _, _ = operands()
    with pytest.raises(error, match=f"switch_linear: {message}"):
        layer(index, x, change(quantized(weight, "int4", (1, 1, -1))))
