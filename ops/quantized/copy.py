"""The ops that copy codes.

Each moves one plain tensor, be it codes, scales or zero points. No schema holds a shape, so a shard of a tensor takes
the same arguments as the whole: the length of a packed row is told by `packing`, the codes in a byte, and `padding`,
the empty places at its end.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from autotune import Bucket, is_worth_tuning, size_bucket

from .._core import checks as _checks
from .._core.backends import backend
from .._core.define import Op
from .._core.dtypes import wide
from .._core.plans import Plan, buckets
from . import checks, ways
from . import index_map as moves
from .formats import stored_shape
from .index_map import Move

_FORMATS = {1: "int8", 2: "uint4", 4: "uint2"}  # In a workload line, a copy is one of codes of the same width.


def _define(name: str, way: ways.Way) -> Op:
    def check(data: Tensor, packing: int, padding: int, *how: Any) -> Move:
        way.check(name, data, shape := checks.packed_shape(name, data, packing, padding), *how)
        return way.move(shape, *how)

    def kind(data: Tensor, packing: int, padding: int, *how: Any) -> Any:
        return packing, padding, buckets(data.shape), way.kind(data, *how)

    def plan(data: Tensor, packing: int, *rest: Any) -> Plan:
        facts = (check(data, packing, *rest), 8 * data.itemsize // packing, data.device)
        chosen, bucket = backend(__package__, data.device), moves.bucket(*facts)
        copy_packed: Any = packing > 1 and chosen.bind_copy_packed(moves.bucket(*facts, packing=packing))
        copy, may_overflow = chosen.bind_copy(bucket), bucket.sizes["bytes"] >= 2**50

        def run(data: Tensor, packing: int, padding: int, *how: Any) -> Tensor:
            move = way.move(data.shape if packing == 1 else checks.packed_shape(name, data, packing, padding), *how)
            index = ways.checked_index(name, move, *how) if way is ways.SELECT else None
            if may_overflow:
                checks.countable(name, move.result)
            if 0 in move.result:
                return data.new_empty(stored_shape(move.result, packing))
            of_bytes = move if packing == 1 else moves.of_whole_bytes(move, packing)
            return copy(data, of_bytes, index) if of_bytes else copy_packed(data, move, index, packing)

        return run

    def save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.shape = inputs[0].shape
        ways.save(ctx, (), inputs[3:])

    def derivative(ctx: Any, grad: Tensor) -> tuple[Tensor]:
        assert way.adjoint is not None
        return (way.adjoint(grad.to(wide(grad.dtype)), ctx.shape, *ways.restore(ctx)[1]).to(grad.dtype),)

    def line(data: Tensor, packing: int, padding: int, *how: Any) -> dict[str, Any] | None:
        (shape, result, _), fields = check(data, packing, padding, *how), way.fields(data.ndim, *how)
        if data.itemsize > 1:  # The bytes of an element make one more dimension, along which nothing moves.
            shape = (*shape, data.itemsize)
            fields |= {"repeats": (*how[0], 1)} if way is ways.REPEAT else {}
        return None if 0 in result else {"op": name, "format": _FORMATS[packing], "shape": shape, **fields}

    return Op(
        f"{name}(Tensor data, int packing, SymInt padding, {way.schema}) -> Tensor",
        kind=kind,
        plan=plan,
        fake=lambda data, packing, *rest: data.new_empty(stored_shape(check(data, packing, *rest).result, packing)),
        save=save,
        backward=derivative if way.adjoint else None,
        sharding="COPY",
        line=line,
    )


repeat = _define("quantized_repeat", ways.REPEAT)
repeat_interleave = _define("quantized_repeat_interleave", ways.INTERLEAVE)
index_select = _define("quantized_index_select", ways.SELECT)
unfold = _define("quantized_unfold", ways.UNFOLD)

# quantized_cat. A kind says nothing of the tensors in a list, so each call is checked in full.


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


def _repacks(shape: Sequence[int], packing: int, paddings: Sequence[int], dim: int) -> bool:
    return packing > 1 and dim % len(shape) == len(shape) - 1 and any(paddings[:-1]) and 0 not in shape


def _kind_cat(parts: Sequence[Tensor], *_: Any) -> Any:
    return parts[0].device, size_bucket(sum(map(Tensor.numel, parts)))


def _plan_cat(parts: Sequence[Tensor], packing: int, *rest: Any) -> Plan:
    _joined(parts, packing, *rest)
    device, size = _kind_cat(parts)
    chosen, kind = backend(__package__, device), {"packing": packing}
    cat_packed: Any = packing > 1 and chosen.bind_cat_packed(
        Bucket(device, kind, {"bytes": size}, is_worth_tuning(size))
    )

    def run(parts: Sequence[Tensor], packing: int, paddings: Sequence[int], dim: int) -> Tensor:
        shape, lengths = _joined(parts, packing, paddings, dim)
        if _repacks(shape, packing, paddings, dim):
            return cat_packed(parts[0], parts, lengths, packing)
        stored = stored_shape(shape, packing)
        return parts[0].new_empty(stored) if 0 in shape else chosen.cat(parts, dim % len(shape), stored)

    return run


def _line_cat(parts: Sequence[Tensor], packing: int, paddings: Sequence[int], dim: int) -> dict[str, Any] | None:
    shape, (first, *later) = _joined(parts, packing, paddings, dim)
    fields = {"format": _FORMATS[packing], "shape": (*shape[:-1], first), "dim": len(shape) - 1, "sizes": later}
    return {"op": "quantized_cat", **fields} if _repacks(shape, packing, paddings, dim) else None


def _vmap_cat(
    info: Any, dims: Sequence[Any], parts: Sequence[Tensor], packing: int, paddings: Sequence[int], dim: int
) -> tuple[Tensor, int]:
    batched = [
        part.expand(info.batch_size, *part.shape) if batch is None else part.movedim(batch, 0)
        for part, batch in zip(parts, dims[0], strict=True)
    ]
    return cat(batched, packing, paddings, dim + (dim >= 0)), 0


cat = Op(
    "quantized_cat(Tensor[] parts, int packing, SymInt[] paddings, int dim) -> Tensor",
    kind=lambda parts, packing, *_: (packing, _kind_cat(parts)),
    plan=_plan_cat,
    fake=lambda parts, packing, *rest: parts[0].new_empty(stored_shape(_joined(parts, packing, *rest)[0], packing)),
    vmap=_vmap_cat,
    sharding="CAT",
    line=_line_cat,
).otherwise
