"""Every candidate config of the Triton and the CPU kernels, on inputs whose segments cross tiles."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import ops
from ops.segments.backends.tuning import KERNEL_NAMES
from tests.support.keys import kernel

from . import reference

SKEWED = [0, 3, 0, 0, 1, 700, 1, 1, 2, *[0] * 70, 130, 64, 0, 5]


@contextlib.contextmanager
def candidate(compiler, number):
    with contextlib.ExitStack() as stack:
        for each in (kernel(f"{name}.{compiler}") for name in KERNEL_NAMES):
            stack.enter_context(each.forced(each.candidates[number % len(each.candidates)]))
        yield


@contextlib.contextmanager
def on_the_cpu_with(**settings):
    with contextlib.ExitStack() as stack:
        for each in (kernel(f"{name}.llvmlite") for name in KERNEL_NAMES):
            stack.enter_context(each.forced(each.candidates[0] | settings))
        yield


def check_all_passes(lengths, features, device, kinds=("mean", "max"), batches=()):
    spans = reference.spans_of(lengths, first=2)
    offsets = torch.tensor([2] + [end for _, end in spans], device=device)
    data = torch.randn(spans[-1][1] + 3, features).mul(2).round()
    grad = torch.randn(len(spans), features)
    on_device = [tensor.to(device).expand(*batches, -1, -1) for tensor in (grad, data)]
    options = {"offsets": offsets, "axis": len(batches)}
    for kind in kinds:
        output = ops.segment_reduce(on_device[1], kind, **options)
        reference.assert_rounded(output, reference.reduce(data, kind, spans).expand(output.shape))
        gradient = ops.segment_reduce_backward(on_device[0], output, on_device[1], kind, **options)
        reference.assert_rounded(gradient, reference.backward(grad, data, kind, spans).expand(gradient.shape))


CANDIDATES = [
    (name, compiler, number)
    for name, compiler in (("cpu", "llvmlite"), ("triton", "triton"))
    for number in range(max(len(kernel(f"{each}.{compiler}").candidates) for each in KERNEL_NAMES))
]


@pytest.mark.parametrize(
    ("backend", "compiler", "number"),
    [
        pytest.param(*case, marks=[pytest.mark.gpu] * (case[0] == "triton" and torch.cuda.is_available()))
        for case in CANDIDATES
    ],
    indirect=["backend"],
)
def test_every_candidate(backend, device, compiler, number):
    stretch = 1 if backend == "triton" and device.type == "cpu" else 300
    with candidate(compiler, number):
        check_all_passes([length * stretch if length > 60 else length for length in SKEWED], 40, device)


@pytest.mark.parametrize("features", [1, 2, 3, 4, 8, 17, 64, 1031])
def test_every_tiling(backend, device, features):
    if backend == "triton" and device.type == "cpu":  # Just enough for several programs.
        features = 144 if features > 1000 else features
        longest = {1: 9000, 2: 9000, 3: 2200, 4: 9000, 8: 4500, 17: 300, 64: 600, 144: 300}[features]
    else:
        longest = 200_000 // features
    check_all_passes([0, 3, 0, 1, longest, 1, 2, *[0] * 9, longest // 5, 5], features, device, ["max"], batches=(2,))


@pytest.mark.parametrize("features", [5, 12, 16, 33, 80, 96, 100, 128, 160, 200, 1088])
def test_every_width_of_the_cpu_with_and_without_streaming(features, monkeypatch):
    monkeypatch.setattr("ops._cpu.memory.is_paged_in", lambda tensor: True)
    for stream_bytes in (0, 1 << 62):
        with on_the_cpu_with(stream_bytes=stream_bytes):
            check_all_passes([*range(40), 300, 0, 1], features, "cpu", ["max" if features % 3 == 2 else "mean"])


@pytest.mark.parametrize("features", [16, 33, 128, 200, 1088])
def test_interleaved_rows_of_the_cpu_are_each_read_once(features):
    lengths = [*range(20), 127, 128, 129, 0, 517, 3000]
    with on_the_cpu_with(interleave_bytes=0):
        check_all_passes(lengths, features, "cpu", ["max" if features % 3 == 2 else "mean"], batches=(2,))


@pytest.mark.parametrize("features", [16, 200])
def test_the_first_of_tied_rows_wins_when_they_are_interleaved(features):
    data = torch.randint(3, (4000, features)).float()
    with on_the_cpu_with(interleave_bytes=0):
        rows = ops.compat.segment_max_csr(data, torch.arange(0, 4001, 10))[1]
    assert torch.equal(rows, data.view(400, 10, -1).argmax(1) + torch.arange(0, 4000, 10)[:, None])


@pytest.mark.parametrize(("features", "kind"), [(1, "max"), (3, "max"), (4, "min")])
def test_a_nan_wins_from_every_lane_and_opposite_infinities_are_none(features, kind):
    data = torch.randn(40 * features + 1, 40, features)
    data[:, 0] = torch.inf
    data[:, 32] = -torch.inf
    data.flatten(1).diagonal().fill_(torch.nan)
    output = ops.segment_reduce(data.flatten(0, 1), kind, lengths=torch.full((len(data),), 40))
    assert_close(output, data.amax(1) if kind == "max" else data.amin(1), equal_nan=True)


@pytest.mark.parametrize(("features", "kind"), [(1, "max"), (2, "mean"), (3, "max"), (4, "min"), (8, "sum")])
def test_runs_of_short_segments_on_the_cpu(features, kind):
    lengths = [*range(70), 0, 0, 4096 // features, 1, 4096 // features + 1, *[2, 0, 1] * 20]
    check_all_passes(lengths, features, "cpu", [kind], batches=(2,))
    own = torch.tensor([lengths, lengths[::-1]])
    data = torch.randn(2, sum(lengths), features)
    output = ops.segment_reduce(data, kind, lengths=own, axis=1, empty=7)
    pieces = [piece for rows, sizes in zip(data, own.tolist(), strict=True) for piece in rows.split(sizes)]
    alone = [ops.segment_reduce(piece, kind, lengths=torch.tensor([len(piece)]), empty=7) for piece in pieces]
    assert torch.equal(output.flatten(0, 1), torch.cat(alone))


@pytest.mark.parametrize("bad", [[-3, 5], [2**63 - 1, -(2**63)], [9, 4], [500, 505], [-(2**63), 1 - 2**63]], ids=str)
def test_a_run_stops_at_trusted_offsets_that_are_bad(bad):
    offsets = torch.tensor([0, 1, 2, *bad, 20, 30, 40, 300])
    data = torch.full((1000,), torch.nan)[100:400].fill_(1)
    sums = torch.ops.fanout.segment_reduce.v3(data, "sum", None, None, 0, offsets, None)[0]
    assert sums.tolist() == offsets.clamp(0, 300).diff().clamp(min=0).tolist()
    rows = torch.ops.fanout.segment_expand.v3(torch.ones(8), 300, False, 0, offsets, None)[0]
    assert set(rows.tolist()) <= {0, 1}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("features", [1, 3, 4, 5, 40])
def test_the_cpu_copies_every_16_bit_float_exactly(features, dtype):
    bits = torch.arange(-(2**15), 2**15).short()[:, None].repeat(1, features)
    lengths = torch.arange(len(bits)) % 2 + 1
    rows = ops.segment_expand(bits.view(dtype), lengths=lengths)
    assert torch.equal(rows.view(torch.int16), bits.repeat_interleave(lengths, 0))


@pytest.mark.parametrize("form", ["lengths", "offsets"])
@pytest.mark.parametrize("needs_grad", [False, True])
def test_bounds_that_several_threads_check(form, needs_grad):
    lengths = torch.arange(200_001) % 3
    data = torch.ones(int(lengths.sum()), requires_grad=needs_grad)
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    bounds = {"lengths": lengths, "offsets": offsets}[form]
    assert torch.equal(ops.segment_reduce(data, "sum", **{form: bounds}), lengths.float())
    for place in (1, 100_015, 100_016, 199_998):
        for change in (-5, 2**62):  # The next entry makes up for it, so the total stays.
            bad = bounds.clone()
            bad[place : place + 2] += torch.tensor([change, -change * (form == "lengths")])
            with pytest.raises(RuntimeError, match=f"{form} must"):
                ops.segment_reduce(data, "sum", **{form: bad})


def test_two_part_states_cross_tiles(device, backend):
    lengths = [3, 600 if backend == "triton" else 20_000, 0, 2]
    data = (torch.randn(sum(lengths), 20) / 50).exp().round(decimals=2).requires_grad_()

    def results(data):
        options = {"lengths": torch.tensor(lengths, device=data.device)}
        outputs = [ops.segment_reduce(data, kind, **options) for kind in ("prod", "min")]
        outputs += [ops.segment_softmax(data, **options), ops.segment_logsumexp(data, **options)]
        return [(output, *torch.autograd.grad(output, data, output.detach().clamp(0, 1))) for output in outputs]

    actual = results(data.to(device))
    with ops.use_backend("portable"):
        assert_close(actual, results(data.double()), check_dtype=False, check_device=False, rtol=2e-3, atol=1e-6)


def test_cpu_results_do_not_depend_on_the_number_of_threads():
    data = torch.randn(50_000, 20)
    lengths = torch.tensor([5, 49_000, 995])
    threads = torch.get_num_threads()
    results = []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(ops.segment_reduce(data, "sum", lengths=lengths))
    finally:
        torch.set_num_threads(threads)
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("features", [1, 64])
@pytest.mark.parametrize("where", ["cpu", *[pytest.param("cuda", marks=pytest.mark.gpu)] * torch.cuda.is_available()])
def test_more_than_two_billion_elements(where, features):
    rows = (2**31 + 2**20) // features
    data = torch.zeros(rows, features, dtype=torch.bfloat16, device=where)
    data[-4:] = torch.tensor([1.0, 7, 7, 3])[:, None]
    lengths = torch.tensor([5, rows - 6, 1], device=where)
    assert ops.segment_reduce(data, "sum", lengths=lengths)[:, -1].tolist() == [0, 15, 3]
    output = ops.segment_reduce(data, "max", lengths=lengths)
    gradient = ops.segment_reduce_backward(torch.full_like(output, 10), output, data, "max", lengths=lengths)
    assert gradient[:6, 0].tolist() + gradient[-5:, -1].tolist() == [2, 2, 2, 2, 2, 0, 0, 0, 5, 5, 10]
    assert gradient.count_nonzero() == 8 * features
