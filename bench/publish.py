"""Makes the tables of the README and the manual, and the plot, from the files in `bench/results`."""

import functools
import json
import re
from collections.abc import Iterable
from pathlib import Path

from . import tables
from .headlines import Figure, headlines, times, to_aten, to_peer
from .measure import FLOAT32, FLOOR, OURS, Row
from .report import duration, grouped, write_plot
from .results import Results

_ROOT = Path(__file__).resolve().parents[1]
_RESULTS = _ROOT / "bench/results"
_PAGES = (_ROOT / "README.md", _ROOT / "docs/benchmarks.md")
_BLOCK = re.compile(r"<!-- bench.publish ([\w-]+) -->\n.*?<!-- end -->", re.DOTALL)


def _files(pattern: str) -> list[Path]:
    return sorted(_RESULTS.glob(pattern), key=lambda path: path.stem)


def _machines() -> list[Results]:
    """A machine may have further files, for the families that run only on request. The fullest comes first."""
    files = [Results.read(path) for path in _files("*.json")]
    machines = [functools.reduce(_joined, own) for own in grouped(files, lambda results: results.hardware).values()]
    return sorted(machines, key=lambda results: len(results.rows), reverse=True)


def _joined(first: Results, second: Results) -> Results:
    runs = [[*one, *other] for one, other in zip(first.more_runs, second.more_runs, strict=True)]
    return Results(
        first.machine, first.missing, first.rows + second.rows, runs, first.default_heap + second.default_heap
    )


def _ratio(ratio: float | Figure | None) -> str:
    return times(ratio.middle if isinstance(ratio, Figure) else ratio) if ratio else ""


def _headlines(results: Results) -> str:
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
    return f"On {results.hardware}, with torch {results.machine['torch']}; {method}.\n\n{tables.markdown(records)}"


def _record(row: Row) -> tables.Record:
    return {
        "Case": row.name,
        "Time": duration(row.timings[OURS].median),
        "Floor / time": f"{floor:.0%}" if (floor := row.ratio(FLOOR)) else "",
        "Against ATen": _ratio(to_aten(row)),
        "Against PyG": _ratio(row.ratio("PyG")),
        "Against our float32": _ratio(row.ratio(FLOAT32)),
        "Against the fastest peer": _ratio(to_peer(row)),
        "That peer": row.fastest_peer or "",
        "Note": row.note,
    }


def _details(results: Results) -> Iterable[str]:
    yield f"### {results.hardware}"
    yield (
        ", ".join(f"{name} {value}" for name, value in results.machine.items() if name not in ("cpu", "threads")) + "."
    )
    for title, rows in grouped(results.rows, lambda row: row.table).items():
        yield f"#### {title}"
        yield tables.markdown([*map(_record, rows)])


def _modelled() -> tables.Tables:
    made: tables.Tables = {}
    for path in _files("model/*.json"):
        run = json.loads(path.read_bytes())
        conditions = f"Triton {run['triton']}, {'a sample of each grid' if run['sampled'] else 'whole grids'}"
        for row in run["rows"]:
            record = {
                "Case": row["name"],
                "Modelled µs": f"{row['time']:.1f}",
                "Efficiency": f"{row['efficiency']:.0%}",
                "Bound by": row["bound"],
            }
            made.setdefault(f"{row['table']} ({run['model']}; {conditions}):", []).append(record)
    return made


def _block(marked: re.Match[str]) -> str:
    """A name that is not listed here stands for the files `tables/NAME*.json`."""
    name = marked[1]
    if name == "headlines":
        parts = [_headlines(results) for results in _machines() if headlines(results)]
    elif name == "rows":
        parts = [part for results in _machines() for part in _details(results)]
    else:
        parts = tables.captioned(_modelled() if name == "model" else tables.read(_files(f"tables/{name}*.json")))
    if not parts:
        raise FileNotFoundError(f"{_RESULTS} has no results for {name!r}")
    return "\n\n".join([f"<!-- bench.publish {name} -->", *parts, "<!-- end -->"])


def pages() -> dict[Path, str]:
    """What each page should hold."""
    return {path: _BLOCK.sub(_block, path.read_text(encoding="utf-8")) for path in _PAGES}


def main() -> None:
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
    write_plot(_ROOT / "docs/speed.png", _machines()[0])


if __name__ == "__main__":
    main()
