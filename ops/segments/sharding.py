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
from .._core.sharding import replicated_like
from .._torch_private import dtensor
from .bounds import FORMS, segment_offsets
from .call import SHAPED_AS_DATA
from .layout import TRUSTED, Segments, along_axis, is_empty
from .reduce import REDUCTIONS, expand_op, expanded


def _with_trusted_offsets(call: Call) -> Any:
    """A public op's bounds are checked as a whole, and `empty` is filled in last. The rules below see neither."""
    declared = call.declared()
    layout, bounds, offsets, *_ = declared.work
    axis = len(layout.leading)
    plain = {"axis": axis, "reduce": declared.reduce, "empty": None} | dict.fromkeys((*FORMS, "num_segments"))
    if bounds is not TRUSTED:
        sizes = (layout.leading, layout.rows, layout.segments)
        offsets = segment_offsets(offsets, FORMS.index(bounds.form), *sizes, bounds.unsafe, bounds.op, bounds.name)
    elif call["axis"] == axis and call.args.get("empty") is None:
        return None
    args = {name: plain.get(name, value) for name, value in call.args.items()} | {"trusted_offsets": offsets}
    if "size" in args:
        args["size"] = layout.rows
    output, _, *others = call.op(*args.values())
    if call.args.get("empty") is not None:
        output = output.masked_fill(replicated_like(is_empty(offsets, output, axis), output), call["empty"])
    return output, offsets if declared.keeps_offsets else None, *others


def _independent(call: Call) -> Iterator[Split]:
    """Along any dimension but the axis."""
    names = [name for name in SHAPED_AS_DATA if call.args.get(name) is not None]
    offsets = "trusted_offsets" if "trusted_offsets" in call.args else "offsets"
    for dim in range(min(call[name].ndim for name in names)):
        if dim != call["axis"]:
            has_own_offsets = dim < call[offsets].ndim - 1
            inputs = dict.fromkeys([*names, offsets] if has_own_offsets else names, Shard(dim))
            yield Split("independent", inputs, (Shard(dim),) * 3)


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


# segment_reduce


def _reduce_splits(call: Call) -> Iterator[Split]:
    yield from _independent(call)
    reduce = REDUCTIONS[call["reduce"]]
    if call["order"] is not None or reduce == "prod":
        return
    rows = {"data": Shard(call["axis"])}
    if reduce in ("sum", "mean"):
        yield Split("rows", rows, (Partial(),) * 3)
        yield Split("terms", {"data": Partial()}, (Partial(),) * 3)
    else:
        yield Split("rows", rows, (WHOLE,) * 3)


def _reduce(call: Call) -> Any:
    reduce = REDUCTIONS[call["reduce"]]
    initial = call["initial"]
    if reduce in ("sum", "mean") and initial is not None and not call.is_first("rows", "terms"):
        initial = 0
    if not call.mesh_dims("rows"):
        return call.run(initial=initial)
    offsets = call.local("trusted_offsets")
    own = _own_offsets(call, offsets)
    if reduce == "sum":
        return call.run(trusted_offsets=own, initial=initial)
    if reduce == "mean":
        mean = call.run(trusted_offsets=own, initial=0)[0]
        return _term_of_mean(mean, own, offsets, call["axis"], initial), None, None
    best, _, ties = call.run(trusted_offsets=own, initial=None)
    return _extremum(call, reduce, best, ties)


def _term_of_mean(mean: Tensor, own: Tensor, offsets: Tensor, axis: int, initial: Any) -> Tensor:
    """Weighs the mean of a rank's rows by their number. Their sum could overflow float16 where the mean does not."""
    rows = _lengths(own, mean, axis)
    all_rows = _lengths(offsets, mean, axis)
    if initial is None:
        return (mean * (rows / all_rows)).to(mean.dtype)  # NaN for an empty segment.
    all_rows = all_rows.clamp(min=1)
    return (mean * (rows / all_rows) + initial / all_rows).to(mean.dtype)


def _extremum(call: Call, reduce: str, best: Tensor, ties: Tensor | None) -> Any:
    """Gathers the ranks' results, because the collectives' own maximum and minimum may drop a NaN."""
    for mesh_dim in call.mesh_dims("rows"):
        candidates = call.stack(best, mesh_dim)
        best = candidates.amax(0) if reduce == "max" else candidates.amin(0)
        if ties is not None:
            ties = torch.where((candidates == best) | candidates.isnan(), call.stack(ties, mesh_dim), 0).sum(0)
    if call["initial"] is not None:
        best = (torch.maximum if reduce == "max" else torch.minimum)(best, best.new_full((), call["initial"]))
    return best, None, ties


# segment_reduce_backward


def _backward_splits(call: Call) -> Iterator[Split]:
    yield from _independent(call)
    is_local = call["reduce"] in ("sum", "mean") or (call["reduce"] != "prod" and call["ties"] is not None)
    if is_local and call["order"] is None:
        yield Split("rows", {"data": Shard(call["axis"])}, (Shard(call["axis"]),) * 2)


def _backward(call: Call) -> Any:
    axis = call["axis"]
    offsets = call.local("trusted_offsets")
    own = _own_offsets(call, offsets) if call.mesh_dims("rows") else offsets
    if call["reduce"] not in ("sum", "mean"):
        return call.run(trusted_offsets=own)
    grad = call.local("grad")  # Of `data`, these two need the placements alone.
    is_mean = call["reduce"] == "mean"
    if is_mean and own is not offsets:
        grad = (grad / _lengths(offsets, grad, axis)).to(grad.dtype)
        is_mean = False
    return expand_op(grad, call.span("data", axis)[1], is_mean, axis, own, call.local("order"))


# segment_expand


def _expand_splits(call: Call) -> Iterator[Split]:
    if call["size"] is None and call["order"] is None:  # The longest of all batches decides it.
        axis = call["axis"]
        offsets = call["trusted_offsets"]
        offsets = dtensor.shard_of(offsets, [WHOLE] * call.mesh.ndim) if hasattr(offsets, "placements") else offsets
        without_features = offsets.new_empty((*call["values"].shape[: axis + 1], 0))
        call.args["size"] = expanded(without_features, Segments(axis, offsets), None).size(axis)
    return _independent(call)


OFFSETS = Rule(_offsets_splits, _offsets)
INDEPENDENT = Rule(_independent, heavy=SHAPED_AS_DATA)
PUBLIC = INDEPENDENT._replace(decompose=_with_trusted_offsets)
REDUCE = Rule(_reduce_splits, _reduce, decompose=_with_trusted_offsets)
BACKWARD = Rule(_backward_splits, _backward, ("data",), _with_trusted_offsets)
EXPAND = Rule(_expand_splits, decompose=_with_trusted_offsets)
