"""The quantized kernels in the interpreter: each load and store."""

import numpy as np
import pytest
import torch

import ops
from tests.ops.quantized import reference
from tests.ops.quantized.reference import assert_same_bits, random_qtensor
from tests.support import audit

from .quantized_cases import CASES

every_case = pytest.mark.parametrize(("operand", "ours", "plain", "traffic"), CASES.values(), ids=list(CASES))


@every_case
def test_each_byte_is_written_once_and_little_is_read_twice(operand, ours, plain, traffic, launches):
    q = random_qtensor(*operand)
    result = ours(q)
    written = result.data if isinstance(result, ops.QTensor) else result
    assert (audit.writes_by_byte(launches, written) == 1).all()
    read = [q.data] if isinstance(result, ops.QTensor) else [q.data, q.scale, q.zero_point]
    least = written.nbytes + sum(part.nbytes for part in read if part is not None)
    assert audit.bytes_moved(launches) <= traffic * least
    for launch in launches:  # Nothing is stored anywhere else, such as in an unpacked temporary.
        addresses = np.concatenate([part for parts in launch.stores.values() for part in parts]) - written.data_ptr()
        assert addresses.max() < written.nbytes


def test_a_small_source_is_spread_over_many_programs(launches):
    ops.quantized_repeat(random_qtensor("int8", (1024,), (-1,)), 400)
    (launch,) = launches
    assert launch.programs >= 50
    assert launch.bytes_by_program().max() == launch.bytes_by_program().min()


@pytest.mark.parametrize("dim", [0, 1])
def test_the_kernels_follow_no_index_that_is_out_of_range(dim, launches, monkeypatch):
    """As on a GPU, where the host does not look. The audit raises on a stray access."""
    monkeypatch.setattr(ops.quantized.checks, "index_values", lambda *args: None)
    q = random_qtensor("int4", (5, 33), (2, 4))
    result = ops.quantized_index_select(q, dim, torch.tensor([-1, 2**40, 33, 1]))
    assert_same_bits(reference.dequantize(result).select(dim, 3), reference.dequantize(q).select(dim, 1))
