"""The ops on codes alone, which pack them, unpack them, or pack them anew. `packing` is the codes in a byte."""

import math
from typing import NamedTuple

from torch import Tensor

from .._core import checks as _checks
from .._core.dtypes import INTEGERS
from .._core.op import Arguments, Result, define
from .._core.steps import in_order, step, untracked
from . import checks, index_map
from .backends.portable import codes as portable
from .backends.source import Source
from .copy import plan_copy
from .formats import FORMATS, stored_shape
from .index_map import IndexMap

_PACK = "QTensor.from_codes"
_UNPACK = "QTensor.codes"
_FORMAT_OF_PACKING = {1: "int8", 2: "uint4", 4: "uint2"}  # In a workload line, any codes of the same width do.


def _declare_pack(args: Arguments) -> Result:
    format = checks.known_format(_PACK, args.format)
    _checks.dtype(_PACK, "codes", args.codes, INTEGERS)
    if args.packing != format.packing:
        raise RuntimeError(f"{_PACK}: packing is {args.packing}, expected {format.packing} for {format.name}")
    checks.packable(_PACK, args.codes.ndim, args.packing)
    return Result(stored_shape(args.codes.shape, args.packing), format.stored_dtype)


def _plan_pack(args: Arguments, result: Result) -> Tensor:
    format = FORMATS[args.format]
    if args.packing > 1:
        codes = step(Tensor.to, args.codes, format.dtype)  # type: ignore[call-overload]
        data = step(untracked(portable.pack), codes, args.packing)
    else:
        data = step(Tensor.copy_, step(Tensor.new_empty, args.codes, result.shape, dtype=result.dtype), args.codes)
    return in_order(step(checks.code_values, _PACK, args.codes, format), data)


pack = define(
    "quantized_pack(Tensor codes, int packing, str format) -> Tensor",
    declare=_declare_pack,
    plan=_plan_pack,
    sharding="PACK",
    function=_PACK,
)

unpack = define(
    "quantized_unpack(Tensor data, int packing, SymInt padding, ScalarType dtype) -> Tensor",
    declare=lambda args: Result(checks.packed_shape(_UNPACK, args.data, args.packing, args.padding), args.dtype),
    plan=lambda args, result: step(untracked(portable.unpack), args.data, args.packing, result.shape[-1], args.dtype),
    sharding="UNPACK",
    function=_UNPACK,
)


class _Repack(NamedTuple):
    op: str
    codes: IndexMap
    results: Result
    workload: str | None = None
    format: str = ""
    dim: int = 0
    size: int = 0
    step: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.source


def _repack(op: str, args: Arguments, codes: IndexMap) -> _Repack:
    return _Repack(op, codes, Result(stored_shape(codes.result, args.packing), args.data.dtype))


def _plan_repack(args: Arguments, call: _Repack) -> Tensor:
    return plan_copy(call.op, Source.of(args.data), call.codes, None, args.packing, is_tuned=bool(call.workload))


def _declare_unfold(args: Arguments) -> _Repack:
    op = "quantized_unfold"
    shape = checks.packed_shape(op, args.data, args.packing, args.padding)
    dim = _checks.dimension(op, "dimension", args.dim, len(shape))
    checks.window(op, shape[dim], args.size, args.step)
    call = _repack(op, args, index_map.unfold(shape, dim, args.size, args.step))
    return call._replace(workload=op, format=_FORMAT_OF_PACKING[args.packing], dim=dim, size=args.size, step=args.step)


unfold = define(
    "quantized_unfold(Tensor data, int packing, SymInt padding, int dim, SymInt size, SymInt step) -> Tensor",
    declare=_declare_unfold,
    plan=_plan_repack,
    sharding="UNFOLD",
)
"""The windows of packed codes. Those of other codes are a view."""


def _declare_flatten(args: Arguments) -> _Repack:
    op = "QTensor.to_torch"
    shape = checks.packed_shape(op, args.data, args.packing, args.padding)
    checks.packable(op, len(shape), 2)
    return _repack(op, args, index_map.identity(shape)._replace(result=(math.prod(shape),)))


flatten = define(
    "quantized_flatten(Tensor data, int packing, SymInt padding) -> Tensor",
    declare=_declare_flatten,
    plan=_plan_repack,
    sharding="GATHERED",
)
"""All rows as one, with no padding between them, as PyTorch's own quantized tensors hold them."""
