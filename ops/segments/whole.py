"""A public call as a whole: `segment_offsets`, and then the op of the function.

Traced, it is those two ops. In plain eager mode both are in one plan. That spares a look-up, and lets the first kernel
check the bounds itself: the CPU then needs no tensor for them, and a GPU's host waits only once all work is queued.
"""

from collections import namedtuple
from typing import Any

import torch
from torch import Tensor

from autotune.settings import TUNE

from .._core import backends, checks
from .._core.dtypes import FLOATS
from .._core.jit_trace import traced_whole
from .._core.plans import Plan, Plans
from .._core.sharding import replicated_like
from . import arguments, definition, layout, reduce, softmax
from .backends.offsets import MOST_SEGMENTS, fault
from .bounds import segment_offsets

_BACKWARD = "segment_reduce_backward"

Call = namedtuple(
    "Call",
    "function data lengths offsets indices axis unsafe num_segments reduce initial grad output route empty",
    defaults=(None, None),
)
"""The arguments of a public function. Those that it lacks are `None`."""


def _resolve(call: Call) -> tuple[definition.SegmentOp, tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]]:
    """Checks the Python types. Gives the op, its arguments before and after the offsets, and those that make these."""
    function, data = call.function, call.data
    before: tuple[Any, ...] = (data,)
    options: tuple[Any, ...] = ()
    if function == _BACKWARD:
        checks.tensor(function, "grad", call.grad)
        checks.tensor(function, "output", call.output)
        op, before = reduce.segment_reduce_backward, (call.grad, call.output, data, None)
    if function in ("segment_reduce", _BACKWARD):
        options = (arguments.reduction(function, call.reduce), arguments.initial(function, call.initial))
    axis = arguments.axis_of(function, "data", data, call.axis)
    segments = arguments.count(function, "num_segments", call.num_segments, MOST_SEGMENTS)
    forms = (call.lengths, call.offsets, call.indices)
    if call.route is None:
        bounds = arguments.bounds(function, data, axis, forms, data.shape[axis], segments, call.unsafe)
    else:
        bounds = arguments.routed(function, call.route, data, forms, segments, call.unsafe)
    if function == "segment_reduce":  # Counting the ties spares the backward a pass.
        counts_ties = data.requires_grad and options[0] in ("max", "min") and torch.is_grad_enabled()
        op = reduce.segment_reduce_and_ties if counts_ties else reduce.segment_reduce
    elif function == "segment_logsumexp":
        op = softmax.segment_logsumexp
    elif function != _BACKWARD:
        op, options = softmax.segment_softmax, (function == "segment_log_softmax",)
    return op, before, (axis, *options), bounds


@traced_whole
def segment_call(*args: Any) -> Tensor:
    """Op by op."""
    op, before, after, bounds = _resolve(call := Call(*args))
    offsets: Any = segment_offsets(*bounds) if call.route is None else bounds
    result = op(*before, offsets, *after)
    result = result[0] if isinstance(result, tuple) else result
    if call.empty is None:
        return result
    empty = arguments.initial(call.function, call.empty, "empty")
    definition.check_initial(call.function, empty, result.dtype, "empty")
    offsets = layout.offsets_of(offsets)
    is_empty = layout.along_axis(offsets[..., 1:] <= offsets[..., :-1], result, after[0])
    return result.masked_fill(replicated_like(is_empty, result), empty)


def _kind(*args: Any) -> Any:
    function, data, lengths, offsets, indices, axis, unsafe, num_segments, reduce, _, _, _ = args
    if indices is not None:
        return None
    given = lengths if offsets is None else offsets
    surplus = num_segments is None or given.shape[-1] - num_segments
    return function, reduce, unsafe, surplus, layout.kind(data, given, axis, offsets is not None)


def _plan(*args: Any) -> Plan:
    op, before, after, bounds = _resolve(call := Call(*args))
    (given, form, *_, unsafe, function, name), data, axis = bounds, call.data, after[0]
    has_initial, is_backward = call.initial is not None, function == _BACKWARD
    if name == "indices" or any(isinstance(each, Tensor) for each in (call.axis, call.num_segments)):
        return segment_call  # Only their values tell the sizes.
    segment_offsets.eager_plan(*bounds)  # For its checks.
    stand_in = given.new_empty((*given.shape[:-1], given.shape[-1] + 1 - form), dtype=torch.int64)
    has_work = data.dtype in FLOATS and data.numel() > 0 and stand_in.shape[-1] > 1
    is_plain = not (op.is_watched(before) or has_initial or "prod" in after)
    if has_work and is_plain and backends.backend_for(data.device) == "cpu":
        sizes, work = op.check(*before, stand_in, *after), op.work(*before, stand_in, *after)
        return _in_one_launch(sizes, work.reduction, work.broadcast, (name, unsafe, given.dtype))
    run_op, backend = op.eager_plan(*before, stand_in, *after), backends.backend(__package__, data.device)
    defers = has_work and not is_backward and backends.backend_for(data.device) == "triton"
    if defers and TUNE.get() in ("auto", "online"):  # This call may tune, and must not do so on bad bounds.
        segment_offsets(*bounds)
    convert = (backend.bind_unvalidated_offsets if defers else backend.bind_offsets)(given, name, unsafe)

    def run(*args: Any) -> Tensor:
        data, given = args[1], args[2 + form].contiguous()
        rows, options = data.shape[axis], (*after[:2], arguments.initial(function, args[9])) if has_initial else after
        offsets, are_valid = convert(given, rows) if defers else (convert(given, rows, None), None)
        if offsets is not None:
            if is_backward:
                return run_op(args[10], args[11], data, None, offsets, *options)
            result = run_op(data, offsets, *options)
            if are_valid is None or are_valid():
                return result[0] if type(result) is tuple else result
        raise fault(function, name, given, name, rows, None)

    return run


def _in_one_launch(sizes: layout.Layout, reduction: Any, broadcast: Any, given: tuple[Any, ...]) -> Plan:
    """A call that turns out to be bad goes op by op, for its error."""
    launch, start = definition.bind(sizes, reduction, broadcast, False, given), reduction.neutral if reduction else 0.0
    leading, trailing, axis, spare = sizes.leading, sizes.trailing, len(sizes.leading), given[0] == "offsets"

    def run(*args: Any) -> Tensor:
        _, data, lengths, offsets, _, _, _, _, _, _, grad, output = args
        rows, bounds = data.shape[axis], (offsets if spare else lengths).contiguous()
        if grad is None:
            results = launch(bounds, rows, (data.contiguous(),), (), start)
        elif not grad.shape == output.shape == (*leading, bounds.shape[-1] - spare, *trailing):
            results = ()
        elif reduction:
            results = launch(bounds, rows, (data.contiguous(),), (output.contiguous(), grad.contiguous()), start)
        else:
            results = launch(bounds, rows, (), (grad.contiguous(),), start)
        return results[0] if results else segment_call(*args)

    return run


call = Plans(_plan, _kind, segment_call).__call__  # Quicker to call than the object.
"""Takes the fields of a `Call` up to `output`."""
