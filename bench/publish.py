"""Makes the tables of the README and the manual, and the plot, from the files in `bench/results`."""

import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from .headlines import Figure, headlines, times, to_aten, to_peer
from .measure import FLOAT32, FLOOR, OURS, Row
from .report import duration, grouped, write_plot
from .results import Results

_ROOT = Path(__file__).resolve().parents[1]
_MADE = re.compile(r"(?<=<!-- bench.publish -->\n).*(?=<!-- end -->)", re.DOTALL)


def _machines() -> list[Results]:
    """A machine may have further files, for the families that run only on request. The fullest comes first."""
    files = [Results.read(path) for path in sorted(_ROOT.glob("bench/results/*.json"), key=lambda path: path.stem)]
    machines = [functools.reduce(_joined, own) for own in grouped(files, lambda results: results.hardware).values()]
    return sorted(machines, key=lambda results: len(results.rows), reverse=True)


def _joined(first: Results, second: Results) -> Results:
    runs = [[*one, *other] for one, other in zip(first.more_runs, second.more_runs, strict=True)]
    return Results(
        first.machine, first.missing, first.rows + second.rows, runs, first.default_heap + second.default_heap
    )


def _table(records: Sequence[dict[str, str]]) -> str:
    """Without the columns that are empty throughout."""
    headings = [heading for heading in records[0] if any(record[heading] for record in records)]
    lines = [headings, *([record[heading] for heading in headings] for record in records)]
    first, *others = (f"| {' | '.join(cells)} |" for cells in lines)
    return "\n".join([first, "|---" * len(headings) + "|", *others])


def _ratio(ratio: float | Figure | None) -> str:
    return times(ratio.middle if isinstance(ratio, Figure) else ratio) if ratio else ""


def _headlines(results: Results, is_detailed: bool) -> str:
    records = [
        {
            "Op": re.sub(r"(\w*_\w+)", r"`\1`", name),
            "Against the fastest peer": _ratio(peer),
            "Range over runs": peer.range if peer and peer.runs > 1 else "",
            "Against ATen": _ratio(aten),
            "Its range": aten.range if is_detailed and aten and aten.runs > 1 else "",
            "Against the fastest peer, in a default process": _ratio(by_default),
        }
        for name, peer, aten, by_default in headlines(results)
    ]
    runs = len(results.more_runs) + 1
    method = f"the middle of {runs} runs" if runs > 1 else "one run"
    return f"On {results.hardware}, with torch {results.machine['torch']}; {method}.\n\n{_table(records)}"


def _record(row: Row) -> dict[str, str]:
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
    if headlines(results):
        yield _headlines(results, is_detailed=True)
    for title, rows in grouped(results.rows, lambda row: row.table).items():
        yield f"#### {title}"
        yield _table([*map(_record, rows)])


def pages() -> dict[Path, str]:
    """What each page should hold."""
    parts = {
        _ROOT / "README.md": [_headlines(results, is_detailed=False) for results in _machines() if headlines(results)],
        _ROOT / "docs/benchmarks.md": [part for results in _machines() for part in _details(results)],
    }
    made = {path: "\n" + "\n\n".join(texts) + "\n\n" for path, texts in parts.items()}
    return {path: text.join(_MADE.split(path.read_text(encoding="utf-8"))) for path, text in made.items()}


def main() -> None:
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
    write_plot(_ROOT / "docs/speed.png", _machines()[0])


if __name__ == "__main__":
    main()
