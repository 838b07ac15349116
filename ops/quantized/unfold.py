"""`quantized_unfold`. Windows are views as far as they can be, so only packed codes go through an op."""

import operator
from typing import Any

from torch import Tensor

from .._core import checks as _checks
from .._core import sharding
from .._core.guarded import guarded
from .._core.jit_trace import traced_whole
from .._core.op import Arguments
from .._torch_private.symbolic import holds
from . import checks, codes, native
from .copy import own_copy, source_shape
from .formats import FORMATS, WHOLE, block_count, common_divisor
from .qtensor import QTensor, Quantized, as_qtensor

_OP = "quantized_unfold"


@traced_whole
def quantized_unfold(q: Quantized, dimension: int, size: int, step: int) -> Quantized:
    """As `Tensor.unfold`: windows of `size` every `step` along `dimension`, whose elements make a new last dimension.

    The result is `read_only`. It is a view, unless the codes are packed or the windows need smaller blocks.

    Raises:
        IndexError: `dimension` is out of range.
        RuntimeError: `size` is negative or larger than the dimension, or `step` is not positive.

    Example:
        >>> ops.quantized_unfold(ops.quantize(torch.tensor([1.0, 2.0, 7.0]), "int4"), 0, 2, 1).codes()
        tensor([[1, 2],
                [2, 7]], dtype=torch.int8)
    """
    source: QTensor = as_qtensor(_OP, q)
    parts = (source.data, source.scale, source.zero_point, source.padding, source.format, source.block_shape)
    dim, size, step, windows, block, across, within = _windows(_OP, *parts, dimension, size, step)
    packing = FORMATS[source.format].packing
    is_view = packing == 1 and within in (WHOLE, block)

    def unfolded(part: Tensor) -> Tensor:
        if within == WHOLE:
            part = (part if across == WHOLE else part.narrow(dim, 0, block_count(windows, across))).unsqueeze(-1)
        elif across == WHOLE:  # The windows are empty. The sum keeps them in autograd's graph.
            return part.float().sum(dim, keepdim=True).to(part.dtype).unsqueeze(-1)[..., :0]
        else:
            if within != block:
                part = sharding.repeat_interleave(part, block // within, dim)
            part = sharding.unfold(part, dim, block_count(size, within), max(step // within, 1)).narrow(dim, 0, windows)
        return own_copy(part) if packing > 1 else part

    # Codes that followed a write to `q` without their scales, or scales without their codes, would be other values.
    if packing > 1:
        data = codes.unfold(source.data, packing, source.padding, dim, size, step)
    else:
        data = sharding.unfold(source.data if is_view else own_copy(source.data), dim, size, step)
    blocks = [*map(operator.index, source.block_shape), within]
    blocks[dim] = across
    zero_point = None if source.zero_point is None else unfolded(source.zero_point)
    padding = -size % packing if packing > 1 else 0
    fields = (source.format, tuple(blocks), padding, source.is_centred)
    result: Any = QTensor(data, unfolded(source.scale), zero_point, *fields, read_only=True)
    return result if source is q else native.restore(_OP, result, q)


def _declare(args: Arguments) -> tuple[int, ...]:
    """The arguments as ints, the number of windows, and the source's block with those across and within windows."""
    shape = source_shape(_OP, args)
    dim = _checks.dimension(_OP, "dimension", args.dimension, len(shape))
    size = args.size
    step = args.step
    checks.window(_OP, shape[dim], size, step)
    windows = (shape[dim] - size) // step + 1
    block = args.block_shape[dim]
    if block == WHOLE or holds(args.scale.size(dim) == 1):
        blocks = (WHOLE, WHOLE)
    elif size == 0:
        blocks = (WHOLE, 1)
    elif size <= step and block % step == 0:  # No window crosses into the next block.
        blocks = (block // operator.index(step), WHOLE)
    else:  # Each window must start a block.
        blocks = (1, block if windows == 1 else common_divisor(block, step))
    return dim, size, step, windows, block, *blocks


_windows = guarded(
    "(str op, Tensor data, Tensor scale, Tensor? zero_point, SymInt padding, str format, int[] block_shape, "
    "int dimension, SymInt size, SymInt step)",
    _declare,
)
