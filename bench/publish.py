"""Makes the tables of the README and the manual, and the plot, from the files in `bench/results`."""

import itertools
import json
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from . import tables
from .headlines import Figure, headlines, percent, span, times, to_aten, to_peer
from .measure import FLOAT32, FLOOR, OURS, Row
from .record import RESULTS, ROOT, STAGES
from .report import duration, grouped, write_plot
from .results import Results
from .segments import PASSES

BLOCK = re.compile(r"<!-- bench.publish ([\w-]+) -->\n.*?<!-- end -->", re.DOTALL)

_PAGES = ("README.md", "docs/benchmarks.md", "docs/results.md")
# Each with a pattern for the labels of its rows.
_SEGMENT_KINDS = {
    "Wide rows: *graph*, *pooling* and *giant*": r"(graph|pooling|giant) \w+",
    "Wide rows that fit the caches: *small*": r"small \w+",
    "Scalar rows, sum and mean": r"scalar (sum|mean)",
    "Scalar rows, max": r"scalar max",
    "*flights*": r"flights .*",
    "bfloat16 and float16": r".*, b?float16",
}


def _files(pattern: str) -> list[Path]:
    return sorted(RESULTS.glob(pattern), key=lambda path: path.stem)


def _stage_number(path: Path) -> int:
    """A file that no stage wrote comes last."""
    patterns = (stage.file.format(machine="*", stage=name) for name, stage in STAGES.items())
    return next((number for number, pattern in enumerate(patterns) if path.match(f"results/{pattern}")), len(STAGES))


def _machines() -> list[Results]:
    """Each with the rows of all its files. The fullest comes first."""
    files = [Results.read(path) for path in sorted(_files("*.json"), key=_stage_number)]
    machines = map(_joined, grouped(files, lambda results: results.hardware).values())
    return sorted(machines, key=lambda results: len(results.rows), reverse=True)


def _joined(files: Sequence[Results]) -> Results:
    rows = [row for results in files for row in results.rows]
    for (table, name), count in Counter((row.table, row.name) for row in rows).items():
        if count > 1:
            raise ValueError(f"{count} files of {files[0].hardware} have the row “{table}, {name}”: delete the older")
    runs = itertools.zip_longest(*(results.more_runs for results in files), fillvalue=())
    return Results(
        {name: value for results in files for name, value in results.machine.items()},
        list(dict.fromkeys(name for results in files for name in results.missing)),
        rows,
        [list(itertools.chain(*parts)) for parts in runs],
        [row for results in files for row in results.default_heap],
    )


def _ratio(ratio: float | Figure | None) -> str:
    return times(ratio.middle if isinstance(ratio, Figure) else ratio) if ratio else ""


def _headlines(results: Results) -> Iterator[str]:
    records = [
        {
            "Op": re.sub(r"(\w*_\w+)", r"`\1`", name),
            "Against the fastest peer": _ratio(peer),
            "Range over runs": peer.range if peer and peer.runs > 1 else "",
            "Against ATen": _ratio(aten),
            "Its range": aten.range if aten and aten.runs > 1 else "",
            "Against the fastest peer, in a default process": _ratio(by_default),
        }
        for name, peer, aten, by_default in headlines(results)
    ]
    runs = len(results.more_runs) + 1
    method = f"the middle of {runs} runs" if runs > 1 else "one run"
    if records:
        yield f"On {results.hardware}, with torch {results.machine['torch']}; {method}."
        yield tables.markdown(records)


def _segments(results: Results) -> Iterator[str]:
    rows = [row for row in results.rows if row.table in PASSES]
    kinds = {kind: [row for row in rows if re.fullmatch(labels, row.name)] for kind, labels in _SEGMENT_KINDS.items()}
    records = [
        {"Rows": kind}
        | _spans("Forward", [row for row in members if row.table == "segment_reduce"])
        | _spans("Backward", [row for row in members if row.table == "segment_reduce_backward"])
        for kind, members in kinds.items()
        if members
    ]
    if records:
        worst = min(itertools.chain(*kinds.values()), key=lambda row: to_peer(row) or 0)
        yield f"On {results.hardware}:"
        yield tables.markdown(records)
        yield (
            f"The lowest of these ratios is {_ratio(to_peer(worst))}: `{worst.table}` on *{worst.name}*, "
            f"against `{worst.fastest_peer}`."
        )


