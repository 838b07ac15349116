"""What the grouped matmul compiles to."""

import re

import pytest
import torch

import ops
from tests.support.compiled import TARGETS, compile_for

from .experts_cases import CANDIDATES, CASES, PERSISTENT, PRODUCTS, tf32
from .test_experts import LINEAR_KERNELS, forced

# What one block may have, from the makers' tables.
SHARED_KIB = {"cuda:75": 64, "cuda:80": 163, "cuda:86": 99, "cuda:90": 227, "cuda:100": 227, "cuda:120": 99}
SHARED_KIB["hip:gfx942"] = 64
NARROW = ("odd widths", "uint2 in ragged blocks")


def launch(name, candidate, rows, backward):
    case = CASES[name]
    given = case.operands(rows, branches=8 if case.is_autocast else 2)  # Longer runs would be cast beforehand.
    with forced(candidate, *LINEAR_KERNELS), tf32(case.is_tf32):
        result = case.call(*given)
        if backward:
            result.backward(torch.empty_like(result))


def fitting_products(target, name, candidate=0, rows=200, backward=True):
    """Those of the result, of the gradient of `x`, and of that of the weight."""
    kernels = compile_for(target, launch, name, candidate, rows, backward)
    case = CASES[name]
    assert [(kernel.name, kernel.spilled_bytes) for kernel in kernels if kernel.spilled_bytes] == []
    assert max(kernel.shared_bytes for kernel in kernels) <= SHARED_KIB[target] << 10
    products = [kernel for kernel in kernels if kernel.name in PRODUCTS]
    assert len(products) == (1 if not backward else 2 if case.scheme else 3)
    for kernel in products:
        if (case.dtype.itemsize == 2 or case.is_tf32) and target != "cuda:75":
            assert re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma_", kernel.assembly)
        # A low tile may hold less than 16 bytes for each thread.
        if name not in NARROW and rows > 16 and target != "cuda:75" and target.startswith("cuda"):
            assert re.findall(r"cp\.async\S+ .*0x10", kernel.assembly), "rows are not copied ahead, 16 bytes at a time"
    return products


@pytest.mark.parametrize("target", [*TARGETS, "cuda:75"])
def test_the_default_fits(target):
    products = fitting_products(target, "bfloat16")
    assert target == "cuda:75" or all(kernel.loads_128_bits for kernel in products)


@pytest.mark.parametrize("name", ["float32", "float64 with bfloat16 gates", "odd widths", "int4 in groups"])
def test_other_layers_fit(name):
    fitting_products("cuda:90", name)


@pytest.mark.parametrize("name", ["misaligned", "int8 for float64"])
def test_other_weights_fit(name):
    fitting_products("cuda:90", name, backward=False)


def test_two_programs_of_the_default_share_a_multiprocessor_of_hopper():
    (product,) = fitting_products("cuda:90", "bfloat16", backward=False)
    assert (product.constants["BLOCK_M"], product.constants["BLOCK_N"]) == (128, 128)
    assert 2 * 256 * product.registers <= 65536
    assert 2 * (product.shared_bytes + 1024) <= 228 << 10


def test_the_persistent_candidate_has_large_tiles_on_hopper():
    (product,) = fitting_products("cuda:90", "bfloat16", PERSISTENT, backward=False)
    assert (product.constants["BLOCK_M"], product.constants["BLOCK_N"]) == (128, 256)


def launch_with_each_precision():
    index, *floats = CASES["float32"].operands(200, branches=2)
    route = ops.route(index, 2)
    for is_allowed in (False, True):
        with tf32(is_allowed):
            ops.switch_linear(index, *floats[:3], gates=floats[3], route=route)


def test_a_changed_precision_finds_another_kernel():
    products = [kernel for kernel in compile_for("cuda:90", launch_with_each_precision) if kernel.name in PRODUCTS]
    assert [".tf32" in kernel.assembly for kernel in products] == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("candidate", range(CANDIDATES))
@pytest.mark.parametrize("name", ["bfloat16", "float32", "int4 in groups"])
@pytest.mark.parametrize("target", SHARED_KIB)
def test_every_candidate_fits(target, name, candidate):
    fitting_products(target, name, candidate)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", TARGETS)
def test_every_layer_fits(target, name):
    fitting_products(target, name)
    fitting_products(target, name, rows=1, backward=False)
