"""Recorded calls replay to the same tuning keys, and the preset's lines are good."""

from pathlib import Path

import pytest
import torch

import ops
from autotune.workload_files import read
from autotune.workloads import CLASSES
from ops import _kernels  # noqa: F401
from tests.support.keys import keys_of

from .reference import random_qtensor


def calls():
    q = random_qtensor("int4", (4, 6, 37), (1, 2, 8), torch.float16, torch.int8)
    wide = random_qtensor("int32", (5, 7), (1, -1))
    index = torch.tensor([3, 0, 3])
    for dim in (0, -1):
        ops.quantized_repeat_interleave(q, 3, dim)
        ops.quantized_index_select(q, dim, index)
        ops.quantized_cat([q, q, q], dim)
        ops.quantized_unfold(q, dim, 3, 2)
    ops.quantized_repeat(q, 2, 1, 2, 2)
    ops.quantized_repeat(wide, 2, 3)
    ops.dequantize(q, torch.float32)
    ops.dequantize_repeat_interleave(q, 4, 1, dtype=torch.float32)
    ops.dequantize_repeat_interleave(q, torch.tensor([1, 0, 5, 2]), 0, dtype=torch.float32)
    cache = ops.quantize(torch.ones(3, 2, 70, 32), block_shape=(1, 1, 1, -1))
    ops.quantize_into(cache, torch.ones(3, 2, 1, 32), 2, 5)
    ops.quantized_attention(torch.ones(3, 8, 1, 32), cache, cache)


def test_recorded_lines_reach_the_same_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("FANOUT_RECORD", str(tmp_path / "calls.jsonl"))
    recorded = keys_of(calls)
    monkeypatch.delenv("FANOUT_RECORD")
    lines = read([tmp_path / "calls.jsonl"], most_bytes=2**30)
    assert set().union(*(keys_of(line.workload.run, torch.device("cpu")) for line in lines)) == recorded
    assert len({name.partition("-")[0] for name in recorded}) == 5
    assert {CLASSES[name] for name in ("quantize", "quantize_into")} < {type(line.workload) for line in lines}


def test_the_preset_is_valid_and_fits_a_small_machine():
    lines = read([Path(ops.__file__).parent / "presets" / "kv-cache.jsonl"], most_bytes=2**40)
    assert 0 < max(line.workload.nbytes() for line in lines) < 2**30


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format": "int3"}, "unknown format"),
        ({"shape": (-4, 2)}, "shape must not be negative"),
        ({"repeats": (2,)}, "expected at least 2 entries"),
        ({"block_shape": (0, 1)}, "block_shape"),
        ({"scale_dtype": torch.int8}, "scale has dtype"),
        ({"shape": (2**40, 2**40)}, "overflow"),
    ],
)
def test_a_bad_line_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        CLASSES["quantized_repeat"](**{"format": "int8", "shape": (4, 2), "repeats": (2, 2)} | fields)
