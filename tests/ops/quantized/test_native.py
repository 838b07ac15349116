"""PyTorch's own quantized tensors go in, and the same type comes out, with ATen's values."""

import pytest
import torch

import ops
from tests.ops.test_conditions import refusal

from . import reference
from .reference import assert_same_bits, random_qtensor

pytestmark = pytest.mark.filterwarnings("ignore:.*quantized tensor creation functions")

DTYPES = [torch.quint8, torch.qint8, torch.qint32, torch.quint4x2, torch.quint2x4]
QUANTIZERS = [(dtype, "tensor") for dtype in DTYPES] + [(dtype, "channel") for dtype in DTYPES[:3]]
QUANTIZERS += [(dtype, "float") for dtype in DTYPES if dtype != torch.qint32]  # ATen's dequantize of that one aborts.
INDEX = torch.tensor([2, 0, 2, 1])


def make(dtype, scheme, shape=(3, 4, 5)):
    x = torch.rand(shape) * (1e8 if dtype == torch.qint32 else 2)
    if scheme == "tensor":
        return torch.quantize_per_tensor(x, 0.1, 1, dtype)
    scales = torch.rand(shape[1], dtype=torch.float64) / 4 + 0.1
    if scheme == "channel":
        return torch.quantize_per_channel(x, scales, torch.randint(3, shape[1:2]), 1, dtype)
    return torch.quantize_per_channel(x, scales.float(), torch.rand(shape[1]), 1, dtype)


COPIES = [
    (lambda q: ops.quantized_repeat(q, 1, 2, 1), lambda x: x.repeat(1, 2, 1)),
    (lambda q: ops.quantized_repeat(q, 2, 1, 3), lambda x: x.repeat(2, 1, 3)),
    (lambda q: ops.quantized_repeat(q, 2, 2, 1, 2, 2), lambda x: x.repeat(2, 2, 1, 2, 2)),
    (lambda q: ops.quantized_repeat(q, 1, 0, 1), lambda x: x.repeat(1, 0, 1)),
    (lambda q: ops.quantized_repeat_interleave(q, 3, 1), lambda x: x.repeat_interleave(3, 1)),
    (lambda q: ops.quantized_repeat_interleave(q, INDEX, 1), lambda x: x.repeat_interleave(INDEX, 1)),
    (lambda q: ops.quantized_index_select(q, 1, INDEX[:1]), lambda x: x.index_select(1, INDEX[:1])),
    (lambda q: ops.quantized_index_select(q, -1, INDEX), lambda x: x.index_select(-1, INDEX)),
    (lambda q: ops.quantized_cat([q, q], 1), lambda x: torch.cat([x, x], 1)),
    (lambda q: ops.quantized_cat([q, q, q], 2), lambda x: torch.cat([x, x, x], 2)),
    (lambda q: ops.quantized_unfold(q, 2, 3, 2), lambda x: x.unfold(2, 3, 2)),
]


@pytest.mark.parametrize(("dtype", "scheme"), QUANTIZERS, ids=str)
@pytest.mark.parametrize("length", [5, 8])
def test_copies_keep_the_quantizer_and_the_values(dtype, scheme, length):
    native = make(dtype, scheme, (3, 4, length))
    for ours, plain in COPIES:
        result = ours(native)
        expected = plain(native.dequantize())
        assert (result.dtype, result.qscheme(), result.shape) == (dtype, native.qscheme(), expected.shape)
        if expected.numel():
            assert_same_bits(result.dequantize(), expected)


@pytest.mark.parametrize(("dtype", "scheme"), QUANTIZERS, ids=str)
def test_dequantization_gives_atens_values(dtype, scheme):
    native = make(dtype, scheme)
    values = native.dequantize()
    with ops.use_backend("portable"):
        assert_same_bits(ops.dequantize(native), values)
        assert_same_bits(ops.dequantize_repeat(native, 2, 1, 2), values.repeat(2, 1, 2))
        assert_same_bits(ops.dequantize_repeat_interleave(native, INDEX, 1), values.repeat_interleave(INDEX, 1))


@pytest.mark.parametrize(("dtype", "scheme"), QUANTIZERS, ids=str)
def test_round_trip(dtype, scheme):
    native = make(dtype, scheme)
    q = ops.QTensor.from_torch(native)
    back = q.to_torch()
    assert (back.dtype, back.qscheme()) == (dtype, native.qscheme())
    assert_same_bits(back.dequantize(), native.dequantize())
    if dtype != torch.qint32:
        assert_same_bits(reference.dequantize(q, torch.float32), native.dequantize())


