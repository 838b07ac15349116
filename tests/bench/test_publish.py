"""From stages to files, and from files to the manual's figures."""

import json
import re
import shlex
import subprocess

import pytest

from bench import publish, record
from bench.headlines import ORDER
from bench.measure import Row, Timing
from bench.results import Results
from tests.support.optional import needs
from tests.support.process import python

# A number with the unit of a ratio, a time or a size. An "×" before another number joins a shape.
FIGURE = re.compile(r"\d[\d,.]*(?:×| ?%|\s(?:×(?!\s\d)|(?:[nµm]?s|[kMG]B|\w*seconds|minutes|percent|times\sas)\b))")
SETTINGS = ["20 ns", "200 ns", "600 ns", "0.1 s", "20%"]  # Of the model and of the method, in the page's order.


def typed_figures(text):
    """Also a cell that is a bare decimal, whose unit would stand in the heading."""
    typed = publish.BLOCK.sub("", text)
    return FIGURE.findall(typed) + re.findall(r"\| (\d+\.\d+) (?=\|)", typed)


def test_the_manual_shows_the_committed_results():
    for path, text in publish.pages().items():
        assert path.read_text(encoding="utf-8") == text, "run `python -m bench.publish`"


@pytest.mark.parametrize(("page", "settings"), [("benchmarks.md", SETTINGS), ("results.md", [])])
def test_no_figure_is_typed(page, settings):
    assert typed_figures((record.ROOT / "docs" / page).read_text(encoding="utf-8")) == settings


@pytest.mark.parametrize(
    "figure", ["1.30×", "2 ×", "96%", "0.19 s", "7\nµs", "1,043 MB", "3 times as fast", "| 0.66 |"]
)
def test_a_typed_figure_is_found_outside_a_block_only(figure):
    assert len(typed_figures(f"On 128 × 128 it has {figure} here.")) == 1
    assert typed_figures(f"<!-- bench.publish rows -->\n{figure}\n<!-- end -->") == []


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (results := tmp_path / "results").mkdir()
    monkeypatch.setattr(record, "RESULTS", results)
    monkeypatch.setattr(publish, "RESULTS", results)
    return results


def row(table, name, peer, floor=1.0, headline=None):
    seconds = {"ours": 1, "rival": peer, "floor": floor}
    timings = {who: Timing(each, each, each, 3) for who, each in seconds.items()}
    return Row(table, table, name, None, 0, timings, {}, "", headline)


def write(path, *rows, more_runs=(), missing=()):
    Results({"cpu": "Z80", "threads": "2", "torch": "2"}, list(missing), list(rows), list(more_runs)).write(path)


def block(name):
    return publish.BLOCK.sub(publish._block, f"<!-- bench.publish {name} -->\n<!-- end -->")


def test_the_segments_summary_has_each_kinds_range_and_the_worst_row(folder):
    forward = [("graph sum", 1.5, 0.9), ("giant max", 3, 0.6), ("scalar max", 4, 0.5), ("64 rows sum", 0.1, 0.1)]
    backward = [("pooling mean", 2, 1.1), ("scalar max, float16", 0.8, 0.3)]
    rows = [row("segment_reduce", *each) for each in forward] + [
        row("segment_reduce_backward", *each) for each in backward
    ]
    write(folder / "z80-segments.json", *rows, row("segment_reduce, forward + backward", "graph sum", 0.2))
    text = block("segments")
    assert "*giant* | 1.50–3.00× | 60–90% | 2.00× | 110% |" in text
    assert "| Scalar rows, max | 4.00× | 50% |  |  |" in text
    assert "is 0.80×: `segment_reduce_backward` on *scalar max, float16*, against `rival`" in text


def test_a_machines_files_are_joined_in_a_fixed_order(folder):
    attention = row("attends", "int8", 2, headline="quantized_attention, int8")
    backward, forward = (row(name, "graph sum", 3, headline=name) for name in ORDER[1::-1])
    write(folder / "z80-attention.json", attention, more_runs=[[attention]])
    write(folder / "z80-calls.json", row("calls", "sum", 1), missing=["1 GB of memory"])
    write(folder / "z80-segments.json", backward, forward, more_runs=[[backward, forward]])
    assert re.findall(r"^\| `(\w+)", block("headlines"), re.MULTILINE) == [*ORDER[:2], "quantized_attention"]
    assert re.findall(r"^### (\w+)", block("rows"), re.MULTILINE) == [*ORDER[1::-1], "attends", "calls"]
    assert "not measured: 1 GB of memory" in block("rows")


def test_a_row_in_two_files_is_refused(folder):
    for name in ("z80.json", "z80-calls.json"):
        write(folder / name, row("calls", "sum", 1))
    with pytest.raises(ValueError, match="2 files of Z80, 2 threads have the row “calls, sum”"):
        block("rows")


def test_a_stage_that_is_killed_loses_neither_its_earlier_file_nor_another_stage(folder, monkeypatch):
    writes = "import os, sys, pathlib; pathlib.Path(sys.argv[-1]).write_text('new')"
    scripts = {"dies": f"{writes}; os.kill(os.getpid(), 9)", "works": writes}
    monkeypatch.setattr(record, "STAGES", {name: record.Stage(f'-c "{script}"') for name, script in scripts.items()})
    published = []
    run = subprocess.run

    def run_all_but_publishing(command, **options):
        if "bench.publish" not in command:
            return run(command, **options)
        published.append({path.name: path.read_text() for path in folder.iterdir()})
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", run_all_but_publishing)
    (folder / "z80-dies.json").write_text("old")
    assert record.main(["z80", "dies", "works"]) == 1
    assert published == [{"z80-dies.json": "old", "z80-dies.partial": "new", "z80-works.json": "new"}]


@pytest.mark.parametrize("arguments", [["segments"], ["../z80"], ["z80", "calls", "segment"]])
def test_a_wrong_name_is_refused_before_any_stage_runs(arguments, monkeypatch, capsys):
    monkeypatch.delattr(subprocess, "run")
    with pytest.raises(SystemExit):
        record.main(arguments)
    assert f"{arguments[-1]}: expected" in capsys.readouterr().err


def test_the_stages_have_each_row_once_and_each_headline_has_its_position():
    needs("torch_geometric")
    needs("ops.adapters.transformers")
    commands = [shlex.split(stage.command) for stage in record.TIMED.values()]
    script = f"""
import json, runpy
run = runpy.run_path("bench/run.py")
def cases(*options):
    arguments = run["_parser"]().parse_args([*options, "--device=cpu"])
    return run["_select"](run["_options"](arguments), arguments)
staged = [case for program, *options in {commands} if program == "bench/run.py" for case in cases(*options)]
every = [case.title for family in run["FAMILIES"] if family != "decoding" for case in cases("--only", family)]
print(json.dumps([[case.title for case in staged], every, [case.headline for case in staged if case.headline]]))
"""
    staged, every, headlines = json.loads(python("-c", script).stdout)
    assert sorted(staged) == sorted(set(every))
    assert set(headlines) == set(ORDER)
