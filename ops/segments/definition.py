"""How a segment op is made from its check and its passes. Empty calls end here, and complex ones become real."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune import Launcher, size_bucket

from .._core.backends import backend, load
from .._core.define import Op, vmap_by_loop
from .._core.dtypes import FLOATS, INEXACT
from .._core.plans import Plan, untracked
from .._torch_private.dispatcher import hide_from_dynamo
from .layout import Layout, Routed, offsets_of
from .passes import COPY, MEAN, MEAN_GRAD, SUM, Broadcast, Reduction, Tensors, result_dtypes


class Work(NamedTuple):
    """The passes of a call, and their inputs."""

    reduction: Reduction | None
    broadcast: Broadcast | None
    per_row: Tensors = ()
    per_segment: Tensors = ()


class SegmentOp(Op):
    """An op and its twin, `routed_` and its name, which takes an `order` after the offsets at place `at`.

    Both are made of the same parts. These, and whoever calls the op, give the twin a `Routed` for the offsets.
    """

    def __init__(
        self, schema: str, at: int, rows_of: Plan, check: Callable[..., Layout], work: Callable[..., Work], **parts: Any
    ) -> None:
        super().__init__(schema, **parts)
        self.at, self.check, self.work = at, check, work
        routed = schema.replace("Tensor offsets", "Tensor offsets, Tensor order").replace("SymInt?", "SymInt")
        self.twin = Op(f"routed_{routed}", **parts | self._parts_of_twin(rows_of, **parts))

    def __call__(self, *args: Any) -> Any:
        if isinstance(offsets := args[self.at], Routed):
            return self.twin(*args[: self.at], *offsets, *args[self.at + 1 :])
        return Op.__call__(self, *args)

    def _parts_of_twin(self, rows_of: Any, kind: Any, plan: Any, fake: Any, line: Any, save: Any, **_: Any) -> Any:
        at = self.at

        def paired(args: Sequence[Any]) -> tuple[Any, ...]:
            return *args[:at], Routed(args[at], args[at + 1]), *args[at + 2 :]

        def routed_plan(*args: Any) -> Plan:
            run = plan(*paired(args))
            return lambda *args: run(*paired(args))

        def vmap(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
            if dims[at] is not None or dims[at + 1] is not None:
                return vmap_by_loop(self.twin.otherwise, info, dims, *args)
            tensors = in_front(info, dims, args[:at])
            return _mapped(self.twin.otherwise(*tensors, *args[at : at + 2], args[at + 2] + 1, *args[at + 3 :]))

        return {
            "kind": lambda *args: (kind(*paired(args)), args[at + 1].shape[0] - rows_of(paired(args))),
            "plan": routed_plan,
            "fake": lambda *args: fake(*paired(args)),
            "line": lambda *args: (fields := line(*paired(args))) and fields | {"route": True},
            "save": lambda ctx, inputs, output: save(ctx, paired(inputs), output),
            "vmap": vmap,
            "sharding": "INDEPENDENT",
        }


hide_from_dynamo(SegmentOp.__call__)


def keep(ctx: Any, *tensors_and_offsets: Any) -> None:
    """`ctx.save_for_backward`, where the last may be `Routed`."""
    *tensors, offsets = tensors_and_offsets
    ctx.is_routed = isinstance(offsets, Routed)
    ctx.save_for_backward(*tensors, *(offsets if ctx.is_routed else (offsets,)))


def kept(ctx: Any) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    return (*saved[:-2], Routed(*saved[-2:])) if ctx.is_routed else saved


def keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """Keeps the inputs up to the offsets. The others become `ctx.options`."""
    count = sum(isinstance(value, Tensor | Routed) for value in inputs)
    keep(ctx, *inputs[:count])
    ctx.options = inputs[count:]


def define(
    schema: str, check: Callable[..., Layout], work: Callable[..., Work], line: Callable[..., Any], **registrations: Any
) -> SegmentOp:
    """The op's tensors come first and end with `offsets`, which `axis` follows. `line` gives its own workload keys.

    The kind, plan, fake and `vmap` rule follow from the rest, unless they are among the `registrations`.
    """
    name, names = schema.partition("(")[0], re.findall(r"(\w+)[,)]", schema.partition(" ->")[0])
    at = names.index("offsets")
    main = next(names.index(each) for each in ("size", "data", "output") if each in names)

    def rows_of(args: Sequence[Any]) -> int:
        return args[main] if main > at else args[main].shape[args[at + 1]]

    def kind(*args: Any) -> Any:
        (*batch, entries), axis, rows = args[at].shape, args[at + 1], rows_of(args)
        shapes = [[*tensor.shape] for tensor in args[:at]]
        sides = [(shape[axis] == rows, shape.pop(axis) == entries - 1, *shape) for shape in shapes]
        options = [value for place, value in enumerate(args) if place > at and place != main]
        return size_bucket(rows), size_bucket(entries - 1), not entries, *batch, *sides, *options

    def plan(*args: Any) -> Plan:
        launch = bind(check(*args), *work(*args)[:2])

        def run(*args: Any) -> Any:
            inputs = [tuple(map(Tensor.contiguous, tensors)) for tensors in work(*args)[2:]]
            results = launch(args[at].contiguous(), rows_of(args), *inputs, 0.0)
            return results if len(results) > 1 else results[0]

        return run

    def fake(*args: Any) -> Any:
        results = _allocate(check(*args), *work(*args)[:2], args[0])
        return results if len(results) > 1 else results[0]

    def whole_line(*args: Any) -> dict[str, Any] | None:
        layout, fields = check(*args), {"op": name} | line(*args)
        dtype, features = layout.dtype, layout.features
        if dtype.is_complex and fields.get("reduce") != "prod":
            dtype, features = dtype.to_real(), 2 * features
        sizes = {"rows": layout.rows, "segments": layout.segments, "features": features, "batch": layout.batches}
        return {"op": name, "dtype": dtype} | sizes | fields if dtype in FLOATS and all(sizes.values()) else None

    derived: dict[str, Any] = {"kind": kind, "plan": plan, "fake": fake, "vmap": functools.partial(_vmap, name, at)}
    return SegmentOp(schema, at, rows_of, check, work, line=whole_line, **derived | registrations)


def in_front(info: Any, dims: Sequence[int | None], tensors: Sequence[Any]) -> list[Any]:
    return [
        None if each is None else each.expand(info.batch_size, *each.shape) if dim is None else each.movedim(dim, 0)
        for each, dim in zip(tensors, dims, strict=False)
    ]


def _mapped(result: Any) -> tuple[Any, Any]:
    return result, (0,) * len(result) if isinstance(result, tuple) else 0


def _vmap(name: str, at: int, info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
    """The mapped dimension becomes one more batch."""
    tensors = in_front(info, dims, args[:at])
    offsets, axis, *rest = args[at:]
    if dims[at] is not None or offsets.ndim > 1:
        (offsets,) = in_front(info, dims[at:], [offsets])
        if offsets.ndim == 2:
            offsets = offsets[(slice(None), *[None] * axis)].expand(*tensors[0].shape[: axis + 1], -1)
    if dims[at] is not None and name == "segment_expand" and rest[0] is None:
        raise RuntimeError("segment_expand: under vmap over the bounds, give size, the number of rows")
    return _mapped(getattr(torch.ops.fanout, name)(*tensors, offsets, axis + 1, *rest))


def _allocate(layout: Layout, reduction: Reduction | None, broadcast: Broadcast | None, like: Tensor) -> Tensors:
    if broadcast:
        return (like.new_empty(layout.row_shape, dtype=layout.dtype),)
    return tuple(
        [like.new_empty(layout.segment_shape, dtype=dtype) for dtype in result_dtypes(reduction, layout.dtype)]
    )


def bind(layout: Layout, reduction: Any, broadcast: Any = None, has_initial: bool = False, *given: Any) -> Launcher:
    """The launcher of `passes.py`, for any dtype and size."""
    _, dtype, _, rows, segments, trailing, *_ = layout
    if not (layout.batches and segments and layout.features and (rows or not broadcast)):
        return functools.partial(_without_work, layout, reduction, broadcast)
    if dtype.is_complex and not has_initial and (reduction or broadcast) in (SUM, MEAN, COPY, MEAN_GRAD):
        launch = bind(layout._replace(dtype=dtype.to_real(), trailing=(*trailing, 2)), reduction, broadcast)

        def as_real(offsets: Any, rows: int, per_row: Tensors, per_segment: Tensors, initial: Any) -> Tensors:
            inputs = (tuple(map(torch.view_as_real, tensors)) for tensors in (per_row, per_segment))
            return tuple(map(torch.view_as_complex, launch(offsets, rows, *inputs, initial)))

        return untracked(as_real)
    launch = bind_kernel(layout, reduction, broadcast, *given)
    return launch if layout.table_rows is None else lambda routed, *args: launch(routed.offsets, *args, (routed.order,))


def bind_kernel(layout: Layout, reduction: Reduction | None, broadcast: Broadcast | None, *given: Any) -> Launcher:
    """For a call that has work to do, and all others in the buckets of its sizes."""
    chosen = backend(__package__, layout.device)
    return (chosen if layout.dtype in FLOATS else load(__package__, "portable")).bind(
        layout.in_buckets(), reduction, broadcast, *given
    )


def _without_work(
    layout: Layout, reduction: Reduction | None, broadcast: Broadcast | None, offsets: Any, rows: int, *_: Any
) -> Any:
    like = offsets_of(offsets)
    results = _allocate(layout._replace(rows=rows, segments=offsets.shape[-1] - 1), reduction, broadcast, like)
    return (results[0].fill_(broadcast.outside),) if broadcast else results


def check_initial(op: str, value: Any, dtype: torch.dtype, name: str = "initial") -> None:
    if isinstance(value, complex):
        fits = dtype.is_complex
    elif dtype in INEXACT:
        fits = not torch.finfo(dtype).max < abs(value) < math.inf
    else:
        fits = torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max and value == int(value)
    if not fits:
        raise RuntimeError(f"{op}: {name} must be a value that the data's {dtype} can hold, got {value}")


def start(reduction: Reduction, initial: Any, dtype: torch.dtype) -> Any:
    """The checked `initial`, or else the reduction's neutral one, as the kernels for `dtype` take it."""
    if initial is None:
        initial = reduction.neutral
    else:
        check_initial("segment_reduce", initial, dtype)
    if dtype.is_floating_point:
        return float(initial)
    return initial if dtype.is_complex else int(min(max(initial, torch.iinfo(dtype).min), torch.iinfo(dtype).max))
