"""The segment kernels compile for real GPUs, without spills and with 128-bit accesses."""

import pytest
import torch

import ops
from tests.support.compiled import TARGETS, compile_for

REDUCTIONS = ("sum", "mean", "max", "min", "prod")
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def forward_and_backward(formula, dtype, features, batch=()):
    data = torch.zeros(*batch, 4096, features, dtype=dtype, requires_grad=True)
    bounds = {"offsets": torch.arange(0, 4097, 16), "axis": len(batch)}
    if formula in REDUCTIONS:
        output = ops.segment_reduce(data.detach(), formula, **bounds)
        ops.segment_reduce_backward(output, output, data.detach(), formula, **bounds)
        output = ops.segment_reduce(data, formula, **bounds)
    elif formula == "extremum":
        output = torch.ops.fanout.segment_extremum(data, bounds["offsets"], len(batch), "max")[0]
    else:
        output = getattr(ops, f"segment_{formula}")(data, **bounds)
    output.backward(output.detach())


def cells():
    """Each reduction on each target and in each dtype, and each other formula once. The rest are slow tests.

    A mean is the sum's kernel with a division, and a minimum the maximum's with a sign, so each pair takes turns.
    """
    turns = {"sum": (0, 2), "mean": (1, 3), "max": (0, 2), "min": (1, 3), "prod": range(4)}
    for row, formula in enumerate((*REDUCTIONS, "softmax", "log_softmax", "logsumexp", "extremum")):
        for column, target in enumerate(TARGETS):
            for position, dtype in enumerate(DTYPES):
                shift = row // 2 * 2 if formula in REDUCTIONS else row
                is_quick = position == (shift + column) % 4 and column in turns.get(formula, [row % 4])
                yield pytest.param(
                    target, formula, dtype, marks=[pytest.mark.slow] * (not is_quick), id=f"{target}-{formula}-{dtype}"
                )


@pytest.mark.parametrize(("target", "formula", "dtype"), list(cells()))
def test_default_configs_do_not_spill_and_move_128_bits(target, formula, dtype):
    kernels = compile_for(target, forward_and_backward, formula, dtype, 64)
    assert {kernel.name for kernel in kernels} - {"_to_offsets"} == {
        "_reduce_tiles",
        "_fix_up_tiles",
        "_broadcast_tiles",
    }
    for kernel in kernels:
        assert kernel.spilled_bytes == 0, kernel.name
        if kernel.name in ("_reduce_tiles", "_broadcast_tiles"):  # The others read no rows.
            assert kernel.loads_128_bits, kernel.name
            assert kernel.stores_128_bits, kernel.name


@pytest.mark.parametrize(("features", "batch"), [(1, ()), (3, (2,)), (24, ()), (1000, (2,))])
def test_other_tilings_do_not_spill(features, batch):
    for kernel in compile_for("cuda:90", forward_and_backward, "mean", torch.float32, features, batch):
        assert kernel.spilled_bytes == 0, kernel.name
        assert kernel.loads_128_bits or features % 4 or kernel.name == "_to_offsets", kernel.name


def beyond_two_billion_rows():
    data = torch.empty(2**31 + 5, dtype=torch.bfloat16)  # Never touched, so it takes no memory.
    offsets = torch.tensor([0, len(data)])
    ops.segment_expand(ops.segment_reduce(data, "sum", offsets=offsets), offsets=offsets, size=len(data))


def test_more_than_two_billion_rows_are_passed_in_64_bits():
    kernels = compile_for("cuda:90", beyond_two_billion_rows)
    assert [(kernel.signature["rows"], kernel.spilled_bytes) for kernel in kernels] == [("i64", 0)] * 4
