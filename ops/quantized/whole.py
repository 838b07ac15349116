"""Repeats as a whole. In plain eager mode, the checks and the copies of the codes and scales are in one plan."""

import math
import operator
from typing import Any

from torch import Tensor

from .._core.backends import backend_for, load
from .._core.checks import may_size_by_values
from .._core.plans import Plan, Plans, buckets
from . import blocks, copy
from .arguments import Operand, interleaving, operand, repeat_counts
from .formats import code_shape, scale_shape
from .parts import own_copy
from .qtensor import QTensor

_SMALL = 1 << 16  # Bytes of a result whose time goes to Python.


def _quickly(data: Tensor, scale: Tensor, zero_point: Any, format: str, blocks: Any, padding: int) -> Any:
    """A frozen dataclass's own `__init__` takes three times as long."""
    fields = vars(q := object.__new__(QTensor))
    fields["data"], fields["scale"], fields["zero_point"] = data, scale, zero_point
    fields["format"], fields["block_shape"] = format, blocks
    fields["padding"] = padding
    return q


def repeat_op_by_op(q: Any, repeats: tuple[Any, ...]) -> Any:
    source = operand("quantized_repeat", q)
    counts = repeat_counts(source.op, repeats, len(source.shape))
    data, new = copy.repeat(*source.codes, counts), len(counts) - len(source.shape)
    length = source.shape[-1] * counts[-1] if source.shape else 1
    return source.result(data, blocks.repeat(source.scales, source.shape, counts), length, new)


def _op_by_op(*args: Any) -> Any:
    return repeat_op_by_op(QTensor(*args[:6]), args[6:])


def _kind(
    data: Tensor, scale: Tensor, zero_point: Any, format: str, block_shape: Any, padding: int, *counts: int
) -> Any:
    return format, block_shape, padding, min(counts) < 0, buckets((*data.shape, *counts))


def _has_odd_blocks(source: Operand) -> bool:
    """The bucket of a size does not tell whether it is one block, unless that is a power of two."""
    return any(block > 0 and block.bit_count() > 1 for block in source.scales.block_shape)


def _small_copier(part: Tensor, copies: int) -> Any:
    """The CPU's `copy_runs`, if the result is small and nobody watches for the op."""
    is_plain = backend_for(part.device) == "cpu" and not copy.repeat.is_watched((part,))
    return is_plain and 0 < part.nbytes * copies <= _SMALL and load(__package__, "cpu").copy_runs


def _plan_part(part: Tensor, packing: int, padding: int, counts: tuple[int, ...]) -> Plan:
    """That of `copy.repeat`. A small repeat along one dimension only copies runs."""
    run_op, grows = copy.repeat.eager_plan(part, packing, padding, counts), [count != 1 for count in counts]
    if sum(grows) != 1 or (padding and grows[-1]) or not (copy_runs := _small_copier(part, math.prod(counts))):
        return run_op
    dim = grows.index(True)

    def run(part: Tensor, packing: int, padding: int, counts: tuple[int, ...]) -> Tensor:
        if not part.is_contiguous():
            return run_op(part, packing, padding, counts)
        sizes = [*part.shape]
        sizes[dim] *= counts[dim]
        return copy_runs(part, math.prod(sizes[:dim]), counts[dim], sizes)

    return run


