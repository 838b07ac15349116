"""How the segment ops run on DTensors.

All of them split by features and by batches. Sums, means, maxima and minima also split by rows: a rank runs the op on
its rows, with the offsets counted from its first row, and only one value for each segment ever travels. Rows that
are found through an index may be anywhere, so those are gathered.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Partial, Shard

from .._core.dtypes import wide
from .._core.sharded_call import WHOLE, Call, Rule, Split
from .._torch_private import dtensor
from .bounds import FORMS
from .layout import along_axis
from .reduce import segment_expand

_SHAPED_AS_DATA = ("data", "output", "grad", "values", "ties", "chosen")  # But for the size along the axis.


def _independent(call: Call) -> Iterator[Split]:
    """Along any dimension but the axis."""
    names = [name for name in _SHAPED_AS_DATA if call.args.get(name) is not None]
    for dim in range(min(call[name].ndim for name in names)):
        if dim != call["axis"]:
            has_own_offsets = dim < call["offsets"].ndim - 1
            inputs = dict.fromkeys([*names, "offsets"] if has_own_offsets else names, Shard(dim))
            yield Split("independent", inputs, (Shard(dim),) * 2)


def _own_offsets(call: Call, offsets: Tensor) -> Tensor:
    """The bounds of each segment's rows among those of this rank."""
    first, rows = call.span("data", call["axis"])
    return (offsets - first).clamp(0, rows)


def _lengths(offsets: Tensor, like: Tensor, axis: int) -> Tensor:
    """Each segment's length, to be combined with `like`, which has one row for each."""
    lengths = offsets[..., 1:] - offsets[..., :-1]
    return along_axis(lengths, like, axis).to(wide(like.dtype.to_real()))


# segment_offsets


def _offsets_splits(call: Call) -> Iterator[Split]:
    if FORMS[call["form"]] != "indices" or call["segments"] is not None:  # Else all batches decide the result's size.
        for dim in range(call["bounds"].ndim - 1):
            yield Split("batches", {"bounds": Shard(dim)}, (Shard(dim),))


def _offsets(call: Call) -> Tensor:
    bounds = call.local("bounds")
    return call.run(bounds=bounds, leading=bounds.shape[:-1] if call.mesh_dims("batches") else call["leading"])


# segment_reduce and segment_reduce_and_ties


def _reduce_splits(call: Call) -> Iterator[Split]:
    yield from _independent(call)
    rows = {"data": Shard(call["axis"])}
    if call["reduce"] in ("sum", "mean"):
        yield Split("rows", rows, (Partial(),))
        yield Split("terms", {"data": Partial()}, (Partial(),))
    elif call["reduce"] in ("max", "min"):
        yield Split("rows", rows, (WHOLE, WHOLE))


def _reduce(call: Call) -> Any:
    reduce, initial = call["reduce"], call["initial"]
    if reduce in ("sum", "mean") and initial is not None and not call.is_first("rows", "terms"):
        initial = 0
    if not call.mesh_dims("rows"):
        return call.run(initial=initial)
    offsets = call.local("offsets")
    own = _own_offsets(call, offsets)
    if reduce == "sum":
        return call.run(offsets=own, initial=initial)
    if reduce == "mean":
        return _share_of_mean(call.run(offsets=own, initial=0), own, offsets, call["axis"], initial)
    return _extremum(call, call.run(offsets=own, initial=None))


def _share_of_mean(mean: Tensor, own: Tensor, offsets: Tensor, axis: int, initial: Any) -> Tensor:
    """Weighs the mean of a rank's rows by their number. Their sum could overflow float16 where the mean does not."""
    rows, all_rows = _lengths(own, mean, axis), _lengths(offsets, mean, axis)
    if initial is None:
        return (mean * (rows / all_rows)).to(mean.dtype)  # NaN for an empty segment.
    all_rows = all_rows.clamp(min=1)
    return (mean * (rows / all_rows) + initial / all_rows).to(mean.dtype)


def _extremum(call: Call, own: Any) -> Any:
    """Gathers the ranks' results, because the collectives' own maximum and minimum may drop a NaN."""
    best, ties = (own, None) if isinstance(own, Tensor) else own
    reduce, join = (torch.amax, torch.maximum) if call["reduce"] == "max" else (torch.amin, torch.minimum)
    for mesh_dim in call.mesh_dims("rows"):
        candidates = call.stack(best, mesh_dim)
        best = reduce(candidates, 0)
        if ties is not None:
            ties = torch.where((candidates == best) | candidates.isnan(), call.stack(ties, mesh_dim), 0).sum(0)
    if call["initial"] is not None:
        best = join(best, best.new_full((), call["initial"]))
    return best if ties is None else (best, ties)


# segment_reduce_backward


def _backward_splits(call: Call) -> Iterator[Split]:
    yield from _independent(call)
    if call["reduce"] in ("sum", "mean") or (call["reduce"] != "prod" and call["ties"] is not None):
        yield Split("rows", {"data": Shard(call["axis"])}, (Shard(call["axis"]),))


def _backward(call: Call) -> Tensor:
    axis, reduce, offsets = call["axis"], call["reduce"], call.local("offsets")
    own = _own_offsets(call, offsets) if call.mesh_dims("rows") else offsets
    if reduce not in ("sum", "mean"):
        return call.run(offsets=own)
    grad, is_mean = call.local("grad"), reduce == "mean"  # Of `data`, these two need the placements alone.
    if is_mean and own is not offsets:
        grad, is_mean = (grad / _lengths(offsets, grad, axis)).to(grad.dtype), False
    return segment_expand(grad, own, axis, call.span("data", axis)[1], is_mean)


# segment_expand


def _expand_splits(call: Call) -> Iterator[Split]:
    if call["size"] is None:  # The longest of all batches decides it. A call without features finds that.
        offsets = call["offsets"]
        offsets = dtensor.shard_of(offsets, [WHOLE] * call.mesh.ndim) if hasattr(offsets, "placements") else offsets
        nothing = offsets.new_empty((*call["values"].shape[: call["axis"] + 1], 0))
        call.args["size"] = segment_expand(nothing, offsets, call["axis"], None, False).size(call["axis"])
    return _independent(call)


INDEPENDENT = Rule(_independent, heavy=_SHAPED_AS_DATA)
OFFSETS = Rule(_offsets_splits, _offsets)
REDUCE = Rule(_reduce_splits, _reduce)
BACKWARD = Rule(_backward_splits, _backward, heavy=("data",))
EXPAND = Rule(_expand_splits)
