"""A plan gives what a first call would, and keeps nothing that it should not."""

import gc
import re
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import ops
from ops._core import plan_cache
from ops._core.sharded_call import Rule
from tests.support.keys import kernel

from .test_contract import assert_same, every_call, inputs_of, ops_behind


def outcome(function, *args):
    try:
        return function(*args)
    except (RuntimeError, IndexError, TypeError) as error:
        return str(error)


def variants(tensor):
    """Tensors that differ from this one in one way, by as little as may be."""
    yield tensor.to(torch.float64 if tensor.is_floating_point() else torch.int16)
    yield tensor[None]
    for dim, size in enumerate(tensor.shape):
        yield tensor.narrow(dim, 0, max(size - 1, 0))
        yield tensor.narrow(dim, 0, 0)
        yield torch.cat([tensor, tensor.narrow(dim, 0, min(size, 1))], dim)


@every_call
def test_each_op_treats_a_changed_argument_as_it_would_without_a_plan(call, monkeypatch, tmp_path):
    """With sizes of 7, one more or one fewer stays in the bucket."""
    forward, backward = ops_behind(call)
    with ops.use_backend("portable"), torch.no_grad():
        for op, args in forward + backward:
            for position, arg in enumerate(args):
                changes = (
                    variants(arg) if isinstance(arg, torch.Tensor) else [arg - 1, arg + 1] if type(arg) is int else []
                )
                for number, changed in enumerate(changes):
                    if op.__name__.startswith("segment_offsets") and position == 1:
                        continue  # The number of the form.
                    given = (*args[:position], changed, *args[position + 1 :])
                    op(*args)
                    planned = outcome(op, *given)
                    with monkeypatch.context() as patch:  # Another setting has no plans.
                        patch.setenv("FANOUT_CACHE_DIR", f"{tmp_path}/{id(args)}-{position}-{number}")
                        fresh = outcome(op, *given)
                    assert planned == fresh if isinstance(fresh, str) else not assert_same(planned, fresh), (
                        op,
                        position,
                    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grad": torch.ones(3)}, "grad must have shape"),
        ({"output": torch.ones(4).double()}, "output must have shape .* and dtype torch.float32"),
        ({"grad": torch.ones(4, device="meta")}, "grad is on meta"),
        ({"lengths": torch.tensor([1, 2, 1])}, "grad must have shape"),
        ({"lengths": torch.tensor([1, 2, 1, 9])}, "lengths must sum"),
        ({"initial": 1e300}, "initial must be a value"),
        ({"axis": False}, "axis must be an int"),
        ({"axis": 0.0}, "axis must be an int"),
        ({"reduce": ["sum"]}, "reduce must be a str"),
    ],
)
def test_a_public_call_is_checked_although_one_like_it_has_passed(change, message):
    tensors = {"grad": torch.ones(4), "output": torch.ones(4), "data": torch.ones(7)}
    arguments = tensors | {"reduce": "sum", "lengths": torch.tensor([1, 2, 1, 3]), "axis": 0, "initial": 1.0}
    ops.segment_reduce_backward(**arguments)
    with pytest.raises((RuntimeError, TypeError), match=message):
        ops.segment_reduce_backward(**arguments | change)


def test_values_that_a_plan_leaves_open():
    data = torch.ones(3)
    lengths = torch.tensor([0, 3])
    for initial in (0.0, -0.0, 5.0):
        assert str(ops.segment_reduce(data, "max", lengths=lengths, initial=initial)[0].item()) == str(initial)
    ops.segment_reduce(data, "sum", lengths=lengths, num_segments=2)
    with pytest.raises(RuntimeError, match="num_segments is 3"):
        ops.segment_reduce(data, "sum", lengths=lengths, num_segments=3)
    for length, count in ((8, 3), (7, 4), (6, 3), (8, 0), (8, 2)):
        q = ops.quantize(torch.randn(2, length), "int4", block_shape=(1, 4))
        assert torch.equal(ops.dequantize(ops.quantized_repeat(q, 1, count)), ops.dequantize(q).repeat(1, count))
    with pytest.raises(RuntimeError, match="must not be negative"):
        ops.quantized_repeat(q, 1, -2)


@pytest.mark.parametrize("call", [ops.dequantize, lambda q: ops.quantized_repeat(q, 2, 1)])
def test_a_quantized_tensor_whose_parts_were_edited_is_checked_again(call):
    q = ops.quantize(torch.ones(4, 4), block_shape=(1, -1))
    call(q)
    q.scale.resize_(3, 1)
    with pytest.raises(RuntimeError, match=r"scale has shape \[3, 1\]"):
        call(q)


@every_call
def test_a_plan_keeps_no_tensor(call):
    inputs = inputs_of(call, requires_grad=True)
    references = [weakref.ref(tensor) for tensor in (*inputs, *tree_leaves(call.function(*inputs)))]
    del inputs
    if any(reference() is not None for reference in references):
        gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


def backward(rows, features=16):
    grad = torch.ones(2, features)
    data = torch.ones(rows, features)
    lengths = torch.tensor([1, rows - 1])
    return lambda: ops.segment_reduce_backward(grad, grad, data, "sum", lengths=lengths)


def test_memory_stays_flat_over_any_number_of_shapes(monkeypatch):
    monkeypatch.setattr(plan_cache, "MOST_PLANS", 50)
    backward(5)()
    tracemalloc.start()
    try:
        peaks = []
        for first in (64, 164):
            tracemalloc.reset_peak()
            for features in range(first, first + 100):
                with ops.use_backend("portable"):
                    backward(5, features)()
            gc.collect()
            peaks.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 50_000


def test_threads_share_plans_while_these_are_dropped(monkeypatch):
    monkeypatch.setattr(plan_cache, "MOST_PLANS", 3)
    with ThreadPoolExecutor(8) as pool:
        sums = list(pool.map(lambda rows: backward(rows)().sum().item(), range(2, 2000)))
    assert sums == [16 * rows for rows in range(2, 2000)]


def test_a_changed_setting_reaches_the_next_call(monkeypatch, tmp_path):
    call = backward(60)
    broadcast = kernel("segment_broadcast.llvmlite")
    prepared = []
    prepare = broadcast.prepare
    monkeypatch.setattr(
        broadcast, "prepare", lambda config, *facts: prepared.append(config._asdict()) or prepare(config, *facts)
    )
    for _ in range(2):
        call()
    with broadcast.forced(broadcast.candidates[2]):
        call()
    monkeypatch.setenv("FANOUT_BACKEND", "portable")
    call()
    assert prepared == [broadcast.candidates[0], broadcast.candidates[2]]
    monkeypatch.setenv("FANOUT_RECORD", str(tmp_path / "calls.jsonl"))
    call()
    assert "segment_reduce_backward" in (tmp_path / "calls.jsonl").read_text()


def test_a_profile_names_the_op():
    call = backward(60)
    call()
    with torch.profiler.profile() as profile:
        call()
    assert "fanout::segment_reduce_backward" in [event.name for event in profile.events()]


def test_every_op_finds_its_sharding_rule():
    """The rules are named by strings, and looked up only when a DTensor arrives."""
    named = [
        (path.parent.name, name)
        for path in Path(ops.__file__).parent.glob("*/*.py")
        for name in re.findall(r'sharding="(\w+)"', path.read_text())
    ]
    assert len(named) > 15
    assert all(isinstance(getattr(import_module(f"ops.{family}.sharding"), name), Rule) for family, name in named)
