"""From a recording to a server, on the real ops."""

import json
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch

import autotune
import ops
from autotune import store, workload_files
from autotune.entries import Entry, Key
from autotune.workloads import CLASSES
from ops._kernels import PRESETS
from tests.support.keys import keys_of
from tests.support.process import ROOT, python

CPU = torch.device("cpu")
LENGTHS = torch.tensor([3, 0, 40, 7])
LINE = {"op": "segment_reduce", "reduce": "sum", "dtype": "float32", "rows": 2000, "segments": 100, "features": 64}


@pytest.fixture
def no_launches(monkeypatch):
    """The segment launchers allocate their results and start no kernel."""
    for name in ("reduce", "broadcast", "reduce_and_broadcast"):
        monkeypatch.setattr(f"ops.segments.backends.cpu.kernels.{name}", SimpleNamespace(launch=lambda *args: True))


def write(path, *lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


MODEL = """
import json, sys, torch, autotune, ops
from autotune import tuning
from ops.segments.backends import cpu

del tuning.tune
kernel = autotune.kernels()["segment_reduce.llvmlite"]
kernel.prepare = lambda config, *facts: (print(json.dumps(config._asdict())), cpu._prepare(config, *facts))[1]
lengths = torch.full([100], int(sys.argv[1]))
result = ops.segment_reduce(torch.ones(int(lengths.sum()), 64), "sum", lengths=lengths)
assert torch.equal(result, lengths[:, None].expand(-1, 64).float())
"""


def test_record_then_warm_then_a_server_that_measures_nothing(tmp_path, folder):
    calls = tmp_path / "calls.jsonl"
    shipped = tmp_path / "shipped"
    python("-c", MODEL, 20, FANOUT_RECORD=calls, FANOUT_TUNE=None)
    assert json.loads(calls.read_text()).items() >= LINE.items()
    assert "1 tuned" in python("-m", "autotune", "warm", calls, "--device", "cpu").stdout
    folder.rename(shipped)
    # The default may well have won, and a server that ignored the store would launch that too.
    (path,) = store.files(shipped)
    other = autotune.kernels()["segment_reduce.llvmlite"].candidates[-1]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"config": other}))
    before = path.read_bytes()
    launched = python("-c", MODEL, 19, FANOUT_CACHE_DIR=shipped, FANOUT_TUNE="cached").stdout
    assert json.loads(launched) == other
    assert (set(shipped.iterdir()), path.read_bytes()) == ({path, shipped / "code"}, before)


def test_warm_resumes_after_a_kill(tmp_path, folder):
    calls = write(tmp_path / "calls.jsonl", *(LINE | {"rows": 2**power} for power in range(4, 16)))
    command = ["-m", "autotune", "warm", calls, "--device", "cpu"]
    with subprocess.Popen([sys.executable, *command], cwd=ROOT, stdout=subprocess.DEVNULL) as job:
        while not store.files(folder) and job.poll() is None:
            time.sleep(0.005)
        job.kill()
    finished = {path: path.read_bytes() for path in store.files(folder)}
    assert (job.returncode, 0 < len(finished) < 12) == (-signal.SIGKILL, True)
    assert f"{12 - len(finished)} tuned, {len(finished)} already stored" in python(*command).stdout
    assert {path: path.read_bytes() for path in finished} == finished


def test_online_launches_a_triton_config_other_than_the_default(folder, monkeypatch):
    kernel = autotune.kernels()["segment_reduce.triton"]
    favourite = kernel.candidates[1]
    launched = []
    prepare = kernel.prepare

    def noting(config, *facts):
        return lambda *args: (launched.append(config._asdict()), prepare(config, *facts)(*args))[1]

    monkeypatch.setattr(kernel, "prepare", noting)
    for timer in ("autotune.tuning._wall_time", "autotune.gpus.Gpu.seconds"):
        monkeypatch.setattr(timer, lambda *args: 1.0 if args[-1].keywords == favourite else 2.0)
    monkeypatch.setenv("FANOUT_TUNE", "online")
    monkeypatch.setenv("FANOUT_BACKEND", "triton")
    data = torch.randn(50, 4, device="cuda" if torch.cuda.is_available() else "cpu")
    result = ops.segment_reduce(data, "sum", lengths=LENGTHS.to(data.device))
    torch.testing.assert_close(result, torch.stack([part.sum(0) for part in data.split(LENGTHS.tolist())]))
    assert launched == [*kernel.candidates, favourite]
    (entry,) = map(store.read, store.files(folder))
    assert (entry.key.device == "Triton interpreter") == data.is_cpu


