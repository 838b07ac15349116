"""How the grouped GEMM schedules its work, in the interpreter, and what its config is chosen by."""

import json

import pytest
import torch

import autotune
from autotune.entries import Entry
from tests.ops.experts.test_switch_linear import check, layer, operands
from tests.support import audit

from .experts_cases import CANDIDATES, CASES, F16, PERSISTENT, SPLIT, misaligned, tf32
from .test_experts import LINEAR_KERNELS, assert_results_written_once, forced, kernel, on_triton, skewed


def products(launches):
    return [launch for launch in launches if launch.name == "multiply_rows"]


def elements_written(launch, program):
    return sum(len(each) for (writer, _), stores in launch.stores.items() if writer == program for each in stores)


def test_the_named_candidates():
    candidates = kernel("switch_linear").candidates
    assert max(len(kernel(name).candidates) for name in LINEAR_KERNELS) == CANDIDATES
    assert candidates[PERSISTENT]["resident"] > 0
    assert candidates[SPLIT]["programs"] > 0


@pytest.mark.parametrize(
    "lengths",
    [[1] * 5, [17, 17, 17, 17, 17], [0, 0, 33, 0, 0], [0, 0, 0, 0, 3], [16, 0, 32, 1, 0], [1, *[0] * 254, 17, 2, 0, 1]],
    ids=["one each", "the most tiles", "one branch", "no branch", "whole tiles", "a second round of the search"],
)
@pytest.mark.parametrize("candidate", [PERSISTENT, SPLIT])
def test_each_entry_has_one_job(launches, lengths, candidate):
    """The last length is that of the entries of no branch."""
    index = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[torch.randperm(sum(lengths))]
    _, *floats = operands("rows", rows=len(index), branches=len(lengths) - 1, widths=(3, 2), dtype=F16)
    with forced(candidate, "switch_linear"):
        check(index, *(each if each is None else each.detach() for each in floats))
    assert_results_written_once(products(launches))


def test_persistent_programs_share_the_tiles_evenly(launches):
    """Most branches have no entry, and leave no gaps between the tiles of the others."""
    index = torch.tensor([2, 5, 8, 11, 14, 17]).repeat_interleave(32)
    _, *floats = operands("rows", rows=len(index), branches=24, widths=(16, 512), dtype=F16)
    with forced(PERSISTENT, "switch_linear"):
        layer(index, *floats)
    (product,) = products(launches)
    assert product.programs == 3
    assert [elements_written(product, program) for program in range(3)] == [64 * 512] * 3


@on_triton
def test_persistent_programs_give_every_gradient(device):
    _, *floats = operands(rows=70, widths=(40, 300), dtype=F16, device=device)
    with forced(PERSISTENT, *LINEAR_KERNELS):
        check(skewed(70, 3).to(device), *floats)


@on_triton
def test_a_split_adds_the_bias_once_and_takes_a_ragged_k(device):
    _, *floats = operands(rows=2, widths=(520, 530), dtype=F16, device=device)
    with forced(SPLIT, *LINEAR_KERNELS):
        check(
            torch.tensor([[2, -1], [2, 2]], device=device),
            *(each.detach() if each.ndim == 3 else each for each in floats),
        )


@pytest.mark.parametrize("name", ["int8 per channel", "int4 in groups"])
def test_decoding_reads_the_chosen_codes_once_in_equal_parts(launches, name):
    _, x, q, bias, gates = CASES[name]._replace(widths=(1024, 64)).operands(1, branches=8)
    with forced(SPLIT, "switch_linear"):
        layer(torch.tensor([[6, 1]]), x, q, bias, gates)
    (product,) = products(launches)
    moved = product.bytes_by_program()
    assert product.programs == 2 * 4
    least = 2 * (q[0].nbytes + x.nbytes) + product.arguments["out_ptr"].nbytes
    assert audit.bytes_moved([product]) <= 1.05 * least
    assert moved.max() <= 1.05 * moved.mean()
    assert_results_written_once([product])


def test_no_launch_takes_floats_of_a_quantized_weight(launches):
    index, x, q, bias, gates = CASES["int4 in groups"]._replace(widths=(128, 64)).operands(4, branches=3)
    layer(index, x, q, bias, gates).sum().backward()
    assert [launch.arguments["weight_ptr"].data_ptr() for launch in products(launches)] == [q.data.data_ptr()] * 2


def test_precision_and_alignment_have_configs_of_their_own(launches):
    index, x, weight, _, _ = operands(widths=(16, 16))
    keys = []

    def choose(chosen_for, key, launch, args):
        keys.append(key)
        return chosen_for.candidates[0]

    with autotune.kernel.chosen_by(choose), torch.no_grad():
        for is_tf32, lines in ((False, weight), (True, weight), (False, misaligned(weight))):
            with tf32(is_tf32):
                layer(index, misaligned(x), lines)
    buckets = [key.bucket for key in keys if key.kernel == "switch_linear.triton"]
    assert [(each["precision"], each["aligned"]) for each in buckets] == [
        ("ieee", True),
        ("tf32", True),
        ("ieee", False),
    ]
    told = [(each.arguments["PRECISION"], each.arguments["WEIGHT_ALIGNMENT"]) for each in products(launches)]
    assert told == [("ieee", 4), ("tf32", 4), ("ieee", 1)]
    assert all(each.arguments["source_ptr"].data_ptr() % 16 == 0 for each in products(launches))


@pytest.mark.filterwarnings("error")
def test_an_entry_from_before_the_persistent_configs_is_a_miss(launches, tmp_path, monkeypatch):
    bucket = {"dtype": "float32", "entries": 256, "branches": 2, "features": [16, 16]}
    config = {"block_rows": 32, "block_width": 64, "block_depth": 128, "num_warps": 4, "num_stages": 3}
    stored = {"format": 1, "kernel": "switch_linear.triton", "source": "0" * 12, "candidates": "0" * 12}
    stored |= {"device": "Triton interpreter", "compiler": "triton 3.8.0", "bucket": bucket, "config": config}
    content = json.dumps(stored | {"time_us": 1.0, "default_time_us": 2.0, "dropped": {}}).encode()
    (tmp_path / Entry.parse(content).key.file_name).write_bytes(content)
    monkeypatch.setenv("FANOUT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FANOUT_TUNE", "cached")
    layer(*operands(rows=128, branches=2, widths=(16, 16)))
    assert products(launches)[0].arguments["BLOCK_M"] == 64  # The default's, for float32.
