"""No cast, save or load of a `QBuffer` ends in other weights without an error."""

import pytest
import torch

import ops
from tests.support.optional import needs

from .reference import assert_same_bits, dequantize, random_qtensor

CASTS = {
    "half": lambda module: module.half(),
    "bfloat16": lambda module: module.to(torch.bfloat16),
    "double": lambda module: module.double(),
    "type": lambda module: module.type(torch.float16),
    "type to integers": lambda module: module.type(torch.int8),
}


@pytest.mark.parametrize("cast", CASTS)
@pytest.mark.parametrize("format", ["int8", "uint4", "int32", "float8_e4m3fn"])
def test_no_cast_changes_it(format, cast, without_kernels):
    q = ops.quantize(torch.randn(2, 8) * torch.tensor([[1e-6], [1e7]]), format, block_shape=(1, -1))
    model = CASTS[cast](torch.nn.Sequential(ops.QBuffer(q.clone())))
    assert_same_bits(dequantize(model[0].q), dequantize(q))
    ops.QBuffer(q).load_state_dict(model[0].state_dict())


def test_a_cast_that_also_moves():
    q = ops.QBuffer(random_qtensor("int8", (2, 4), (1, 2), torch.float32, torch.float32)).to("meta", torch.float16).q
    assert (q.device.type, q.scale.device.type) == ("meta", "meta")
    assert (q.scale.dtype, q.zero_point.dtype) == (torch.float32, torch.float32)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_state_that_is_saved_after_to_empty_loads(device, without_kernels):
    scheme = {"format": "int4", "block_shape": (1, 4)}
    first, second = (ops.QBuffer(ops.QTensor.zeros((3, 7), **scheme, device=device)) for _ in range(2))
    x = torch.randn(3, 7)
    ops.quantize_into(first.to_empty(device="cpu").q, x, 0, 0)
    second.to_empty(device="cpu").load_state_dict(first.state_dict())
    assert_same_bits(dequantize(second.q), dequantize(ops.quantize(x, **scheme)))


@pytest.mark.parametrize("format", ["int4", "float8_e4m3fn"])
@pytest.mark.parametrize(("saved", "held"), [(torch.float16, torch.float32), (torch.float32, torch.float16)], ids=str)
def test_it_loads_the_saved_scales_whatever_dtype_it_had(format, saved, held, tmp_path, without_kernels):
    safetensors = needs("safetensors.torch")
    q = ops.quantize(torch.randn(3, 7) * 1e-6, format, block_shape=(1, 4), scale_dtype=saved)
    safetensors.save_model(torch.nn.Sequential(ops.QBuffer(q)), tmp_path / "model")
    earlier = ops.quantize(torch.ones(3, 7), format, block_shape=(1, 4), scale_dtype=held)
    model = torch.nn.Sequential(ops.QBuffer(earlier))
    before = dequantize(earlier)
    safetensors.load_model(model, tmp_path / "model")
    assert_same_bits(dequantize(model[0].q), dequantize(q))
    assert_same_bits(dequantize(earlier), before)


def without(name):
    return lambda state: {key: part for key, part in state.items() if key != name}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        *[(without(name), "together") for name in ("data", "scale", "zero_point", "layout")],
        (lambda state: state | {"data": state["data"].half()}, "data has dtype"),
        (lambda state: state | {"scale": state["scale"].long()}, "scale has dtype"),
        (lambda state: state | {"scale": state["scale"][:1]}, "scale has shape"),
        (lambda state: state | {"layout": torch.full_like(state["layout"], 255)}, "layout is"),
        (lambda state: ops.QBuffer(random_qtensor("uint4", (3, 8), (1, -1))).state_dict(), "layout is .*uint4"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_whole(damage, message, assign):
    ours, other = (ops.QBuffer(random_qtensor("int4", (3, 8), (1, -1), zero_point_dtype=torch.int8)) for _ in range(2))
    before = dequantize(ours.q)
    with pytest.raises(RuntimeError, match=message):
        ours.load_state_dict(damage(other.state_dict()), strict=False, assign=assign)
    assert_same_bits(dequantize(ours.q), before)


def test_a_state_of_other_modules_leaves_it_alone():
    model = torch.nn.Sequential(ops.QBuffer(random_qtensor("int4", (3, 8), (1, -1))), torch.nn.PReLU())
    assert model.load_state_dict({"1.weight": torch.ones(1)}, strict=False).missing_keys == [
        "0.data",
        "0.scale",
        "0.layout",
    ]


@pytest.mark.parametrize("format", ["int8", "uint8"])
def test_the_state_of_another_symmetry_is_refused(format):
    ours, other = (
        ops.QBuffer(ops.QTensor.zeros((2,), format, block_shape=(1,), symmetric=is_)) for is_ in (True, False)
    )
    with pytest.raises(RuntimeError, match=r'layout is .*"symmetric": false'):
        ours.load_state_dict(other.state_dict(), strict=False)


def test_loading_into_the_buffer_of_a_slice_leaves_the_source_alone():
    q = random_qtensor("int4", (1, 6), (1, 3))
    before = dequantize(q)
    ops.QBuffer(q[:, :3]).load_state_dict(ops.QBuffer(random_qtensor("int4", (1, 3), (1, 3))).state_dict())
    assert_same_bits(dequantize(q), before)
