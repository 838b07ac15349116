"""What a call launches, and that a kept kernel is the one that Triton's own launcher would choose."""

import itertools
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode

import ops
from autotune.offline import stand_in
from ops._core import gpu
from tests.support.compiled import outside_interpreter

NO_LAUNCH = {"empty", "empty_strided", "new_empty", "slice", "view", "as_strided", "detach", "select", "resize_", "to"}
NO_LAUNCH |= {"alias", "item", "reshape", "contiguous", "_reshape_alias", "view_as", "lift_fresh", "result_type"}


@triton.jit(do_not_specialize=["free"])
def probe(pointer, size, free, others, FLAG: tl.constexpr):
    tl.store(pointer + size, free + others[1] + tl.load(others[0]) + FLAG)


def chosen_by_triton(kernel, args):
    """Asks Triton's launcher about the arguments of a launch."""

    names = kernel.src.fn.arg_names
    function = kernel.src.fn
    specialisation = function.device_caches[triton.runtime.driver.active.get_current_device()][-1](*args)[1]
    return dict(zip(names, specialisation, strict=True))


def assert_as_triton_would(launches):
    """Launches with one kernel have one specialisation, and it is the one that the kernel was compiled for."""
    seen = {}
    for kernel, specialisation in launches:
        assert seen.setdefault(kernel, specialisation) == specialisation
        assert {name: kind for name, (kind, _) in specialisation.items()} == kernel.src.signature


@pytest.mark.parametrize("target", ["cuda:90", "hip:gfx942"])
@outside_interpreter
def test_a_launcher_keeps_what_triton_chooses(target):
    data = torch.zeros(64)
    start = gpu.launch.Launcher(probe)
    launched = []
    base = {"pointer": data, "size": 32, "free": 32, "others": (data, 32), "FLAG": 2}
    sizes = (0, 1, 17, 2**31 - 16, 2**31 - 1, 2**31, 2**31 + 1)
    changes = [
        {"pointer": data[1:]},
        {"pointer": data[4:]},
        {"pointer": data.half()},
        {"FLAG": 3},
        {"others": (data[1:], 32)},
    ]
    changes += [
        {name: value} for size in sizes for name, value in (("size", size), ("free", size), ("others", (data, size)))
    ]
    with stand_in(target, lambda kernel, grid, args: launched.append((kernel, args))):
        for change, _ in itertools.product([{}, *changes], range(2)):
            *args, flag = (base | change).values()
            start(1, *args, FLAG=flag)
            probe[(1,)](*args, FLAG=flag, enable_fp_fusion=True)
            (kept, given), (chosen, expected) = launched[-2:]
            assert kept is chosen
            assert all(a is b or a == b for a, b in zip(given, expected, strict=True))
        with mock.patch.object(probe, "run", side_effect=AssertionError):
            start(1, data, 48, 64, (data, 80), FLAG=2)


@outside_interpreter
def test_calls_that_share_a_plan_get_their_own_kernels():
    memory = torch.empty(2**31 + 64, dtype=torch.bfloat16)  # Never touched, so it takes none.
    launches = []
    with (
        ops.use_backend("triton"),
        stand_in("cuda:90", lambda kernel, _, args: launches.append((kernel, chosen_by_triton(kernel, args)))),
    ):
        for rows, skip in [(2**31 - 16, 0), (2**31 - 1, 1), (2**31, 0), (2**31 - 16, 0), (2**31 + 16, 8)]:
            offsets = torch.tensor([0, 0, rows])[skip % 2 :][:2]
            ops.segment_reduce(memory[skip : skip + rows], "sum", offsets=offsets, unsafe=True)
        for length, skip in itertools.product((48, 49, 64), (0, 1, 16)):
            codes = torch.zeros(700, dtype=torch.int8)[skip : skip + 9 * length].view(9, length)
            ops.quantized_repeat(
                ops.QTensor.from_codes(codes, torch.ones(1, 1), format="int8", block_shape=(-1, -1)), 1, 3
            )
    assert {kernel.src.signature.get("rows") for kernel, _ in launches} == {"i32", "i64", None}
    assert_as_triton_would(launches)


def timeline(call):
    """Our kernels, torch's outermost ops that launch one, and each read of a value on the host, in their order."""

    def note(kernel, grid, args):
        with torch.profiler.record_function(f"aten::{kernel.name}"):
            pass

    def is_outermost(event):
        return event is None or (
            (not event.name.startswith("aten::") or event.name[6:] in NO_LAUNCH) and is_outermost(event.cpu_parent)
        )

    with ops.use_backend("triton"), stand_in("cuda:90", note):
        call()
        with torch.profiler.profile() as profile:
            call()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    names = [event.name[6:] for event in events if event.name.startswith("aten::") and is_outermost(event.cpu_parent)]
    return ["read" if name == "_local_scalar_dense" else name for name in names if name not in NO_LAUNCH]


@pytest.mark.parametrize("segments", [500, 60_000])
@outside_interpreter
def test_launches_of_the_segment_ops(segments):
    data = torch.zeros(20 * segments, 8)
    lengths = torch.full((segments,), 20)
    grad = torch.zeros(segments, 8)
    reduction = ["cumsum", "_reduce_tiles", "_fix_up_tiles"]
    assert timeline(lambda: ops.segment_reduce(data, "sum", lengths=lengths)) == [*reduction, "read"]
    assert timeline(lambda: ops.segment_reduce(data, "max", lengths=lengths, initial=0, unsafe=True)) == reduction
    assert timeline(lambda: ops.segment_reduce(data.detach().requires_grad_(), "max", lengths=lengths)) == [
        *reduction,
        "read",
    ]
    assert timeline(lambda: ops.segment_softmax(data, lengths=lengths)) == [*reduction, "_broadcast_tiles", "read"]
    offsets = ["_to_offsets"] if segments == 500 else ["pad", "cumsum"]
    assert timeline(lambda: ops.segment_reduce_backward(grad, grad, data, "sum", lengths=lengths)) == [
        *offsets,
        "_broadcast_tiles",
    ]


@outside_interpreter
def test_launches_through_the_dispatcher():
    """The call is one op, so here too the check is read only once all work is queued."""

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **(kwargs or {}))

    data = torch.zeros(10_000, 8)
    lengths = torch.full((500,), 20)

    def call():
        with Mode():
            ops.segment_reduce(data, "sum", lengths=lengths)

    assert timeline(call) == ["cumsum", "_reduce_tiles", "_fix_up_tiles", "read"]


@outside_interpreter
def test_launches_of_quantize():
    x = torch.zeros(2, 8, 64, 128)
    assert timeline(lambda: ops.quantize(x, "int4", block_shape=(1, 1, 1, 32), symmetric=False)) == ["_quantize_runs"]
    assert timeline(lambda: ops.quantize(x, block_shape=(1, 1, 32, 1))) == ["amin", "amax", "_quantize_runs"]
