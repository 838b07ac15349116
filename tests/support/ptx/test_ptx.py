"""The executor on textbook kernels, on planted faults, and on counts that can be worked out by hand."""

import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tests.support import ptx
from tests.support.compiled import outside_interpreter
from tests.support.ptx.executor import Program
from tests.support.ptx.memory import Storage


@triton.jit
def add(x, y, out, size, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(x + index, index < size) + tl.load(y + index, index < size), index < size)


@triton.jit
def softmax(x, out, n, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + column, column < n, -float("inf"))
    powers = tl.exp(row - tl.max(row))
    tl.store(out + tl.program_id(0) * n + column, powers / tl.sum(powers), column < n)


@triton.jit
def matmul(a, b, out, n, k, BLOCK: tl.constexpr):
    side = tl.arange(0, BLOCK)
    row = tl.program_id(0) * BLOCK + side[:, None]
    column = tl.program_id(1) * BLOCK + side[None, :]
    total = tl.zeros((BLOCK, BLOCK), out.dtype.element_ty)
    for first in range(0, k, BLOCK):
        left = tl.load(a + row * k + first + side[None, :])
        right = tl.load(b + (first + side[:, None]) * n + column)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    tl.store(out + row * n + column, total)


@triton.jit
def apply(x, y, out, FUNCTION: tl.constexpr):
    index = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(out + index, FUNCTION(tl.load(x + index), tl.load(y + index)))


