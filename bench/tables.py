"""Figures that are no timed contest, such as a divergence or a count: how a script prints and stores them."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

Record = dict[str, str]
"""A row's cells, by their headings."""

Tables = dict[str, list[Record]]
"""By caption. A caption names what the figures depend on, such as the processor."""


def writable(name: str) -> Path:
    path = Path(name)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"cannot write {path}: expected a file in a folder that exists")
    return path


OPTIONS = argparse.ArgumentParser(add_help=False)
OPTIONS.add_argument("--json", metavar="FILE", type=writable, help="write the tables as JSON")


def markdown(records: Sequence[Record]) -> str:
    """Without the columns that are empty throughout."""
    headings = [heading for heading in records[0] if any(record[heading] for record in records)]
    lines = [headings, *([record[heading] for heading in headings] for record in records)]
    first, *others = (f"| {' | '.join(cells)} |" for cells in lines)
    return "\n".join([first, "|---" * len(headings) + "|", *others])


def captioned(tables: Tables) -> list[str]:
    return [f"{caption}\n\n{markdown(records)}" for caption, records in tables.items()]


def report(tables: Tables, path: Path | None) -> None:
    print(*captioned(tables), sep="\n\n")
    if path:
        path.write_text(json.dumps(tables, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def read(paths: Sequence[Path]) -> Tables:
    """Tables with the same caption become one."""
    tables: Tables = {}
    for path in paths:
        for caption, records in json.loads(path.read_bytes()).items():
            tables.setdefault(caption, []).extend(records)
    return tables