@pytest.mark.parametrize("segments", [lambda rows: 100, lambda rows: rows // 20 + rows % 7], ids=["fixed", "growing"])
def test_a_thousandfold_sweep_of_the_rows_makes_at_most_25_keys(no_launches, segments):
    def call(rows):
        offsets = torch.linspace(0, rows, segments(rows) + 1).long()
        ops.segment_reduce(torch.empty(rows, 2), "sum", offsets=offsets)

    keys = set().union(*(keys_of(call, int(300 * 1000 ** (step / 300))) for step in range(301)))
    assert 10 <= len(keys) <= 25


def reducing(reduce, **options):
    return lambda data: ops.segment_reduce(data, reduce, lengths=LENGTHS, axis=1, **options)


def stand_alone(reduce):
    return lambda data: ops.segment_reduce_backward(data[:, :4], data[:, :4], data, reduce, lengths=LENGTHS, axis=1)


GRAPH = (torch.tensor([0, 5, 5, 20]), torch.arange(20), torch.arange(20) % 3) * 2


def on_edges(reduce):
    def call(data):
        weights = torch.ops.fanout.edge_dot(data, data, *GRAPH, 1)
        return torch.ops.fanout.gather_reduce.v3(data, weights, *GRAPH, reduce, 0)[0]

    return call


def on_edge_features(reduce):
    def call(data):
        own = data[:1].expand(20, -1, -1, -1)
        scores = torch.ops.fanout.edge_score(data, data, data[0], own, *GRAPH, 0.2)
        weights = scores if reduce == "max" else own
        return torch.ops.fanout.gather_reduce.v3(data, weights, *GRAPH, reduce, 0, False, own, "relu")[0]

    return call


ROUTE = ops.Route(torch.arange(50), torch.arange(50), torch.tensor([0, 3, 50]))
CALLS = {
    **{f"{reduce} on edges": on_edges(reduce) for reduce in ("mean", "min")},
    **{f"{reduce} of edge features": on_edge_features(reduce) for reduce in ("mean", "max")},
    "gat": lambda data: torch.ops.fanout.gat_weights(data[:, 0], data[:, 1], None, *GRAPH, 0.2)[0],
    "routed": lambda data: ops.segment_reduce(
        ops.segment_softmax(data, route=ROUTE, axis=1), "max", route=ROUTE, axis=1
    ),
    **{reduce: reducing(reduce) for reduce in ("sum", "mean", "prod", "amax", "min")},
    **{f"{reduce} backward": stand_alone(reduce) for reduce in ("sum", "mean", "prod", "max")},
    "mean from initial": reducing("mean", initial=1),
    "complex": lambda data: reducing("sum")(data.float() * 1j).real,
    "expand": lambda data: ops.segment_expand(data[:, :4], lengths=LENGTHS, axis=1),
    "softmax": lambda data: ops.segment_softmax(data, lengths=LENGTHS, axis=1),
    "log softmax": lambda data: ops.segment_log_softmax(data, lengths=LENGTHS, axis=1),
    "logsumexp": lambda data: ops.segment_logsumexp(data, lengths=LENGTHS, axis=1),
    "extremum": lambda data: torch.ops.fanout.segment_extremum(data, torch.tensor([0, 3, 50]), 1, "min")[0],
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_recorded_lines_reach_exactly_the_calls_keys(no_launches, tmp_path, monkeypatch, name, training):
    def model():
        result = CALLS[name](torch.randn(3, 50, 2, 10, dtype=torch.bfloat16, requires_grad=training))
        if training:
            result.sum().backward()

    path = tmp_path / "calls.jsonl"
    monkeypatch.setenv("FANOUT_RECORD", str(path))
    called = keys_of(model)
    monkeypatch.delenv("FANOUT_RECORD")
    replayed = [keys_of(line.workload.run, CPU) for line in workload_files.read([path], 2**20)]
    assert set().union(*replayed) == called != set()


def test_compiled_code_is_recorded_when_it_runs(tmp_path, monkeypatch):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def model(data, lengths):
        return ops.segment_reduce(data, "sum", lengths=lengths)

    path = tmp_path / "calls.jsonl"
    monkeypatch.setenv("FANOUT_RECORD", str(path))
    for scale in (1, 2, 1):
        model(torch.randn(50 * scale, 64, requires_grad=True), LENGTHS * scale).sum().backward()
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [line["rows"] for line in lines] == [50, 50, 100, 100]
    assert [line["op"] == "segment_reduce" for line in lines] == [True, False] * 2


def test_serving_batches_of_1_to_4096_through_a_small_layer_tunes_nothing(folder, monkeypatch):
    monkeypatch.setenv("FANOUT_TUNE", "auto")
    monkeypatch.setenv("FANOUT_BACKEND", "triton")
    weight = torch.randn(4, 16, 16, device="cuda" if torch.cuda.is_available() else "cpu")
    for rows in (1, 2, 7, 60, 300, 600, 1500, 4096, 3):
        index = torch.randint(4, (rows, 2), device=weight.device)
        ops.switch_linear(index, weight.new_ones(rows, 16), weight, gates=weight.new_ones(rows, 2))
    assert store.files(folder) == []


def test_bad_bounds_are_refused_before_anything_is_tuned_on_them(folder, monkeypatch):
    monkeypatch.setenv("FANOUT_TUNE", "online")
    data = torch.ones(50, 4, device="cuda" if torch.cuda.is_available() else "cpu")
    with ops.use_backend("triton"), pytest.raises(RuntimeError, match="must never decrease"):
        ops.segment_reduce(data, "sum", offsets=torch.tensor([0, 40, 9, 50], device=data.device))
    assert store.files(folder) == []


@pytest.mark.parametrize(
    ("line", "call"),
    [
        (
            LINE | {"features": 2, "rows": {"from": 1e2, "to": 3e3}, "segments": {"from": 9, "to": 90}},
            lambda size: ops.segment_reduce(torch.ones(size, 2), "sum", offsets=torch.zeros(10 + size % 80).long()),
        ),
        (
            {
                "op": "quantized_repeat",
                "format": "int8",
                "shape": [3, {"from": 100, "to": 3000}, 128],
                "repeats": [2, 1, 1],
            },
            lambda size: ops.quantized_repeat(ops.quantize(torch.ones(3, size, 128)), 2, 1, 1),
        ),
    ],
    ids=["segments", "quantized"],
)
def test_a_range_stands_for_every_bucket_in_it(no_launches, tmp_path, line, call):
    lines = workload_files.read([write(tmp_path / "calls.jsonl", line)], 2**30)
    replayed = set().union(*(keys_of(each.workload.run, CPU) for each in lines))
    called = set().union(*(keys_of(call, size) for size in range(100, 3001, 13)))
    assert (called <= replayed, len(called) >= 6) == (True, True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rows": {"from": 9, "to": 3}}, "rows: expected a range of sizes that rises"),
        ({"rows": {"from": 9}}, "rows: expected a range"),
        ({"rows": {"from": 1.5, "to": 3}}, "rows: expected an integer"),
        ({"dtype": {"from": 1, "to": 3}}, "dtype: expected a dtype"),
        (dict.fromkeys(["rows", "segments", "features"], {"from": 1, "to": 1e9}), "the ranges stand for 216,000 calls"),  # noqa: RUF024
    ],
)
def test_a_bad_range(tmp_path, change, cause):
    with pytest.raises(workload_files.BadWorkloadError, match=f"line 1: {cause}"):
        workload_files.read([write(tmp_path / "calls.jsonl", LINE | change)], 2**30)


def test_synthetic_lengths_are_skewed_and_cover_the_rows():
    line = CLASSES["segment_expand"](dtype=torch.float32, rows=1_100_000, segments=60_000, features=1)
    lengths = line.bounds(CPU).offsets.diff().sort().values
    assert (len(lengths), lengths.sum(), lengths[0]) == (60_000, 1_100_000, 0)
    assert 0.45 < lengths[-6000:].sum() / 1_100_000 < 0.55
    assert lengths[-1] > 100 * lengths.median()


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"rows": -1}, "rows"), ({"segments": 0}, "segments"), ({"dtype": "int8"}, "dtype"), ({"ties": True}, "ties")],
)
def test_a_bad_segment_line(tmp_path, change, cause):
    with pytest.raises(workload_files.BadWorkloadError, match=f"line 1: {cause}: "):
        workload_files.read([write(tmp_path / "calls.jsonl", LINE | change)], 2**30)


