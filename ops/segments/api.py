"""The public segment functions."""

from typing import Any

from torch import Tensor

from .._core.jit_trace import traced_whole
from ..routing.route import Route
from . import arguments, whole
from . import reduce as _reduce
from .backends.offsets import MOST_ROWS
from .bounds import segment_offsets

_NO_MORE = (None,) * 4


def _call(route: Route | None, *args: Any) -> Tensor:
    return whole.call(*args) if route is None else whole.segment_call(*args, route)


def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: complex | None = None,
    num_segments: int | None = None,
    route: Route | None = None,
    empty: complex | None = None,
) -> Tensor:
    """Reduces each segment's rows along `axis`. A drop-in for `torch.segment_reduce`.

    Args:
        data: `[*batch, rows, *features]`.
        reduce: `sum`, `mean`, `prod`, `max` (or `amax`), `min` (or `amin`).
        lengths: `[segments]` or `[*batch, segments]`. They sum to `rows`.
        indices: `[rows]` or `[*batch, rows]`: each row's segment, sorted.
        offsets: `[segments + 1]` or `[*batch, segments + 1]`. They win over `lengths`, and need not cover every row.
        axis: The dimension of the rows.
        unsafe: Lets `lengths` sum to fewer rows. On a GPU it also skips the check of the bounds' values, and its sync.
        initial: Joins every segment, and is the result of an empty one.
        num_segments: With `indices`, the number of segments. The default is the last index plus one.
        route: What `ops.route` makes of the rows' ids, in any order. It is given alone, and never costs a sync.
        empty: The result of an empty segment. It touches no other, and wins over `initial`.

    Returns:
        `[*batch, segments, *features]`, in the dtype of `data`.

    Raises:
        RuntimeError: The bounds, shapes, dtypes or devices do not fit.
        IndexError: `axis` or an index is out of range.
        TypeError: An argument has the wrong Python type.

    Example:
        >>> ops.segment_reduce(torch.tensor([1.0, 2.0, 3.0, 4.0]), "mean", lengths=torch.tensor([3, 1]))
        tensor([2., 4.])
        >>> route = ops.route(torch.tensor([2, 0, 2, -1]), 3)
        >>> ops.segment_reduce(torch.tensor([1.0, 2.0, 3.0, 4.0]), "max", route=route, empty=0)
        tensor([2., 0., 3.])
    """
    args = ("segment_reduce", data, lengths, offsets, indices, axis, unsafe, num_segments, reduce, initial, None, None)
    return whole.call(*args) if route is None and empty is None else whole.segment_call(*args, route, empty)


def segment_reduce_backward(
    grad: Tensor,
    output: Tensor,
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: complex | None = None,
) -> Tensor:
    """The gradient of `segment_reduce` for `data`. A drop-in for `torch.ops.aten._segment_reduce_backward`.

    `output` is the forward's result, and `grad` has its shape and dtype. The other arguments and the errors are those
    of `segment_reduce` with `unsafe=True`. Ties of a maximum or minimum share the gradient equally.

    Example:
        >>> data, lengths = torch.tensor([5.0, 1.0, 5.0, 2.0]), torch.tensor([3, 1])
        >>> output = ops.segment_reduce(data, "max", lengths=lengths)
        >>> ops.segment_reduce_backward(torch.ones(2), output, data, "max", lengths=lengths)
        tensor([0.5000, 0.0000, 0.5000, 1.0000])
    """
    op = "segment_reduce_backward"
    return whole.call(op, data, lengths, offsets, None, axis, True, None, reduce, initial, grad, output)


@traced_whole
def segment_expand(
    values: Tensor,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    size: int | None = None,
    route: Route | None = None,
) -> Tensor:
    """Gives each row its segment's value, and 0 to rows in no segment: the adjoint of the sum.

    `values` is `[*batch, segments, *features]` and the result is `[*batch, size, *features]`. By default `size` is the
    number of ids or else the last segment's end, which costs a sync on a GPU. The bounds must fit a given `size` as
    they fit the rows of `segment_reduce`, whose other arguments and errors it has too.

    Example:
        >>> ops.segment_expand(torch.tensor([7.0, 8.0]), offsets=torch.tensor([0, 2, 3]), size=4)
        tensor([7., 7., 8., 0.])
    """
    op = "segment_expand"
    axis, size = arguments.axis_of(op, "values", values, axis), arguments.count(op, "size", size, MOST_ROWS)
    if route is not None:
        routed = arguments.routed(op, route, values, (lengths, offsets, indices), None, unsafe)
        return _reduce.segment_expand(values, routed, axis, routed.order.numel() if size is None else size, False)
    if size is None and isinstance(indices, Tensor) and indices.ndim > 0:
        size = indices.size(-1)
    segments = None if indices is None else values.size(axis)
    bounds = arguments.bounds(op, values, axis, (lengths, offsets, indices), size, segments, unsafe)
    return _reduce.segment_expand(values, segment_offsets(*bounds), axis, size, False)


def segment_softmax(
    data: Tensor,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    num_segments: int | None = None,
    route: Route | None = None,
) -> Tensor:
    """`torch.softmax` over each segment's rows, in the shape of `data`. Rows in no segment get 0.

    The arguments and the errors are those of `segment_reduce`, for floating-point data.

    Example:
        >>> ops.segment_softmax(torch.tensor([1.0, 1.0, 9.0]), indices=torch.tensor([0, 0, 1]))
        tensor([0.5000, 0.5000, 1.0000])
    """
    return _call(route, "segment_softmax", data, lengths, offsets, indices, axis, unsafe, num_segments, *_NO_MORE)


def segment_log_softmax(
    data: Tensor,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    num_segments: int | None = None,
    route: Route | None = None,
) -> Tensor:
    """`torch.log_softmax` over each segment's rows. Rows in no segment get −inf.

    It takes and raises what `segment_softmax` does.

    Example:
        >>> ops.segment_log_softmax(torch.tensor([1.0, 1.0, 9.0]), offsets=torch.tensor([0, 2]))
        tensor([-0.6931, -0.6931,    -inf])
    """
    return _call(route, "segment_log_softmax", data, lengths, offsets, indices, axis, unsafe, num_segments, *_NO_MORE)


def segment_logsumexp(
    data: Tensor,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    num_segments: int | None = None,
    route: Route | None = None,
) -> Tensor:
    """`torch.logsumexp` over each segment's rows: `[*batch, segments, *features]`. An empty segment gives −inf.

    The arguments and the errors are those of `segment_reduce`, for floating-point data.

    Example:
        >>> ops.segment_logsumexp(torch.tensor([0.0, 0.0, 9.0]), lengths=torch.tensor([2, 1, 0]))
        tensor([0.6931, 9.0000,   -inf])
    """
    return _call(route, "segment_logsumexp", data, lengths, offsets, indices, axis, unsafe, num_segments, *_NO_MORE)