def _plan(*args: Any) -> Plan:
    source, counts = operand("quantized_repeat", QTensor(*args[:6])), args[6:]
    repeat_counts(source.op, counts, len(source.shape))
    if not counts or len(counts) > len(source.shape) or set(map(type, counts)) != {int} or _has_odd_blocks(source):
        return _op_by_op
    (scale, zero_point, old_blocks), packing = source.scales, source.packing
    (_, _, new_blocks), is_tiled = blocks.before_repeat(source.scales, old_blocks, counts)  # As for whole blocks.
    units = [block if tiled else 1 for block, tiled in zip(old_blocks, is_tiled, strict=True)]
    tiles_alike = tuple(map(pow, counts, is_tiled)) == counts  # The kind tells which counts are 1.
    has_blocks, copy_codes = max(units) > 1, _plan_part(*source.codes, counts)
    copy_scale, copy_zero_point = (
        part is not None and any(is_tiled) and _plan_part(part, 1, 0, tuple(map(pow, counts, is_tiled)))
        for part in (scale, zero_point)
    )

    def run(data: Tensor, scale: Tensor, zero_point: Any, format: str, _: Any, padding: int, *counts: int) -> QTensor:
        shape = data.shape if packing == 1 else code_shape(data, packing, padding)
        expected, tiles = scale_shape(shape, old_blocks), counts if tiles_alike else tuple(map(pow, counts, is_tiled))
        fits = scale.shape == expected and (zero_point is None or zero_point.shape == expected)
        if not fits or (has_blocks and any(map(operator.mod, shape, units))):  # Each copy must start a block.
            return _op_by_op(data, scale, zero_point, format, old_blocks, padding, *counts)
        scale = copy_scale(scale, 1, 0, tiles) if copy_scale else own_copy(scale)
        if zero_point is not None:
            zero_point = copy_zero_point(zero_point, 1, 0, tiles) if copy_zero_point else own_copy(zero_point)
        data = copy_codes(data, packing, padding, counts)
        return _quickly(data, scale, zero_point, format, new_blocks, -shape[-1] * counts[-1] % packing)

    return run


repeat = Plans(_plan, _kind, _op_by_op)
"""Takes the fields of a `QTensor`, and then the counts."""


def interleave_op_by_op(q: Any, repeats: Any, dim: Any, output_size: Any) -> Any:
    source = operand("quantized_repeat_interleave", q)
    dim = source.dimension("dim", dim)
    counts = interleaving(source, repeats, dim, output_size)
    if isinstance(counts, Tensor):
        if output_size is None and source.packing > 1 and dim == len(source.shape) - 1:
            may_size_by_values(source.op, counts, "the length that the packed rows have now")
        return select(source, dim, counts)
    data = copy.repeat_interleave(*source.codes, dim, counts)
    length = source.length_after(dim, source.shape[dim] * counts)
    return source.result(data, blocks.interleave(source.scales, dim, counts), length)


def select(source: Operand, dim: int, index: Tensor) -> Any:
    data = copy.index_select(*source.codes, dim, index)
    return source.result(data, blocks.select(source.scales, dim, index), source.length_after(dim, index.numel()))


def _interleave_op_by_op(*args: Any) -> Any:
    return interleave_op_by_op(QTensor(*args[:6]), args[6], args[7], None)


def _plan_interleave(*args: Any) -> Plan:
    source, repeats, dim = operand("quantized_repeat_interleave", QTensor(*args[:6])), args[6], args[7]
    if repeats < 1 or _has_odd_blocks(source):
        return _interleave_op_by_op
    dim, packing, old_blocks = source.dimension("dim", dim), source.packing, source.scales.block_shape
    interleaving(source, repeats, dim, None)
    copy_codes = copy.repeat_interleave.eager_plan(*source.codes, dim, repeats)
    new_blocks = blocks.interleaved_blocks(source.scales, dim, repeats).block_shape
    factor = repeats if dim == len(source.shape) - 1 else 1
    copy_runs: Any = 1 in (packing, factor) and _small_copier(source.data, repeats)

    def run(data: Tensor, scale: Tensor, zero_point: Any, format: str, _: Any, padding: int, *how: int) -> QTensor:
        shape = data.shape if packing == 1 else code_shape(data, packing, padding)
        expected = scale_shape(shape, old_blocks)
        if scale.shape != expected or (zero_point is not None and zero_point.shape != expected):
            return _interleave_op_by_op(data, scale, zero_point, format, old_blocks, padding, *how)
        if copy_runs and data.is_contiguous():
            sizes = [*data.shape]
            runs, sizes[dim] = math.prod(sizes[: dim + 1]), sizes[dim] * repeats
            data = copy_runs(data, runs, repeats, sizes)
        else:
            data = copy_codes(data, packing, padding, dim, repeats)
        zero_point = None if zero_point is None else own_copy(zero_point)
        return _quickly(data, own_copy(scale), zero_point, format, new_blocks, -shape[-1] * factor % packing)

    return run


interleave = Plans(_plan_interleave, lambda *args: (args[3:], buckets(args[0].shape)), _interleave_op_by_op)
"""Takes the fields of a `QTensor`, and then an int of repeats and an int of a dimension."""
