"""`segment_offsets`: any form of bounds, checked and as new int64 offsets.

Every other segment op takes its result. As that is a copy, editing the bounds before the backward changes nothing.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from autotune import size_bucket

from .._core import checks
from .._core.backends import backend
from .._core.define import Op
from .._core.dtypes import INDICES
from .._core.plans import Plan
from .._torch_private.symbolic import holds
from .backends.offsets import fault
from .layout import size_from_values

FORMS = ("lengths", "offsets", "indices")


def _check(
    given: Tensor, form: int, leading: Sequence[int], rows: Any, segments: Any, _: bool, op: str, name: str
) -> Any:
    """Gives the number of segments, unless that depends on the values."""
    checks.dtype(op, name, given, INDICES)
    shape = given.shape
    if len(shape) != 1 and (not shape or checks.differ(shape[:-1], leading)):
        batched = f", or have the data's {list(leading)} before its last dimension" if leading else " when axis is 0"
        raise RuntimeError(f"{op}: {name} must be 1-D{batched}, got shape {list(shape)}")
    if FORMS[form] == "indices":
        if rows is not None and holds(shape[-1] != rows):
            raise RuntimeError(f"{op}: {name} must have one entry for each of the {rows} rows, got {shape[-1]}")
        return segments
    count = shape[-1] - 1 if FORMS[form] == "offsets" else shape[-1]
    if holds(count < 0):
        raise RuntimeError(f"{op}: {name} must have at least one entry, got shape {list(shape)}")
    if segments is not None and holds(count != segments):
        raise RuntimeError(f"{op}: num_segments is {segments}, but {name} describes {count} segments")
    return count


def _kind(
    given: Tensor, form: int, leading: Sequence[int], rows: Any, segments: Any, unsafe: bool, *_: str
) -> Hashable:
    *batch, entries = given.shape
    expected = rows if form == 2 else segments
    surplus = expected is None or entries - expected
    return form, unsafe, *batch, *leading, size_bucket(entries - form % 2), not entries, surplus


def _plan(
    given: Tensor, form: int, leading: Sequence[int], rows: Any, segments: Any, unsafe: bool, *names: str
) -> Plan:
    _check(given, form, leading, rows, segments, unsafe, *names)
    convert = backend(__package__, given.device).bind_offsets(given, FORMS[form], unsafe)

    def run(given: Tensor, form: int, leading: Any, rows: Any, segments: Any, _: bool, *names: Any) -> Tensor:
        if (offsets := convert(given.contiguous(), rows, segments)) is None:
            raise fault(names[0], names[1], given, FORMS[form], rows, segments)
        return offsets

    return run


def _fake(given: Tensor, *args: Any) -> Tensor:
    count = _check(given, *args)
    entries = size_from_values(args[-2], "num_segments", given, least=1) if count is None else count + 1
    return given.new_empty((*given.shape[:-1], entries), dtype=torch.int64)


def _vmap(info: Any, dims: Sequence[int], given: Tensor, form: int, leading: list[int], *rest: Any) -> Any:
    _, segments, _, op, _ = rest
    if FORMS[form] == "indices" and segments is None:
        raise RuntimeError(f"{op}: under vmap over the indices, give num_segments")
    leading = [info.batch_size, *leading] if given.ndim != 2 else [info.batch_size]
    return segment_offsets(given.movedim(dims[0], 0), form, leading, *rest), 0


segment_offsets = Op(
    "segment_offsets(Tensor bounds, int form, SymInt[] leading, SymInt? rows, SymInt? segments, bool unsafe, str op, "
    "str name) -> Tensor",
    kind=_kind,
    plan=_plan,
    fake=_fake,
    vmap=_vmap,
    sharding="OFFSETS",
)
