"""Slices keep the law."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import ops

from .reference import FORMATS, PACKED_BITS, assert_same_bits, dequantize, random_qtensor

SHAPE = (3, 7, 10)
bounds = st.none() | st.integers(-12, 12)
keys = st.lists(st.builds(slice, bounds, bounds) | st.integers(-3, 2), max_size=3)


@settings(max_examples=200)
@given(st.sampled_from(FORMATS), st.tuples(*[st.sampled_from([-1, 1, 2, 3, 4])] * 3), keys, st.integers(0, 3))
def test_a_slice_has_the_sliced_values_and_shares_all_or_nothing(format, block_shape, key, gap):
    q = random_qtensor(format, SHAPE, block_shape, zero_point_dtype=torch.int8)
    key = (*key[:gap], ..., *key[gap:])
    expected = dequantize(q)[key]
    with ops.use_backend("portable"):
        if expected.ndim == 0 and format in PACKED_BITS:
            with pytest.raises(RuntimeError, match="dimension"):
                q[key]
            return
        result = q[key]
    assert_same_bits(dequantize(result), expected)
    pairs = zip(tree_leaves(result), tree_leaves(q), strict=True)
    assert len({a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() for a, b in pairs}) == 1


@pytest.mark.parametrize("format", ["int8", "int4", "uint2"])
@pytest.mark.parametrize(
    "key",
    [
        (..., slice(1, 70)),
        (slice(1, 3), slice(3, 6), slice(7, 9)),
        (1, slice(1, None), slice(2, None)),
        (slice(None), slice(1, 6), 5),
        (slice(None), 4, 66),
        (slice(1, 1), slice(1, None)),
    ],
    ids=str,
)
def test_slices_that_are_copies_and_their_gradients(format, key, device):
    q = random_qtensor(format, (3, 7, 75), (-1, 2, 4), torch.float64, torch.float64, device)
    leaves = (q.scale.requires_grad_(), q.zero_point.requires_grad_())
    values = dequantize(q[key])
    expected = dequantize(q)[key]
    assert_same_bits(values, expected)
    upstream = torch.randn_like(expected)
    found = torch.autograd.grad(values, leaves, upstream)
    torch.testing.assert_close(found, torch.autograd.grad(expected, leaves, upstream))


def test_a_slice_on_a_block_and_a_byte_is_a_view_with_the_same_blocks():
    q = random_qtensor("int4", SHAPE, (-1, 2, 4))
    view = q.narrow(1, 2, 3)[1:, :, 4:9]
    assert (view.shape, view.block_shape, view.ndim) == ((2, 3, 5), q.block_shape, 3)
    assert view.data.data_ptr() == q.data[1, 2, 2].data_ptr()
    assert (q.nbytes, view.nbytes) == (3 * 7 * 5 + 4 * 3 * 4, 2 * 3 * 3 + 2 * 2 * 4)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda q: q[3], IndexError, "index 3 is out of range"),
        (lambda q: q[0, 0, 0, 0], IndexError, "expected at most 3"),
        (lambda q: q[::2], RuntimeError, "step 2"),
        (lambda q: q[torch.tensor([0])], TypeError, "see quantized_index_select"),
        (lambda q: q[None], TypeError, "each index"),
        (lambda q: q.narrow(1, 5, 3), RuntimeError, "do not fit"),
        (lambda q: q.narrow(1, 8, 0), IndexError, "start is 8"),
    ],
)
def test_bad_slices(function, error, message):
    with pytest.raises(error, match=message):
        function(random_qtensor("int8", SHAPE, (1, 1, -1)))
