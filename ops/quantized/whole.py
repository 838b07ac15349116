"""`quantized_repeat` as a whole. In plain eager mode, the copies of the codes and of the scales are in one plan."""

import operator
from typing import Any

from torch import Tensor

from .._core.plans import Plan, Plans, buckets
from . import blocks, copy
from .arguments import operand, repeat_counts
from .formats import code_shape, scale_shape
from .qtensor import QTensor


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


def _plan(*args: Any) -> Plan:
    source, counts = operand("quantized_repeat", QTensor(*args[:6])), args[6:]
    repeat_counts(source.op, counts, len(source.shape))
    if not counts or len(counts) > len(source.shape) or set(map(type, counts)) != {int}:
        return _op_by_op
    if any(block > 0 and block.bit_count() > 1 for block in source.scales.block_shape):
        return _op_by_op  # The bucket of a size does not tell whether it is one such block.
    (scale, zero_point, old_blocks), packing = source.scales, source.packing
    (_, _, new_blocks), is_tiled = blocks.before_repeat(source.scales, old_blocks, counts)  # As for whole blocks.
    units = [block if tiled else 1 for block, tiled in zip(old_blocks, is_tiled, strict=True)]
    tiles_alike = tuple(map(pow, counts, is_tiled)) == counts  # The kind tells which counts are 1.
    layout = {"format": source.format, "block_shape": new_blocks}
    has_blocks, copy_codes = max(units) > 1, copy.repeat.eager_plan(*source.codes, counts)
    copy_scale, copy_zero_point = (
        part is not None and any(is_tiled) and copy.repeat.eager_plan(part, 1, 0, tuple(map(pow, counts, is_tiled)))
        for part in (scale, zero_point)
    )

    def run(data: Tensor, scale: Tensor, zero_point: Any, format: str, _: Any, padding: int, *counts: int) -> QTensor:
        shape = data.shape if packing == 1 else code_shape(data, packing, padding)
        expected, tiles = scale_shape(shape, old_blocks), counts if tiles_alike else tuple(map(pow, counts, is_tiled))
        fits = scale.shape == expected and (zero_point is None or zero_point.shape == expected)
        if not fits or (has_blocks and any(map(operator.mod, shape, units))):  # Each copy must start a block.
            return _op_by_op(data, scale, zero_point, format, old_blocks, padding, *counts)
        scale = copy_scale(scale, 1, 0, tiles) if copy_scale else scale.contiguous()
        if zero_point is not None:
            zero_point = copy_zero_point(zero_point, 1, 0, tiles) if copy_zero_point else zero_point.contiguous()
        data = copy_codes(data, packing, padding, counts)
        result, padding = object.__new__(QTensor), -shape[-1] * counts[-1] % packing  # A frozen `__init__` is slow.
        vars(result).update(data=data, scale=scale, zero_point=zero_point, _padding=padding, **layout)
        return result

    return run


repeat = Plans(_plan, _kind, _op_by_op)
"""Takes the fields of a `QTensor`, and then the counts."""
