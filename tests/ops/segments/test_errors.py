"""Bad input gets an error that names the op and the argument, and never a stray access."""

import numpy as np
import pytest
import torch

import ops

BAD_REDUCE = [
    ({"offsets": [0, 10**9]}, RuntimeError, r"offsets must not exceed the 6 rows, got offsets\[1\] = 1000000000"),
    ({"offsets": [-1, 6]}, RuntimeError, r"offsets must not be negative, got offsets\[0\] = -1"),
    ({"offsets": [0, 4, 3, 6]}, RuntimeError, r"offsets must never decrease, but offsets\[2\] = 3"),
    ({"offsets": [0, 2**63 - 1, -(2**63), 6]}, RuntimeError, "offsets must not be negative"),
    ({"offsets": torch.zeros(0, dtype=torch.int64)}, RuntimeError, "offsets must have at least one entry"),
    ({"lengths": [7, -1]}, RuntimeError, r"lengths must not be negative, got lengths\[1\] = -1"),
    ({"lengths": [2, 3]}, RuntimeError, "lengths must sum to the number of rows, 6, got 5"),
    ({"lengths": [2, 5]}, RuntimeError, ".*Expected all rows of lengths along axis"),
    (
        {"lengths": [2**62] * 4 + [6]},
        RuntimeError,
        "lengths must sum to the number of rows, 6, got 18446744073709551622",
    ),
    ({"lengths": torch.zeros(0, dtype=torch.int64)}, RuntimeError, "lengths must sum to the number of rows, 6, got 0"),
    ({"lengths": [[3], [3]], "axis": 1}, RuntimeError, r"lengths must be 1-D, or have the data's \[6\]"),
    ({"lengths": [[6]]}, RuntimeError, "lengths must be 1-D when axis is 0"),
    ({"lengths": torch.tensor(6)}, RuntimeError, "lengths must be 1-D"),
    ({"lengths": [6.0]}, RuntimeError, "lengths has dtype torch.float32, expected torch.int64 or torch.int32"),
    ({"lengths": (6,)}, TypeError, "lengths must be a Tensor, got tuple"),
    ({"lengths": [6], "num_segments": 2}, RuntimeError, "num_segments is 2, but lengths describes 1"),
    ({"indices": [0, 1, 0, 1, 2, 2]}, RuntimeError, r"indices must be sorted, but indices\[2\] = 0 .* sort them"),
    ({"indices": [-1, 0, 0, 1, 2, 2]}, IndexError, r"indices must lie in \[0, 3\), got indices\[0\] = -1"),
    ({"indices": [0, 0, 0, 1, 2, 2], "num_segments": 2}, IndexError, r"indices must lie in \[0, 2\)"),
    ({"indices": [0] * 5 + [2**63 - 1]}, IndexError, "indices must lie in"),
    ({"indices": [0, 1]}, RuntimeError, "indices must have one entry for each of the 6 rows, got 2"),
    ({"indices": [0] * 6, "num_segments": -1}, RuntimeError, "num_segments must lie in"),
    ({"indices": [0] * 6, "num_segments": 1.0}, TypeError, "num_segments must be an int, got float"),
    ({"indices": [0] * 6, "lengths": [6]}, RuntimeError, "expected indices alone"),
    ({}, RuntimeError, "expected bounds, such as lengths or offsets"),
    ({"lengths": [6], "axis": 2}, IndexError, "axis is 2, expected -2 to 1"),
    ({"lengths": [6], "axis": "0"}, TypeError, "axis must be an int, got str"),
    ({"lengths": [6], "unsafe": "no"}, TypeError, "unsafe must be a bool"),
    ({"lengths": [6], "initial": "1"}, TypeError, "initial must be a number, got str"),
    ({"lengths": [6], "initial": 1j}, RuntimeError, "initial must be a value that the data's torch.float32 can hold"),
    ({"lengths": [6], "initial": 1e300}, RuntimeError, "initial must be a value"),
    ({"lengths": [6], "initial": 10**30}, RuntimeError, "initial must fit 64 bits"),
    ({"lengths": [6], "initial": 0.5, "data": [1] * 6}, RuntimeError, "initial must be a value"),
    ({"lengths": [6], "reduce": "median"}, RuntimeError, "unknown reduce 'median'; expected one of sum, mean"),
    ({"lengths": [6], "reduce": sum}, TypeError, "reduce must be a str"),
    (
        {"lengths": [6], "reduce": "mean", "data": [1] * 6},
        RuntimeError,
        "data has dtype torch.int64, for mean, expected",
    ),
    ({"lengths": [6], "reduce": "max", "data": [1j] * 6}, RuntimeError, "data has dtype torch.complex64, for max"),
    ({"lengths": [6], "data": [True] * 6}, RuntimeError, "data has dtype torch.bool"),
    ({"lengths": [6], "data": np.ones(6)}, TypeError, "data must be a Tensor, got ndarray"),
    ({"lengths": [1], "data": torch.tensor(1.0)}, RuntimeError, "data must have at least one dimension"),
    ({"lengths": [6], "data": torch.ones(6).to_sparse()}, RuntimeError, "data must be a dense tensor"),
]


