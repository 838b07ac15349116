"""`torch.ops.fanout.segment_offsets`: any form of bounds, checked and as new int64 offsets.

Every other segment op takes its result. As that is a copy, editing the bounds before the backward changes nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .._core.define import define
from . import checks
from .backends import offsets as bounds
from .checks import FORMS
from .dispatch import backends


def _offsets(
    given: torch.Tensor,
    form: int,
    leading: list[int],
    rows: int | None,
    segments: int | None,
    unsafe: bool,
    op: str,
    name: str,
) -> torch.Tensor:
    segments = checks.bounds(op, name, given, FORMS[form], tuple(leading), rows, segments)
    offsets = backends(given).to_offsets(given, FORMS[form], rows, segments, unsafe)
    if offsets is None:
        raise bounds.fault(op, name, given, FORMS[form], rows, segments)
    return offsets


def _offsets_fake(
    given: torch.Tensor,
    form: int,
    leading: list[int],
    rows: int | None,
    segments: int | None,
    unsafe: bool,
    op: str,
    name: str,
) -> torch.Tensor:
    count = checks.bounds(op, name, given, FORMS[form], leading, rows, segments)
    entries = checks.size_from_values(op, "num_segments", given, least=1) if count is None else count + 1
    return given.new_empty((*given.shape[:-1], entries), dtype=torch.int64)


def _offsets_vmap(
    info: Any, dims: Sequence[int], given: torch.Tensor, form: int, leading: list[int], *rest: Any
) -> tuple[torch.Tensor, int]:
    _, segments, _, op, _ = rest
    if FORMS[form] == "indices" and segments is None:
        raise RuntimeError(f"{op}: under vmap over the indices, give num_segments")
    leading = [info.batch_size, *leading] if given.ndim != 2 else [info.batch_size]
    return segment_offsets(given.movedim(dims[0], 0), form, leading, *rest), 0


segment_offsets = define(
    "segment_offsets(Tensor bounds, int form, SymInt[] leading, SymInt? rows, SymInt? segments, bool unsafe, str op, "
    "str name) -> Tensor",
    _offsets,
    fake=_offsets_fake,
    vmap=_offsets_vmap,
)
