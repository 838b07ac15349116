"""Recorded lines, replayed, reach the tuning keys of the calls that they came from."""

from pathlib import Path

import pytest
import torch

import ops
from autotune import workload_files
from ops.experts import workloads
from tests.support.keys import keys_of

from .test_switch_linear import layer, operands

LINES = {"route": workloads.Route, "switch_rows": workloads.SwitchRows, "switch_linear": workloads.SwitchLinear}


def parse(path):
    return [line.workload for line in workload_files.read([path], 2**30)]


@pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)
def test_replay_reaches_the_same_keys(device, tmp_path, monkeypatch):
    codes = ops.quantize(torch.randn(3, 7, 5, device=device), "uint4", block_shape=(1, 1, 2))

    def model():
        for form, rows in (("gated choices", 9), ("choices of own x", 3)):
            layer(*operands(form, rows=rows, device=device)).sum().backward()
        index, x, weight, _, gates = operands(rows=17, device=device)
        weight = weight.detach()
        route = ops.route(index, 3)
        for given in (weight.mT.contiguous().mT.requires_grad_(), codes):
            ops.switch_linear(index, x, given, route=route).sum().backward()
        with torch.autocast(device.type, torch.bfloat16), torch.no_grad():
            layer(index, x, weight)
        for given in (gates, None):
            ops.switch_rows(index, [lambda x, ids: x[:, :2]] * 2, (x, index), gates=given).sum().backward()

    monkeypatch.setenv("FANOUT_RECORD", str(tmp_path / "lines"))
    recorded = keys_of(model)
    monkeypatch.delenv("FANOUT_RECORD")
    keys = set().union(*(keys_of(line.run, device) for line in parse(tmp_path / "lines")))
    assert len(recorded) > 10
    assert recorded <= keys


def test_the_preset_covers_the_three_ops():
    lines = parse(Path(ops.__file__).parent / "presets" / "moe.jsonl")
    assert set(map(type, lines)) == set(LINES.values())
    assert all(0 < line.nbytes() < 1 << 30 for line in lines)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": -1}, "k must not be negative"),
        ({"dtype": torch.int8}, "dtype must be one of"),
        ({"format": "int3"}, "int3"),
        ({"format": "int8", "block_shape": (1, 1)}, "block_shape"),
        ({"format": "int8", "weight_dtype": torch.half}, "cannot go with a format"),
        ({"format": "int4", "transposed": True}, "cannot be transposed"),
    ],
)
def test_bad_lines(change, message):
    with pytest.raises(ValueError, match=message):
        workloads.SwitchLinear(
            **{"dtype": torch.half, "rows": 1, "branches": 1, "in_features": 1, "out_features": 1} | change
        )
