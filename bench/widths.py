"""The segment ops at widths from 1 to 1,024, each on about 64 MB of rows with the graph's skewed lengths."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import torch

from . import segments
from .case import Case, Options
from .segment_data import Shape, zipf

WIDTHS = (1, 2, 3, 7, 12, 16, 24, 33, 48, 80, 100, 200, 384, 1000, 1024)


def cases(options: Options) -> Iterator[Case]:
    for width in WIDTHS:
        rows = (options.scale << 24) // width
        shape = Shape(f"width {width}", functools.partial(zipf, rows, rows // 18), width)
        for table, reduce in itertools.product(segments.PASSES, ("sum", "max")):
            case = segments.case(options, table, shape, reduce, reduce, torch.float32)
            yield dataclasses.replace(case, table=f"{table}, by width")
