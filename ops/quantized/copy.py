"""The `torch.ops.fanout` ops behind the quantized functions.

A copying op moves one plain tensor, be it codes, scales or zero points. No schema holds a shape, so a shard of a
tensor takes the same arguments as the whole: the length of a packed row is told by `packing`, the codes in a byte, and
`padding`, the empty places at its end.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import autotune

from .._core import checks as _checks
from .._core.backends import Backends
from .._core.define import Op, define
from .._core.dtypes import wide
from . import checks, moves, recording
from .derivatives import block_sum, index_sum, sum_interleaved, sum_repeated
from .formats import stored_shape
from .moves import Move

backends = Backends(__package__)


# The ways to move. Each checks its arguments against a shape, and has an adjoint that sums a gradient back.


def _repeat(op: str, shape: tuple[int, ...], repeats: Sequence[int]) -> Move:
    checks.repeats(op, repeats, len(shape))
    return moves.repeat(shape, repeats)


def _interleave(op: str, shape: tuple[int, ...], dim: int, repeats: int) -> Move:
    checks.not_negative(op, "repeats", (repeats,))
    return moves.interleave(shape, _checks.dimension(op, "dim", dim, len(shape)), repeats)


def _select(op: str, shape: tuple[int, ...], dim: int, indices: int) -> Move:
    return moves.select(shape, _checks.dimension(op, "dim", dim, len(shape)), indices)


def _unfold(op: str, shape: tuple[int, ...], dim: int, size: int, step: int) -> Move:
    dim = _checks.dimension(op, "dimension", dim, len(shape))
    checks.window(op, shape[dim], size, step)
    return moves.unfold(shape, dim, size, step)


def _sum_selected(grad: Tensor, shape: Sequence[int], dim: int, index: Tensor) -> Tensor:
    return index_sum(grad, dim, index, shape[dim])


def _sizes(op: str, data: Tensor, how: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments of a move as its plan takes them: an index counts by its length alone."""
    if isinstance(how[-1], Tensor):
        checks.index_vector(op, "index", how[-1], data)
        return how[0], how[-1].numel()
    return (tuple(how[0]),) if len(how) == 1 else tuple(how)


@functools.lru_cache(maxsize=512)
def _real_plan(plan: Callable[..., Move], op: str, shape: tuple[int, ...], sizes: tuple[Any, ...]) -> Move:
    move = plan(op, shape, *sizes)
    checks.countable(op, move.result)
    return move


def _checked_index(op: str, move: Move, how: Sequence[Any]) -> Tensor | None:
    """The index among the arguments of a move, if it has one, as the kernels read it."""
    if not isinstance(how[-1], Tensor):
        return None
    dim, index = how
    checks.index_values(op, index, dim, move.source[dim])
    return (index if index.ndim else index[None]).contiguous()


def _save(ctx: Any, tensors: Sequence[Tensor | None], how: Sequence[Any]) -> None:
    indexed = isinstance(how[-1], Tensor)
    ctx.save_for_backward(*tensors, how[-1] if indexed else None)
    ctx.how = how[:-1] if indexed else how


def _restore(ctx: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    *tensors, index = ctx.saved_tensors
    return tensors, ctx.how if index is None else (*ctx.how, index)


# Copies


def _define_copy(name: str, arguments: str, plan: Callable[..., Move], adjoint: Callable[..., Tensor] | None) -> Op:
    def fake(data: Tensor, packing: int, padding: int, *how: Any) -> Tensor:
        move = plan(name, checks.packed_shape(name, data, packing, padding), *_sizes(name, data, how))
        return data.new_empty(stored_shape(move.result, packing))

    def run(data: Tensor, packing: int, padding: int, *how: Any) -> Tensor:
        move = _real_plan(plan, name, checks.packed_shape(name, data, packing, padding), _sizes(name, data, how))
        index = _checked_index(name, move, how)
        if 0 in move.result:
            return data.new_empty(stored_shape(move.result, packing))
        if autotune.is_recording():
            recording.copy(name, data, packing, move, how)
        if packing == 1:
            return backends(data).copy(data, move, index)
        if of_bytes := moves.of_whole_bytes(move, packing):
            return backends(data).copy(data, of_bytes, index)
        return backends(data).copy_packed(data, move, index, packing)

    def save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.shape = inputs[0].shape
        _save(ctx, (), inputs[3:])

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor]:
        assert adjoint is not None
        return (adjoint(grad.to(wide(grad.dtype)), ctx.shape, *_restore(ctx)[1]).to(grad.dtype),)

    schema = f"{name}(Tensor data, int packing, SymInt padding, {arguments}) -> Tensor"
    return define(schema, run, fake=fake, save=save, backward=backward if adjoint else None)


repeat = _define_copy("quantized_repeat", "SymInt[] repeats", _repeat, sum_repeated)
repeat_interleave = _define_copy("quantized_repeat_interleave", "int dim, SymInt repeats", _interleave, sum_interleaved)
index_select = _define_copy("quantized_index_select", "int dim, Tensor index", _select, _sum_selected)
unfold = _define_copy("quantized_unfold", "int dim, SymInt size, SymInt step", _unfold, None)  # Packed codes only.