def _spans(direction: str, rows: Sequence[Row]) -> tables.Record:
    return {
        f"{direction}, against the fastest peer": span([to_peer(row) or 0 for row in rows], times) if rows else "",
        f"{direction}, floor / time": span([row.ratio(FLOOR) or 0 for row in rows], percent) if rows else "",
    }


def _record(row: Row) -> tables.Record:
    return {
        "Case": row.name,
        "Time": duration(row.timings[OURS].median),
        "Floor / time": percent(floor) if (floor := row.ratio(FLOOR)) else "",
        "Against ATen": _ratio(to_aten(row)),
        "Against PyG": _ratio(row.ratio("PyG")),
        "Against our float32": _ratio(row.ratio(FLOAT32)),
        "Against the fastest peer": _ratio(to_peer(row)),
        "That peer": row.fastest_peer or "",
        "Note": row.note,
    }


def _rows(results: Results) -> Iterator[str]:
    facts = (f"{name} {value}" for name, value in results.machine.items() if name not in ("cpu", "threads"))
    yield f"## {results.hardware}"
    yield f"Measured with {', '.join(facts)}."
    if results.missing:
        yield results.what_is_missing
    for title, rows in grouped(results.rows, lambda row: row.table).items():
        yield f"### {title}"
        yield tables.markdown([*map(_record, rows)])


def _modelled() -> Iterator[tuple[str, dict[str, list[Any]]]]:
    """For each set of conditions, its caption and its rows by their tables' titles."""

    def caption(run: dict[str, Any]) -> str:
        return (
            f"{run['model']}; Triton {run['triton']}, {'a sample of each grid' if run['sampled'] else 'whole grids'}:"
        )

    runs = [json.loads(path.read_bytes()) for path in sorted(_files("model/*.json"), key=_stage_number)]
    for text, alike in grouped(runs, caption).items():
        yield text, grouped((row for run in alike for row in run["rows"]), lambda row: row["table"])


def _model_summary() -> Iterator[str]:
    for caption, titled in _modelled():
        records = [
            {
                "Calls": title,
                "Efficiency": span([row["efficiency"] for row in rows], percent),
                "Its median": percent(statistics.median(row["efficiency"] for row in rows)),
                "The lowest": (lowest := min(rows, key=lambda row: row["efficiency"]))["name"],
                "Its bound": lowest["bound"],
            }
            for title, rows in titled.items()
        ]
        yield from tables.captioned({caption: records})


def _model_rows() -> Iterator[str]:
    for caption, titled in _modelled():
        yield caption
        for title, rows in titled.items():
            records = [
                {
                    "Case": row["name"],
                    "Modelled µs": f"{row['time']:.1f}",
                    "Efficiency": percent(row["efficiency"]),
                    "Bound by": row["bound"],
                }
                for row in rows
            ]
            yield f"### Modelled: {title}"
            yield tables.markdown(records)


_OF_A_MACHINE: dict[str, Callable[[Results], Iterator[str]]] = {
    "headlines": _headlines,
    "segments": _segments,
    "rows": _rows,
}
_OF_THE_MODEL = {"model": _model_summary, "model-rows": _model_rows}


def _block(marked: re.Match[str]) -> str:
    """A name that is not listed above stands for the files `tables/NAME*.json`."""
    name = marked[1]
    if name in _OF_A_MACHINE:
        parts = [part for results in _machines() for part in _OF_A_MACHINE[name](results)]
    elif name in _OF_THE_MODEL:
        parts = list(_OF_THE_MODEL[name]())
    else:
        parts = tables.captioned(tables.read(_files(f"tables/{name}*.json")))
    if not parts:
        raise FileNotFoundError(f"{RESULTS} has no results for {name!r}")
    return "\n\n".join([f"<!-- bench.publish {name} -->", *parts, "<!-- end -->"])


def pages() -> dict[Path, str]:
    """What each page should hold."""
    return {ROOT / page: BLOCK.sub(_block, (ROOT / page).read_text(encoding="utf-8")) for page in _PAGES}


def main() -> None:
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
    write_plot(ROOT / "docs/speed.png", _machines()[0])


if __name__ == "__main__":
    main()
