"""Reads the segment lengths that `--lengths` names."""

import re
from decimal import Decimal, InvalidOperation
from pathlib import Path

import numpy as np
import torch

MOST_ROWS = 1 << 40

_COMMENT = re.compile(r"^```.*|#(?!N/A|[A-Z/0]+[!?]|#+\s*$).*")  # A spreadsheet's #N/A, #DIV/0! or #### is no comment.


def read_lengths(path: Path) -> torch.Tensor:
    """Reads a `.npy` file, or UTF-8 text with one column of integers. A `ValueError` names the line and the cause."""
    try:
        lengths = _from_npy(path) if path.suffix.lower() == ".npy" else _from_text(path.read_text(encoding="utf-8-sig"))
        if not any(lengths):
            raise ValueError("found no length above zero")
        if sum(lengths) > MOST_ROWS:
            raise ValueError(f"the lengths add up to {sum(lengths):,} rows; expected at most {MOST_ROWS:,}")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: expected UTF-8 text or a name that ends in .npy; save it as UTF-8 CSV") from error
    except (OSError, ValueError) as error:
        raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    return torch.tensor(lengths)


def _from_npy(path: Path) -> list[int]:
    with path.open("rb") as file:
        array = np.lib.format.read_array(file, allow_pickle=False)
    if array.squeeze().ndim > 1 or array.dtype.kind not in "iuf":
        raise ValueError(f"expected one column of integers, got {array.dtype} of shape {list(array.shape)}")
    return [_length(str(value), f"element {index}") for index, value in enumerate(array.ravel().tolist())]


def _from_text(text: str) -> list[int]:
    """Skips blank lines, `#` comments, empty cells, and headings above the first number."""
    lengths: list[int] = []
    heading = ""
    for number, line in enumerate(text.rstrip("\x1a").splitlines(), start=1):
        line = _COMMENT.sub("", line)
        cells = [cell.strip() for cell in re.findall(r'[^,;\t|"]+', line) if cell.strip()]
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


def _length(text: str, location: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        raise ValueError(f"{location}: {text!r} may be a decimal or thousands; write the integer without a separator")
    try:
        value = Decimal(text)
        if 0 <= value <= MOST_ROWS and value == int(value):
            return int(value)
    except InvalidOperation:
        pass
    raise ValueError(f"{location}: expected an integer from 0 to {MOST_ROWS:,}, got {text!r}")
