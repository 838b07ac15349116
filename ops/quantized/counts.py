"""Turns a tensor of repeats into the index of the slices that make the result.

It is an op of its own, as only its values tell the sizes that the next op's plan is made for.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune.gpus import on_host

from .._core import checks as _checks
from .._core.batching import by_loop
from .._core.guarded import guarded
from .._core.op import Arguments, Result, define
from .._core.steps import step
from .._torch_private.tensors import assert_on_device
from . import checks
from .copy import source_shape
from .qtensor import QTensor


def index_of_counts(op: str, q: QTensor, repeats: Tensor, dim: Any, output_size: Any) -> tuple[int, Tensor]:
    """`dim` as a plain int that is not negative, and the index along it."""
    parts = (q.data, q.scale, q.zero_point, q.padding, q.format, q.block_shape)
    dim, size = _check_counts(op, *parts, repeats, dim, output_size)
    return dim, _interleave_index(repeats.expand(size), output_size, op)


def _declare_counts(args: Arguments) -> tuple[int, int]:
    op = args.op
    shape = source_shape(op, args)
    dim = _checks.dimension(op, "dim", args.dim, len(shape))
    if args.output_size is not None:
        checks.not_negative(op, "output_size", (args.output_size,))
    checks.index_vector(op, "repeats", args.repeats, args.data)
    given = args.repeats.numel()
    if given != shape[dim] and given != 1:
        raise RuntimeError(f"{op}: repeats has {given} counts, expected 1 or the size of dim {dim}, {shape[dim]}")
    return dim, shape[dim]


_check_counts = guarded(
    "(str op, Tensor data, Tensor scale, Tensor? zero_point, SymInt padding, str format, int[] block_shape, "
    "Tensor repeats, int dim, SymInt? output_size)",
    _declare_counts,
)


def _needs_size(op: str, where: str) -> RuntimeError:
    return RuntimeError(f"{op}: {where}, a tensor of repeats needs output_size")


class _Call(NamedTuple):
    args: Arguments

    @property
    def results(self) -> Result:
        if self.args.output_size is not None:
            return Result((self.args.output_size,), torch.int64)
        if self.args.repeats.device.type == "meta":
            raise _needs_size(self.args.op, "on the meta device")
        return Result((torch.library.get_ctx().new_dynamic_size(),), torch.int64)  # type: ignore[arg-type]


def _index(repeats: Tensor, output_size: int | None, op: str, may_read: bool) -> Tensor:
    """Each position `repeats` times. torch's own op writes out of bounds before it notices a negative count."""
    ends = repeats.cumsum(0, dtype=torch.int64)
    if len(repeats):
        least = torch.minimum(repeats, ends).min()  # A sum that overflows turns negative on the way.
        total = ends[-1]
    else:
        least, total = ends.new_zeros(2)
    if output_size is not None and not may_read:
        message = f"{op}: repeats must not be negative, and must sum to output_size"
        assert_on_device((least >= 0) & (total == output_size), message)
        return torch.searchsorted(ends, torch.arange(output_size, device=ends.device), right=True)
    lowest, size = torch.stack([least, total]).tolist()
    if lowest < 0:
        checks.not_negative(op, "repeats", (int(repeats.min()),))
        raise RuntimeError(f"{op}: the sum of repeats overflows, expected less than 2**63")
    if output_size not in (None, size):
        raise RuntimeError(f"{op}: output_size is {output_size}, expected the sum of repeats, {size}")
    return torch.repeat_interleave(repeats.long(), output_size=size)


def _vmap(info: Any, dims: Arguments, args: Arguments) -> tuple[Any, Any]:
    if args.output_size is None:
        raise _needs_size(args.op, "under vmap")
    return by_loop(_interleave_index, info, dims, args)


_interleave_index = define(
    "quantized_interleave_index(Tensor repeats, SymInt? output_size, str op) -> Tensor",
    declare=_Call,
    plan=lambda args, _: step(_index, args.repeats, args.output_size, args.op, on_host(args.repeats)),
    vmap=_vmap,
    sharding="GATHERED",
)