@pytest.mark.parametrize(("dtype", "scheme"), QUANTIZERS, ids=str)
def test_freed_storage_is_refused(dtype, scheme):
    def messages():  # A failure's traceback must not print the tensor.
        native = make(dtype, scheme)
        native.untyped_storage().resize_(0)
        return [refusal(call, [native]) for call in (ops.dequantize, lambda q: ops.quantized_repeat(q, 2, 1, 1))]

    assert all("freed or shrunk" in message for message in messages())


def test_the_base_case():
    native = torch.quantize_per_tensor(torch.tensor([1.0, 2.0, 3.0]), 1.0, 2, torch.quint8)
    result = ops.quantized_repeat(native, 4, 2)
    assert (result.shape, result.q_scale(), result.q_zero_point()) == ((4, 6), 1.0, 2)
    assert result.int_repr().tolist() == [[3, 4, 5] * 2] * 4


def test_the_quantizer_is_kept_to_the_last_bit():
    assert ops.quantized_repeat(make(torch.qint8, "tensor"), 1, 1, 2).q_scale() == 0.1
    native = make(torch.qint8, "channel")
    result = ops.quantized_repeat(native, 2, 1, 2, 1)
    assert result.q_per_channel_axis() == 2
    assert torch.equal(result.q_per_channel_scales(), native.q_per_channel_scales().repeat(2))


def test_qint32_with_float_zero_points():
    q = random_qtensor("int32", (3, 4), (1, -1), zero_point_dtype=torch.float32)
    result = ops.quantized_repeat(q.to_torch(), 2, 2)
    assert result.qscheme() == torch.per_channel_affine_float_qparams
    assert_same_bits(ops.dequantize(result), reference.dequantize(q).repeat(2, 2))


def test_views_go_in_and_come_out():
    native = make(torch.quint8, "tensor")
    view = native.transpose(0, 2)[1:]
    assert_same_bits(ops.quantized_repeat(view, 1, 2, 1).dequantize(), view.dequantize().repeat(1, 2, 1))
    assert ops.quantized_unfold(native, 2, 2, 1).data_ptr() == native.data_ptr()
    with pytest.raises(RuntimeError, match="must be contiguous"):
        ops.dequantize(make(torch.quint4x2, "tensor")[:1, :2, :2])


@pytest.mark.parametrize(
    ("format", "block_shape", "zero_point_dtype"),
    [
        ("int8", (-1, -1), None),
        ("uint8", (-1, -1), torch.float32),
        ("int8", (-1, 4), torch.int8),
        ("uint4", (2, 9), None),
    ],
)
def test_to_torch_keeps_the_values(format, block_shape, zero_point_dtype):
    q = random_qtensor(format, (5, 7), block_shape, zero_point_dtype=zero_point_dtype)
    assert_same_bits(q.to_torch().dequantize(), reference.dequantize(q))


def test_empty_quantized():
    empty = ops.empty_quantized([7], make(torch.quint4x2, "tensor"))
    assert (empty.dtype, empty.shape, empty.q_scale(), empty.q_zero_point()) == (torch.quint4x2, (7,), 0.1, 1)
    channels = torch.quantize_per_channel(torch.ones(4, 3), torch.ones(4), torch.arange(4), 0, torch.qint8)
    assert torch.equal(ops.empty_quantized([4, 9], channels).q_per_channel_zero_points(), torch.arange(4))
    with pytest.raises(RuntimeError, match=r"scale has shape \[4, 1\], expected \[5, 1\]"):
        ops.empty_quantized([5, 3], channels)


def test_a_result_that_the_quantizer_cannot_hold_points_to_from_torch():
    first = make(torch.qint8, "channel")
    second = make(torch.qint8, "channel")
    one = make(torch.qint8, "tensor")
    other = torch.quantize_per_tensor(one.dequantize(), 0.2, 1, torch.qint8)
    for call in (
        lambda: ops.quantized_unfold(first, 1, 2, 1),
        lambda: ops.quantized_cat([first, second], 0),
        lambda: ops.quantized_cat([one, other], 0),
        lambda: ops.quantized_cat([one, first], 0),
    ):
        with pytest.raises(RuntimeError, match=r"QTensor\.from_torch"):
            call()
    joined = ops.quantized_cat([ops.QTensor.from_torch(one), other], 0)
    assert_same_bits(ops.dequantize(joined), torch.cat([one.dequantize(), other.dequantize()]))
    with pytest.raises(RuntimeError, match="one for each channel along one dimension"):
        random_qtensor("int8", (4, 4), (1, 2)).to_torch()
