"""The conversions and elementary functions that the CPU kernels are built from."""

import math

import pytest
import torch
from torch.testing import assert_close

import ops
from ops._cpu import floats, simd
from ops._cpu.jit import kernel
from tests.support.process import python


@kernel
def convert(source, target, size, step):
    for place in range(0, size, step):
        simd.store(target + place, simd.load(source + place, min(step, size - place)), min(step, size - place))


@kernel
def exp_and_log(source, exps, logs, size):
    for place in range(0, size, simd.LANES):
        values = simd.load(source + place, size - place)
        simd.store(exps + place, floats.exp(values * -1), size - place)
        simd.store(logs + place, floats.log(values), size - place)


@kernel
def transpose(target, source, stride):
    simd.transpose(target, simd.LANES, source, stride)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_transpose(dtype):
    source = torch.randn(16, 21).to(dtype)
    target = torch.empty(16, 16)
    transpose(target, source, 21)
    assert torch.equal(target, source[:, :16].T.float())


def converted(source, dtype, step):
    target = torch.empty(source.shape, dtype=dtype)
    convert(source, target, len(source), step)
    return target


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_and_every_tie_between_two_converts_as_in_torch(dtype):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    ties = ((halves[1:].double() + halves[:-1].double()) / 2).float()
    singles = torch.cat([halves.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)])
    singles = torch.cat([singles, torch.tensor([65519.9, 65520, 1e38, 3.4e38, -3.4e38])])
    for step in (16, 7, 2, 1):
        assert_close(converted(halves, torch.float32, step), halves.float(), rtol=0, atol=0, equal_nan=True)
        assert_close(converted(singles, dtype, step), singles.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_float16_on_a_processor_without_instructions_for_it():
    name = test_every_16_bit_float_and_every_tie_between_two_converts_as_in_torch.__name__
    python("-c", f"import torch, {__name__} as module; module.{name}(torch.float16)", ATEN_CPU_CAPABILITY="default")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_exp_and_log_are_within_a_few_ulps(dtype):
    limits = torch.finfo(dtype)
    special = torch.tensor([0, 1, math.nan, limits.tiny, limits.tiny / 8, limits.max], dtype=dtype)
    source = torch.cat([special, torch.logspace(-30, 3, 100_001, dtype=dtype)])
    exps = torch.empty_like(source)
    logs = torch.empty_like(source)
    exp_and_log(source, exps, logs, len(source))
    assert_close(exps.double(), source.double().neg().exp(), rtol=2 * limits.eps, atol=limits.tiny, equal_nan=True)
    assert_close(logs.double(), source.double().log(), rtol=3 * limits.eps, atol=0, equal_nan=True)


def the_tilings_that_follow_the_processor():
    index = torch.randint(2, (40,))
    x = torch.randn(40, 70)
    weight = torch.randn(2, 150, 70, requires_grad=True)
    results = ops.switch_linear(index, x, weight), (weight[index] @ x[..., None])[..., 0]
    assert_close(*((y, *torch.autograd.grad(y.sum(), weight)) for y in results), rtol=1e-4, atol=1e-4)
    lengths = torch.arange(70)
    data = torch.randn(int(lengths.sum()))
    assert_close(*(module.segment_reduce(data, "sum", lengths=lengths) for module in (ops, torch)))


def test_the_tilings_for_a_processor_without_avx_512():
    python("-c", f"import {__name__} as m; m.the_tilings_that_follow_the_processor()", ATEN_CPU_CAPABILITY="default")