@pytest.mark.parametrize("preset", sorted(PRESETS.iterdir()), ids=lambda path: path.stem)
def test_a_preset_has_no_repeats_and_fits_a_device_of_8_gib(preset, tmp_path):
    counts = []
    alone = tmp_path / "line.jsonl"
    for line in preset.read_text().splitlines():
        if line.startswith("{"):  # One with a range is several calls.
            alone.write_text(line)
            counts.append(len(workload_files.read([alone], 4 * 2**30)))
    assert len(workload_files.read([preset], 4 * 2**30)) == sum(counts)


def test_the_lines_in_the_docs_are_valid(tmp_path):
    page = (ROOT / "docs/workloads.md").read_text(encoding="utf-8")
    calls = write(
        tmp_path / "calls.jsonl", *(json.loads(line) for line in page.splitlines() if line.startswith('{"op"'))
    )
    assert len(workload_files.read([calls], 2**31)) == 3


def test_every_kernel_has_a_choice_of_distinct_candidates():
    for kernel in autotune.kernels().values():
        distinct = {tuple(sorted(config.items())) for config in kernel.candidates}
        assert len(distinct) == len(kernel.candidates) > 1, kernel.name


RECOMPILE = """
import sys, triton
from autotune.cli import main

hits = []
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
assert main(["precompile", sys.argv[1], "--target", "cuda:90"]) == 0
assert hits and all(hits), hits
"""


