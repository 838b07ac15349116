import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import autotune
import ops

from . import reference

FORMS = {  # Whether the index has k, x has k, and there are gates.
    "rows": (False, False, False),
    "gated rows": (False, False, True),
    "choices": (True, False, False),
    "gated choices": (True, False, True),
    "choices of own x": (True, True, False),
    "gated choices of own x": (True, True, True),
}


def operands(form="gated choices", *, rows=9, k=2, branches=3, widths=(5, 7), bias=True, **options):
    has_k, own_x, gated = FORMS[form]
    index = torch.randint(-1, branches + 1, (rows, k) if has_k else (rows,)).to(options.get("device"))
    shapes = [
        (rows, k, widths[0]) if own_x else (rows, widths[0]),
        (branches, widths[1], widths[0]),
        (branches, widths[1]) if bias else None,
        index.shape if gated else None,
    ]
    return index, *(None if shape is None else torch.randn(shape, **options).requires_grad_() for shape in shapes)


def layer(index, x, weight, bias=None, gates=None):
    return ops.switch_linear(index, x, weight, bias, gates=gates)


def check(index, *floats):
    reference.assert_matches(
        lambda *given: layer(index, *given), lambda *given: reference.switch_linear(index, *given), *floats
    )


@settings(max_examples=20)
@given(
    form=st.sampled_from(list(FORMS)),
    rows=st.integers(1, 40),
    k=st.integers(1, 3),
    branches=st.integers(1, 5),
    widths=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    bias=st.booleans(),
)
def test_equals_a_loop_over_rows(device, form, rows, k, branches, widths, bias):
    check(*operands(form, rows=rows, k=k, branches=branches, widths=widths, bias=bias, device=device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.complex64], ids=str)
def test_dtypes(device, dtype):
    for rows in (4, 40):
        check(*operands(rows=rows, widths=(19, 33), dtype=dtype, device=device))


@pytest.mark.parametrize("form", FORMS)
def test_complex_layers_with_real_gates_and_conjugate_views(form):
    index, x, weight, bias, gates = operands(form, dtype=torch.complex64)
    check(index, x.conj(), weight.mT.contiguous().mH, bias, None if gates is None else gates.real)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "empty", [{"rows": 0}, {"k": 0}, {"branches": 0}, {"widths": (0, 3)}, {"widths": (3, 0)}], ids=str
)
def test_zero_sizes(device, form, empty):
    check(*operands(form, **empty, device=device))


@pytest.mark.parametrize("value", [-1, 0, 2, 3, True])
def test_scalar_index(device, value):
    _, x, weight, bias, _ = operands(device=device)
    check(torch.tensor(value, device=device), x, weight, bias)


@pytest.mark.parametrize("only", range(4))
def test_each_gradient_alone(device, only):
    index, *floats = operands(device=device)
    check(index, *(tensor.detach().requires_grad_(position == only) for position, tensor in enumerate(floats)))


def test_transposed_and_shared_weights(device):
    index, x, weight, bias, gates = operands(rows=60, widths=(20, 35), device=device)
    check(index, x, weight.detach().mT.contiguous().mT.requires_grad_(), bias, gates)
    assert_close(layer(index, x, weight[:1].expand(3, -1, -1)), layer(index, x, weight[:1].repeat(3, 1, 1)))


def test_padded_rows_give_zeros_and_no_gradient_whatever_they_hold(device):
    index, x, weight, bias, gates = operands(rows=4, device=device)
    index = torch.tensor([[-1, 3], [1, -1], [3, 3], [1, 1]], device=device)
    with torch.no_grad():
        x[0::2] = math.nan
        gates[index != 1] = math.inf
        weight[0::2] = math.nan
        bias[0::2] = math.nan
    result = layer(index, x, weight, bias, gates)
    upstream = torch.ones_like(result)
    upstream[0::2] = math.nan
    result.backward(upstream)
    for tensor in (result, x.grad, weight.grad, bias.grad, gates.grad):
        assert tensor.isfinite().all()
        assert not tensor[0::2].any()
    assert gates.grad[1, 1] == 0


def test_an_infinite_upstream_gradient_stays_infinite(device):
    x, weight, gates = (torch.ones(shape, device=device, requires_grad=True) for shape in ((1, 3), (1, 2, 3), (1,)))
    layer(torch.tensor([0], device=device), x, weight, None, gates).backward(
        torch.full((1, 2), math.inf, device=device)
    )
    assert all(tensor.grad.isposinf().all() for tensor in (x, weight, gates))


def test_gradient_of_stride_zero_and_editing_the_result(device):
    index, x, weight, _, _ = operands("choices", device=device)
    layer(index, x, weight).mul_(2).sum().backward()
    exact = reference.wide(weight)
    (2 * reference.switch_linear(index, reference.wide(x), exact)).sum().backward()
    assert_close(weight.grad, exact.grad.float(), check_device=False)