def _joined(parts: Sequence[Tensor], packing: int, paddings: Sequence[int], dim: int) -> tuple[list[int], list[int]]:
    """The shape of the codes together, and the length of each part's rows."""
    op = "quantized_cat"
    if not parts or len(paddings) != len(parts):
        raise RuntimeError(f"{op}: got {len(parts)} parts and {len(paddings)} paddings, expected as many and not 0")
    for number, part in enumerate(parts):
        _checks.tensor(op, f"qs[{number}]", part, (parts[0].dtype,))
        _checks.same_device(op, f"qs[{number}]", part, "the codes", parts[0])
    shapes = [checks.packed_shape(op, part, packing, padding) for part, padding in zip(parts, paddings, strict=True)]
    dim = _checks.dimension(op, "dim", dim, len(shapes[0]))
    return list(checks.joined_shape(op, shapes, dim)), [shape[-1] for shape in shapes]


def _fake_cat(parts: Sequence[Tensor], packing: int, paddings: Sequence[int], dim: int) -> Tensor:
    return parts[0].new_empty(stored_shape(_joined(parts, packing, paddings, dim)[0], packing))


def _cat(parts: Sequence[Tensor], packing: int, paddings: Sequence[int], dim: int) -> Tensor:
    shape, lengths = _joined(parts, packing, paddings, dim)
    dim %= len(shape)
    if 0 in shape:
        return parts[0].new_empty(stored_shape(shape, packing))
    if packing == 1 or dim < len(shape) - 1 or not any(paddings[:-1]):
        return backends(parts[0]).cat(parts, dim, stored_shape(shape, packing))
    if autotune.is_recording():
        recording.cat(packing, shape, lengths)
    return backends(parts[0]).cat_packed(parts[0], parts, lengths, packing)


def _vmap_cat(
    info: Any, dims: Sequence[Any], parts: Sequence[Tensor], packing: int, paddings: Sequence[int], dim: int
) -> tuple[Tensor, int]:
    batched = [
        part.expand(info.batch_size, *part.shape) if batch is None else part.movedim(batch, 0)
        for part, batch in zip(parts, dims[0], strict=True)
    ]
    return cat(batched, packing, paddings, dim + (dim >= 0)), 0


cat = define(
    "quantized_cat(Tensor[] parts, int packing, SymInt[] paddings, int dim) -> Tensor",
    _cat,
    fake=_fake_cat,
    vmap=_vmap_cat,
)


# Dequantization


def _define_dequantize(name: str, arguments: str, plan: Callable[..., Move], adjoint: Callable[..., Tensor]) -> Op:
    def checked(data: Tensor, *args: Any) -> tuple[tuple[int, ...], tuple[Any, ...]]:
        layout, block_shape, dtype, how = args[:4], args[4], args[5], args[6:]
        checks.result_dtype(name, dtype)
        return checks.layout(name, data, *layout, tuple(block_shape)), _sizes(name, data, how)

    def fake(data: Tensor, *args: Any) -> Tensor:
        shape, sizes = checked(data, *args)
        return data.new_empty(plan(name, shape, *sizes).result, dtype=args[5])

    def run(data: Tensor, *args: Any) -> Tensor:
        move = _real_plan(plan, name, *checked(data, *args))
        scale, zero_point, _, format, block_shape, dtype, *how = args
        index = _checked_index(name, move, how)
        if 0 in move.result:
            return data.new_empty(move.result, dtype=dtype)
        if autotune.is_recording():
            recording.dequantize(name, scale, zero_point, format, block_shape, dtype, move, how)
        known = checks.known_format(name, format)
        return backends(data).dequantize(data, scale, zero_point, known, tuple(block_shape), move, index, dtype)

    def save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.layout = inputs[3:6]
        _save(ctx, inputs[:3], inputs[7:])

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (data, scale, zero_point), how = _restore(ctx)
        padding, format, block_shape = ctx.layout
        dtype = wide(scale.dtype)
        shape = checks.packed_shape(name, data, checks.known_format(name, format).packing, padding)
        grad = adjoint(grad.to(dtype), shape, *how)
        scale_grad = zero_point_grad = None
        if ctx.needs_input_grad[1]:
            ones = torch.ones_like(scale, dtype=dtype)
            centred = dequantize_repeat(data, ones, zero_point, *ctx.layout, dtype, [1] * data.ndim)
            scale_grad = block_sum(grad * centred, block_shape).to(scale.dtype)
        if zero_point is not None and ctx.needs_input_grad[2]:
            zero_point_grad = (block_sum(grad, block_shape) * -scale).to(zero_point.dtype)
        return None, scale_grad, zero_point_grad

    layout = "Tensor data, Tensor scale, Tensor? zero_point, SymInt padding, str format, int[] block_shape"
    schema = f"{name}({layout}, ScalarType dtype, {arguments}) -> Tensor"
    return define(schema, run, fake=fake, save=save, backward=backward)


dequantize_repeat = _define_dequantize("dequantize_repeat", "SymInt[] repeats", _repeat, sum_repeated)
dequantize_repeat_interleave = _define_dequantize(
    "dequantize_repeat_interleave", "int dim, SymInt repeats", _interleave, sum_interleaved
)
dequantize_index_select = _define_dequantize("dequantize_index_select", "int dim, Tensor index", _select, _sum_selected)