def on(device, arguments):
    return {
        name: torch.as_tensor(value).to(device) if isinstance(value, list | torch.Tensor) else value
        for name, value in arguments.items()
    }


@pytest.mark.parametrize(("arguments", "error", "message"), BAD_REDUCE, ids=[case[2][:40] for case in BAD_REDUCE])
def test_bad_reduce(device, arguments, error, message):
    with pytest.raises(error, match=f"^segment_reduce: .*{message}"):
        ops.segment_reduce(**on(device, {"data": torch.ones(6, 3), "reduce": "sum"} | arguments))


@pytest.mark.parametrize("kind", ["sum", "max"])
@pytest.mark.parametrize("name", ["grad", "output"])
@pytest.mark.parametrize("bad", [torch.ones(1, 3), torch.ones(2, 2), torch.ones(2), torch.ones(2, 3).double()])
def test_bad_backward(device, kind, name, bad):
    good = {"grad": torch.ones(2, 3), "output": torch.ones(2, 3), "data": torch.ones(6, 3), "lengths": [2, 4]}
    with pytest.raises(RuntimeError, match=rf"^segment_reduce_backward: {name} must have shape \[2, 3\] and dtype"):
        ops.segment_reduce_backward(reduce=kind, **on(device, good | {name: bad}))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"lengths": [1, 1, 1]}, RuntimeError, "values must have one entry for each of the 3 segments, got 2"),
        ({"lengths": [1, 1], "size": 3}, RuntimeError, "lengths must sum to the number of rows, 3, got 2"),
        ({"offsets": [0, 1, 5], "size": 3}, RuntimeError, "offsets must not exceed the 3 rows"),
        ({"lengths": [1, 1], "size": -2}, RuntimeError, "size must lie in"),
        ({"indices": [0, 2]}, IndexError, r"indices must lie in \[0, 2\)"),
        ({"indices": [0, 1], "size": 3}, RuntimeError, "indices must have one entry for each of the 3 rows"),
    ],
)
def test_bad_expand(device, arguments, error, message):
    with pytest.raises(error, match=f"^segment_expand: {message}"):
        ops.segment_expand(torch.ones(2, device=device), **on(device, arguments))


@pytest.mark.parametrize("function", [ops.segment_softmax, ops.segment_log_softmax, ops.segment_logsumexp])
def test_bad_softmax(device, function):
    with pytest.raises(RuntimeError, match=f"^{function.__name__}: data has dtype torch.int64"):
        function(**on(device, {"data": [1, 2], "lengths": [2]}))
    with pytest.raises(RuntimeError, match=f"^{function.__name__}: indices must be sorted"):
        function(**on(device, {"data": [1.0, 2.0], "indices": [1, 0]}))


def test_tensors_on_different_devices():
    data = torch.ones(2)
    lengths = torch.tensor([1, 1])
    with pytest.raises(RuntimeError, match="lengths is on meta, expected the device of the data, cpu"):
        ops.segment_reduce(data, "sum", lengths=lengths.to("meta"))
    with pytest.raises(RuntimeError, match="grad is on meta, expected the device of the data, cpu"):
        ops.segment_reduce_backward(data.to("meta"), data, data, "sum", lengths=lengths)


def test_unsafe_allows_a_smaller_sum_and_only_a_gpu_skips_the_check(backend, device):
    data = torch.ones(6, device=device)
    assert ops.segment_reduce(data, "sum", **on(device, {"lengths": [2, 3]}), unsafe=True).tolist() == [2, 3]
    for bounds in ({"lengths": [2, 10**12]}, {"offsets": [-5, 2, 10**12]}):
        if backend == "triton":
            assert ops.segment_reduce(data, "sum", **on(device, bounds), unsafe=True).tolist() == [2, 4]
        else:
            with pytest.raises(RuntimeError, match=next(iter(bounds))):
                ops.segment_reduce(data, "sum", **on(device, bounds), unsafe=True)


@pytest.mark.parametrize("features", [1, 3, 20])
def test_the_ops_themselves_survive_any_offsets(backend, device, features):
    """The interpreter fails on a stray access. Elsewhere a stray read would meet the NaNs around the data."""
    rows = 150 if backend == "triton" else 30_000
    padded = torch.full((4, rows, features), torch.nan, device=device)
    data = padded[1:3].fill_(1)
    for _ in range(3 if backend == "triton" else 30):
        offsets = torch.randint(-rows // 2, 2 * rows, (2, 9), device=device)
        offsets[torch.rand(2, 9) < 0.15] = 2**62
        output = torch.ops.fanout.segment_reduce(data, offsets, 1, "max", None)
        gradient = torch.ops.fanout.segment_reduce_backward(output, output, data, None, offsets, 1, "max", None)
        assert (output.shape, gradient.shape) == ((2, 8, features), data.shape)
        assert not torch.ops.fanout.segment_reduce(data, offsets.sort().values, 1, "max", None).isnan().any()