@pytest.mark.parametrize("form", ["gated choices", "choices of own x"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_second_derivatives(form, dtype):
    index, *floats = operands(form, rows=4, widths=(2, 3), dtype=dtype)
    with ops.use_backend("portable"):
        assert torch.autograd.gradgradcheck(lambda *given: layer(index, *given), floats, fast_mode=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_follows_linear(compiled):
    index, x, weight, bias, gates = operands()
    with ops.use_backend("portable"):
        function = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
        with torch.autocast("cpu", torch.bfloat16):
            result = function(index, x.bfloat16(), weight, bias, gates)
            assert function(index, x.double(), weight.double()).dtype == torch.float64
        assert_close(result, layer(index, x.bfloat16(), weight.bfloat16(), bias.bfloat16(), gates), rtol=0, atol=0)
        result.sum().backward()
    assert weight.grad.dtype == gates.grad.dtype == torch.float32


def test_long_runs_in_16_bits_do_not_stall(device):
    x, weight, bias = (
        torch.ones(shape, dtype=torch.bfloat16, device=device) for shape in ((2048, 2), (1, 2, 2), (1, 2))
    )
    result = layer(torch.tensor(0, device=device), x, weight.requires_grad_(), bias.requires_grad_())
    assert all((grad == 2048).all() for grad in torch.autograd.grad(result.sum(), [weight, bias]))


@pytest.mark.parametrize("rows", [1, 32])
def test_long_dot_products_are_as_accurate_as_linears(backend, device, rows):
    """The kernels keep within 4 times `F.linear`'s error at its best, 2e-6. The portable path is that function."""
    x = torch.full((rows, 16384), 0.1, device=device)
    weight = torch.ones(1, 4, 16384, device=device)

    def error(result):
        return (result / (x.double() @ weight[0].double().t()) - 1).abs().max()

    best = error(torch.nn.functional.linear(x, weight[0])) if backend == "portable" else 2e-6
    assert error(ops.switch_linear(torch.zeros(rows, dtype=torch.int64, device=device), x, weight)) <= 4 * best


def test_very_wide_rows_on_the_cpu():
    assert layer(torch.tensor([0, 1]), torch.ones(2, 70_000), torch.ones(1, 1, 70_000)).tolist() == [[70_000], [0]]


def test_every_cpu_config_across_blocks_pieces_and_threads():
    index, *floats = operands(rows=1200, branches=4, widths=(530, 540))
    index[:, 0] = 0
    index[:900, 1] = 0
    index[index == 2] = 1
    index[-1, 0] = 2
    upstream = torch.randn(1200, 540)

    def run(floats, upstream):
        return reference.with_gradients(layer(index, *floats), floats, upstream)

    with ops.use_backend("portable"):
        expected = run([reference.wide(tensor) for tensor in floats], upstream.double())
    default = run(floats, upstream)
    kernels = [
        kernel for name, kernel in autotune.kernels().items() if name.startswith("switch_") and "llvmlite" in name
    ]
    assert len(kernels) == 3
    for kernel in kernels:
        for config in kernel.candidates:
            with kernel.forced(config):
                assert_close(run(floats, upstream), expected, rtol=1e-4, atol=2e-3, check_dtype=False)
    threads = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            if kernels[0].candidates[0]["blas_from"] > index.numel():  # A BLAS may sum in another order.
                assert_close(run(floats, upstream), default, rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"index": 1}, TypeError, "index must be a Tensor, got int"),
        ({"bias": 0.0}, TypeError, "bias must be a Tensor, got float"),
        ({"index": torch.zeros(9, 2)}, RuntimeError, "index must have an integer or bool dtype, got torch.float32"),
        ({"index": torch.zeros(9, 2, 1).long()}, RuntimeError, r"index must have shape .*, got \[9, 2, 1\]"),
        ({"index": torch.tensor(0)}, RuntimeError, r"gates must be None with an index of shape \[\]"),
        ({"x": torch.zeros(8, 5)}, RuntimeError, r"x must have shape \[9, 5\] .*, got \[8, 5\]"),
        ({"x": torch.zeros(9, 3, 5)}, RuntimeError, r"x must have shape \[9, 2, 5\] .*, got \[9, 3, 5\]"),
        ({"x": torch.zeros(9, 5, dtype=torch.cfloat)}, RuntimeError, "weight must have the dtype of x"),
        ({"weight": torch.zeros(3, 7, 5).double().to_sparse()}, RuntimeError, "weight must be a dense tensor"),
        ({"weight": torch.zeros(7, 5)}, RuntimeError, r"weight must have shape \[branches, out, in\], got \[7, 5\]"),
        (
            {"weight": torch.zeros(3, 7, 5).double()},
            RuntimeError,
            "weight must have the dtype of x, torch.float32, got",
        ),
        (
            {"weight": torch.zeros(3, 7, 5, device="meta")},
            RuntimeError,
            "weight is on meta, expected the device of index, cpu",
        ),
        ({"bias": torch.zeros(7)}, RuntimeError, r"bias must have shape \[3, 7\] .*, got \[7\]"),
        ({"gates": torch.zeros(9)}, RuntimeError, r"gates must have shape \[9, 2\] .*, got \[9\]"),
        ({"gates": torch.zeros(9, 2).long()}, RuntimeError, "gates must be float16, .*, got torch.int64"),
        (
            {"x": torch.zeros(9, 5).long(), "weight": torch.zeros(3, 7, 5).long(), "bias": None},
            RuntimeError,
            "x must be float16, .*, got torch.int64",
        ),
    ],
)
def test_errors(change, error, message):
    arguments = dict(zip(("index", "x", "weight", "bias", "gates"), operands(), strict=True))
    with pytest.raises(error, match=f"switch_linear: {message}"):
        ops.switch_linear(**arguments | change)
