"""The ways to move codes, which the copying and the dequantizing ops share. `how` is a way's own arguments."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._core import checks as _checks
from .._core.plans import buckets
from . import checks
from . import gradients as sums
from . import index_map as moves
from .index_map import Move


class Way(NamedTuple):
    schema: str  # Of `how`.
    check: Callable[..., None]  # `(op, data, shape, *how)`
    kind: Callable[..., Hashable]  # `(data, *how)`
    move: Callable[..., Move]  # `(shape, *how)`
    adjoint: Callable[..., Tensor] | None  # `(grad, shape, *how)` sums a gradient back.
    fields: Callable[..., dict[str, Any]]  # `(ndim, *how)`, for the workload line.


def _check_interleave(op: str, data: Tensor, shape: Sequence[int], dim: int, repeats: int) -> None:
    checks.not_negative(op, "repeats", (repeats,))
    _checks.dimension(op, "dim", dim, len(shape))


def _check_select(op: str, data: Tensor, shape: Sequence[int], dim: int, index: Tensor) -> None:
    checks.index_vector(op, "index", index, data)
    _checks.dimension(op, "dim", dim, len(shape))


def _check_unfold(op: str, data: Tensor, shape: Sequence[int], dim: int, size: int, step: int) -> None:
    checks.window(op, shape[_checks.dimension(op, "dimension", dim, len(shape))], size, step)


REPEAT = Way(
    "SymInt[] repeats",
    lambda op, data, shape, repeats: checks.repeats(op, repeats, len(shape)),
    lambda data, repeats: (buckets(repeats), min(repeats, default=0) < 0),
    moves.repeat,
    sums.sum_repeated,
    lambda ndim, repeats: {"repeats": tuple(repeats)},
)
INTERLEAVE = Way(
    "int dim, SymInt repeats",
    _check_interleave,
    lambda data, dim, repeats: (dim, buckets([repeats]), repeats < 0),
    moves.interleave,
    sums.sum_interleaved,
    lambda ndim, dim, repeats: {"dim": dim % ndim, "repeats": repeats},
)
SELECT = Way(
    "int dim, Tensor index",
    _check_select,
    lambda data, dim, index: (dim, buckets(index.shape)),
    moves.select,
    lambda grad, shape, dim, index: sums.index_sum(grad, dim, index, shape[dim]),
    lambda ndim, dim, index: {"dim": dim % ndim, "indices": index.numel()},
)
UNFOLD = Way(  # Of packed codes only, as others are a view.
    "int dim, SymInt size, SymInt step",
    _check_unfold,
    lambda data, dim, size, step: (dim, size, step, data.shape[dim]),
    moves.unfold,
    None,
    lambda ndim, dim, size, step: {"dim": dim % ndim, "size": size, "step": step},
)


def checked_index(op: str, move: Move, dim: int, index: Tensor) -> Tensor:
    """The index of `SELECT`, as the kernels read it."""
    checks.index_values(op, index, dim, move.source[dim])
    return (index if index.ndim else index[None]).contiguous()


def save(ctx: Any, tensors: Sequence[Tensor | None], how: Sequence[Any]) -> None:
    indexed = isinstance(how[-1], Tensor)
    ctx.save_for_backward(*tensors, how[-1] if indexed else None)
    ctx.how = how[:-1] if indexed else how


def restore(ctx: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    *tensors, index = ctx.saved_tensors
    return tensors, ctx.how if index is None else (*ctx.how, index)
