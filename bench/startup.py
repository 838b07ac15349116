"""Times first calls in new processes, with an empty and a filled compile cache: `python -m bench.startup`."""

import argparse
import compileall
import importlib.metadata
import os
import re
import statistics
import subprocess
import sys
import tempfile

from autotune import devices

from . import tables
from .case import is_installed
from .record import ROOT

# Its exit skips the interpreter's shutdown, which takes longer than most of the calls.
_PROGRAM = """
import os, time, torch
{setup}
start = time.perf_counter()
{call}
print(time.perf_counter() - start, flush=True)
os._exit(0)
"""
_INPUTS = """
import ops
data, weight = torch.randn(8, 64), torch.randn(2, 64, 64)
lengths, ids = torch.tensor([3, 5]), torch.arange(8) % 2
codes = torch.ones(1, 1, 8, 64, dtype=torch.int8)
q = ops.QTensor.from_codes(codes, torch.ones(1, 1, 8, 1), format="int8", block_shape=(1, 1, 1, -1))
codes, scale = weight.to(torch.int8), torch.ones(2, 64, 1)
int8, int4 = (ops.QTensor.from_codes(codes, scale, format=name, block_shape=(1, 1, -1)) for name in ("int8", "int4"))
"""
_GAT = """
from torch_geometric.nn.models import GAT
from ops.adapters.pyg import accelerate
model = accelerate(GAT(1433, 64, 2, 7, heads=8))
nodes, edge_index = torch.randn(2708, 1433), torch.randint(2708, (2, 10556))
"""
_CALLS = {
    "`segment_reduce`, sum": "ops.segment_reduce(data, 'sum', lengths=lengths)",
    "`segment_reduce_backward`, max": "ops.segment_reduce_backward(data[:2], data[:2], data, 'max', lengths=lengths)",
    "`segment_expand`": "ops.segment_expand(data[:2], lengths=lengths)",
    "`segment_logsumexp`": "ops.segment_logsumexp(data, lengths=lengths)",
    "`segment_log_softmax`": "ops.segment_log_softmax(data, lengths=lengths)",
    "`route` and `segment_softmax`": "ops.segment_softmax(data, route=ops.route(ids, 2))",
    "`compat.scatter_max`": "ops.compat.scatter_max(data, ids, 0)",
    "`Edges` and `gather_reduce`": "ops.gather_reduce(data, ops.Edges(ids, ids, 8, 8), 'sum')",
    "`Edges` and `edge_dot`": "ops.edge_dot(data, data, ops.Edges(ids, ids, 8, 8))",
    "`Edges` and `edge_score`": "ops.edge_score(data[:, None], data[:, None], data[:1], ops.Edges(ids, ids, 8, 8))",
    "`quantize`": "ops.quantize(data, 'int8', block_shape=(1, -1))",
    "`quantize_into`": "ops.quantize_into(q, data[None, None], 2, 0)",
    "`dequantize`": "ops.dequantize(q)",
    "`quantized_repeat`": "ops.quantized_repeat(q, 1, 4, 1, 1)",
    "`quantized_repeat_interleave`, inside bytes": "ops.quantized_repeat_interleave(int4, 3, 2)",
    "`quantized_attention`": "ops.quantized_attention(data[None, None, :1], q, q)",
    "`switch_rows`": "ops.switch_rows(ids, [torch.neg, torch.abs], (data,))",
    "`switch_linear`": "ops.switch_linear(ids, data, weight)",
    "The same with int8 weights": "ops.switch_linear(ids, data, int8)",
}


def _seconds(setup: str, call: str, folder: str) -> float:
    command = [sys.executable, "-c", _PROGRAM.format(setup=setup, call=call)]
    environment = os.environ | {"FANOUT_CACHE_DIR": folder, "FANOUT_TUNE": "auto"}
    return float(subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def _cold_and_cached(setup: str, call: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        return _seconds(setup, call, folder), _seconds(setup, call, folder)


def _record(name: str, setup: str, call: str, runs: int) -> tables.Record:
    print(name, file=sys.stderr)
    times = [_cold_and_cached(setup, call) for _ in range(runs)]
    cold, cached = map(statistics.median, zip(*times, strict=True))
    return {"First call": name, "Empty compile cache": f"{cold:.2f} s", "Filled": f"{cached:.3f} s"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, parents=[tables.OPTIONS])
    parser.add_argument("--match", metavar="TEXT", default="", help="only rows whose label holds this text")
    parser.add_argument("--runs", metavar="N", type=int, default=3, help="a figure is the median of N processes")
    arguments = parser.parse_args()
    if (runs := arguments.runs) < 1:
        parser.error(f"--runs {runs}: expected at least 1")
    rows = {"`import ops`, after `import torch`": ("", "import ops")}
    rows |= {name: (_INPUTS, call) for name, call in _CALLS.items()}
    snippet = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[0]
    rows["The README's snippet"] = (_INPUTS, snippet)
    if is_installed("torch_geometric"):
        rows["Forward and backward of a 2-layer GAT"] = (_INPUTS + _GAT, "model(nodes, edge_index).sum().backward()")
    for package in ("autotune", "ops", "triton_kernels"):  # As installing them does.
        compileall.compile_dir(ROOT / package, quiet=1)
    records = [_record(name, *row, runs) for name, row in rows.items() if arguments.match in name]
    if not records:
        parser.error(f"--match {arguments.match}: no row has this in its label")
    method = f"medians of {runs} runs" if runs > 1 else "one run"
    caption = f"On {devices.processor()}, with llvmlite {importlib.metadata.version('llvmlite')}; {method}:"
    tables.report({caption: records}, arguments.json)


if __name__ == "__main__":
    main()
