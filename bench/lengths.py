"""Reads the segment lengths that `--lengths` names."""

import codecs
import csv
import io
import re
from decimal import Decimal, InvalidOperation
from pathlib import Path

import numpy as np
import torch

MOST_ROWS = 1 << 40

_COMMENT = re.compile(r"^```.*|#(?!N/A|[A-Z/0]+[!?]|#+\s*$).*")  # A spreadsheet's #N/A, #DIV/0! or #### is no comment.


def read_lengths(path: Path) -> torch.Tensor:
    """Reads a `.npy` file, or text with one column of integers. Raises `ValueError` with the line and the cause."""
    try:
        content = path.read_bytes()
        lengths = _from_npy(content) if content.startswith(np.lib.format.MAGIC_PREFIX) else _from_text(_decode(content))
        if not any(lengths):
            raise ValueError("found no length above zero")
        if sum(lengths) > MOST_ROWS:
            raise ValueError(f"the lengths add up to {sum(lengths):,} rows; expected at most {MOST_ROWS:,}")
    except (OSError, ValueError, EOFError, csv.Error) as error:
        raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    return torch.tensor(lengths)


def _from_npy(content: bytes) -> list[int]:
    array = np.load(io.BytesIO(content), allow_pickle=False)
    if array.squeeze().ndim > 1 or array.dtype.kind not in "iuf":
        raise ValueError(f"expected one column of integers, got {array.dtype} of shape {list(array.shape)}")
    return [_length(str(value), f"element {index}") for index, value in enumerate(array.ravel().tolist())]


def _decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    if b"\0" in content:
        raise ValueError("expected text or a .npy file, got other binary data; save it as CSV in UTF-8")
    return content.decode("utf-8-sig", errors="replace")  # Only a heading can hold anything but ASCII.


def _from_text(text: str) -> list[int]:
    """Skips blank lines, `#` comments, empty cells, and headings above the first number."""
    lengths: list[int] = []
    heading = ""
    for number, line in enumerate(text.rstrip("\x1a").splitlines(), start=1):
        line = _COMMENT.sub("", line)
        delimiter = next((mark for mark in ";\t|" if mark in line), ",")
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), []) if cell.strip()]
        if not cells:
            continue
        if not lengths and not any(map(_starts_as_number, cells)):
            heading = cells[0]
            continue
        if not lengths and re.search(r"\s\d+$", heading):
            raise ValueError(
                f"{heading!r}, above line {number}, may be a heading or a length; remove its number or its words"
            )
        if len(cells) > 1:
            raise ValueError(
                f"line {number}: expected one integer, got {line.strip()!r}; keep one column, with no separators"
            )
        lengths.append(_length(cells[0], f"line {number}"))
    return lengths


def _starts_as_number(cell: str) -> bool:
    return bool(re.match(r"\W*\d|#|(nan|inf|n/?a|null)$", cell, re.IGNORECASE))


def _length(text: str, place: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        raise ValueError(f"{place}: {text!r} may be a decimal or thousands; write the integer without a separator")
    try:
        value = Decimal(text)
        if 0 <= value <= MOST_ROWS and value == int(value):
            return int(value)
    except InvalidOperation:
        pass
    raise ValueError(f"{place}: expected an integer from 0 to {MOST_ROWS:,}, got {text!r}")
