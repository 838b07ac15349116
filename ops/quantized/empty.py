"""`empty_quantized`."""

from collections.abc import Sequence
from typing import Any

from .._core.guarded import guarded
from .._core.jit_trace import traced_whole
from .._core.op import Arguments
from . import checks, native
from .copy import own_copy, source_shape
from .formats import FORMATS, WHOLE, padding_of, stored_shape
from .qtensor import QTensor, Quantized, as_qtensor

_OP = "empty_quantized"


@traced_whole
def empty_quantized(size: Sequence[int], qtensor: Quantized) -> Quantized:
    """Uninitialised codes of shape `size`, with the format and blocks of `qtensor`, and a copy of its scales.

    The number of dimensions may change by trailing ones that have a block of -1.

    Raises:
        RuntimeError: The scales do not fit `size`.

    Example:
        >>> ops.empty_quantized((4, 9), ops.quantize(torch.ones(4, 2), block_shape=(1, -1)))
        QTensor(format='int8', shape=(4, 9), block_shape=(1, -1), device='cpu')
    """
    q = as_qtensor(_OP, qtensor, "qtensor")
    shape, counts, blocks, padding = _layout(
        _OP, q.data, q.scale, q.zero_point, q.padding, q.format, q.block_shape, size
    )
    scale = own_copy(q.scale.reshape(counts))
    zero_point = None if q.zero_point is None else own_copy(q.zero_point.reshape(counts))
    result: Any = QTensor(q.data.new_empty(shape), scale, zero_point, q.format, blocks, padding, q.is_centred)
    return result if q is qtensor else native.restore(_OP, result, qtensor)


def _declare(args: Arguments) -> tuple[Any, ...]:
    """The shapes of the result's data and scales, its blocks and its padding."""
    source_shape(_OP, args)
    size = args.size
    packing = FORMATS[args.format].packing
    checks.not_negative(_OP, "size", size)
    checks.countable(_OP, size)
    checks.packable(_OP, len(size), packing)
    counts = tuple(args.scale.shape)
    blocks = tuple(args.block_shape)
    if all(block == WHOLE for block in blocks[len(size) :]):
        counts = (*counts, *[1] * len(size))[: len(size)]
        blocks = (*blocks, *[WHOLE] * len(size))[: len(size)]
    checks.blocks(_OP, blocks, len(size))
    checks.block_counts(_OP, "scale", counts, size, blocks)
    return stored_shape(size, packing), counts, blocks, padding_of(size, packing)


_layout = guarded(
    "(str op, Tensor data, Tensor scale, Tensor? zero_point, SymInt padding, str format, int[] block_shape, "
    "SymInt[] size)",
    _declare,
)