def test_precompile_fills_tritons_cache_with_every_candidate(tmp_path, folder):
    calls = write(tmp_path / "calls.jsonl", LINE | {"op": "segment_reduce_backward"})
    cache = tmp_path / "triton"
    python("-m", "autotune", "precompile", calls, "--target", "cuda:90", TRITON_CACHE_DIR=cache)
    warps = {json.loads(path.with_suffix(".json").read_text())["num_warps"] for path in cache.rglob("*.cubin")}
    assert warps == {config["num_warps"] for config in autotune.kernels()["segment_broadcast.triton"].candidates}
    assert all(".target sm_90" in path.read_text() for path in cache.rglob("*.ptx"))
    assert list(folder.iterdir()) == []
    python("-c", RECOMPILE, calls, TRITON_CACHE_DIR=cache, TRITON_INTERPRET=None)


WITHOUT = """
import sys
sys.modules[sys.argv[1]] = None
from autotune.cli import main
assert main(["prune"]) == 0
"""


@pytest.mark.parametrize("compiler", ["triton", "llvmlite"])
def test_prune_keeps_the_entries_of_a_compiler_that_is_missing(folder, compiler):
    key = Key(f"segment_reduce.{compiler}", "any source", "any candidates", "a device", compiler, {})
    store.write(folder, Entry(key, {}, 1.0, 1.0), keep=bool)
    assert "not installed here" in python("-c", WITHOUT, compiler).stdout
    assert len(store.files(folder)) == 1