@triton.jit
def mix_integers(a, b):
    return (a // (b | 1)) ^ (a % (b | 1)) + (a >> (b & 7)) - (a << 3) * tl.maximum(a, b)


@triton.jit
def divide(a, b):
    return tl.div_rn(a, b)


@triton.jit
def chase(links, out, steps):
    index = tl.program_id(0)
    for _ in range(steps + tl.program_id(0)):
        index = tl.load(links + index)
    tl.atomic_add(out, index)


@triton.jit
def promise_alignment(x, out, start):
    tl.store(out + tl.arange(0, 512), tl.load(x + tl.multiple_of(start + tl.arange(0, 512), 16)))


@triton.jit(debug=True)
def insist(x):
    tl.device_assert(tl.load(x + tl.arange(0, 128)) > 0, "not positive")


def same_bits(a, b):
    return torch.equal(a.isnan(), b.isnan()) and torch.equal(*(x.nan_to_num().view(torch.uint8) for x in (a, b)))


@pytest.mark.parametrize("target", ["cuda:80", "cuda:90"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@outside_interpreter
def test_add_of_random_bits(target, dtype):
    x, y, out = torch.randint(256, (3, 5000 * 16), dtype=torch.uint8).view(dtype)
    with ptx.execute(target):
        add[lambda named: (triton.cdiv(len(x), named["BLOCK"]),)](x, y, out, len(x), BLOCK=1024)
    assert same_bits(out, x + y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@outside_interpreter
def test_division_and_rounding(dtype):
    x, y = torch.randint(256, (2, 1 << 18), dtype=torch.uint8).view(torch.float32)
    out = torch.empty_like(x, dtype=dtype)
    with ptx.execute():
        apply[(len(x) // 512,)](x, y, out, divide)
    assert same_bits(out, (x / y).to(dtype))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
@outside_interpreter
def test_integers(dtype):
    x, y, out = torch.randint(256, (3, 4096), dtype=torch.uint8).view(dtype)
    y >>= torch.randint_like(y, 8 * dtype.itemsize - 2)
    with ptx.execute():
        apply[(len(x) // 512,)](x, y, out, mix_integers)
    assert torch.equal(
        out, x.div(y | 1, rounding_mode="trunc") ^ x.fmod(y | 1) + (x >> (y & 7)) - (x << 3) * x.maximum(y)
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 2e-15)])
@outside_interpreter
def test_softmax(dtype, tolerance):
    x, out = torch.randn(2, 40, 781, dtype=dtype)
    with ptx.execute():
        softmax[(40,)](x, out, 781, 1024)
    torch.testing.assert_close(out, x.softmax(1), rtol=tolerance, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@outside_interpreter
def test_matmul(dtype):
    a = torch.randint(-9, 9, (128, 320)).to(dtype)
    b = torch.randint(-9, 9, (320, 192)).to(dtype)
    out = torch.empty(128, 192, dtype=torch.promote_types(dtype, torch.float32))
    with ptx.execute() as launches:
        matmul[(2, 3)](a, b, out, 192, 320, 64)
    assert torch.equal(out, a.to(out.dtype) @ b.to(out.dtype))
    assert launches[0].counts.instructions["mma"]


@outside_interpreter
def test_wgmma_is_refused():
    a = torch.ones(64, 64, dtype=torch.float16)
    with ptx.execute("cuda:90"), pytest.raises(ptx.Unsupported):
        matmul[(1, 1)](a, a, a.float(), 64, 64, 64)


@pytest.mark.parametrize("sample", [None, 64])
@outside_interpreter
def test_counts_of_add(sample):
    x, y, out = (torch.ones(1 << 22) for _ in range(3))
    with ptx.execute("cuda:90", sample) as launches:
        add[(4096,)](x, y, out, len(x), 1024)
    counts = launches[0].counts
    cost = ptx.cost(launches[0])
    assert counts.requests == {"load": counts.blocks * 16, "store": counts.blocks * 8}
    assert counts.sectors == {"load": counts.blocks * 256, "store": counts.blocks * 128}
    assert counts.unique_bytes == {"load": 2 * x.nbytes, "store": x.nbytes}
    assert (counts.chains.T == (1, 600)).all()
    assert (cost.sass["LDG"], cost.sass["FADD"]) == (4096 * 16, len(x) // 32)
    assert "100% of copy" in ptx.report(launches)


@outside_interpreter
def test_diverging_chains():
    links = torch.arange(100, 1100, dtype=torch.int32)
    out = torch.zeros(1, dtype=torch.int32)
    with ptx.execute() as launches:
        chase[(3,)](links, out, 5)
    assert out.item() == 500 + 601 + 702
    assert launches[0].counts.chains[0].tolist() == [5, 6, 7]


@outside_interpreter
def test_global_faults():
    x = torch.ones(1000)
    out = torch.ones(1024)
    with ptx.execute():
        with pytest.raises(ptx.Fault, match="out of bounds: 4 bytes at offset 4000 of the storage of x"):
            add[(1,)](x, out, out, 1001, 1024)
        with pytest.raises(ptx.Fault, match=r"(?s)out of bounds.*st\.global"):
            add[(1,)](out, out, x, 1001, 1024)
        with pytest.raises(ptx.Fault, match="misaligned access of 16 bytes"):
            promise_alignment[(1,)](x, out, 3)
        with pytest.raises(ptx.Fault, match="device assertion: not positive"):
            insist[(1,)](torch.arange(128))


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        (r"bar\.sync\s+0;", "", ptx.Fault, "race"),
        (r"(@%p\d+ )?st\.shared.*", "", ptx.Fault, "unwritten"),
        (r"global_smem;", "4096;", ptx.Fault, "out of range"),
        (r"ex2\.approx", "ex2.exact", ptx.Unsupported, "unknown instruction"),
    ],
)
@outside_interpreter
def test_faults_planted_in_ptx(old, new, error, message):
    x = torch.randn(1024)
    with ptx.execute() as launches:
        softmax[(1,)](x, x, 1024, 1024)
    kernel = launches[0].kernel
    storage = Storage("x", x.numpy().view(np.uint8))
    launch = ([x.data_ptr(), x.data_ptr(), 1024, 0, 0], [storage], (1, 1, 1), 4, kernel.metadata.shared, np.arange(1))
    with pytest.raises(error, match=message):
        Program(re.sub(old, new, kernel.asm["ptx"])).run(*launch)


@outside_interpreter
def test_a_kept_kernel_runs_in_whichever_block_launches_it():
    x, out = torch.randn(2, 1024)
    with ptx.execute("cuda:90"):
        kept = add[(1,)](x, x, out, 1024, 1024)
    with ptx.execute("cuda:90") as launches:
        kept[(1, 1, 1)](out, x, out, 1024, 1024)
    assert [launch.kernel for launch in launches] == [kept]
    assert torch.equal(out, x + x + x)
