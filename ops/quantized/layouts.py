"""The checks of the constructors and slices of a `QTensor`, which call no op. Each gives the sizes that it finds."""

from .._core import checks as _checks
from .._core.dtypes import INTEGERS
from .._core.guarded import guarded
from .._core.op import Arguments
from . import checks, slices
from .copy import source_shape
from .formats import padding_of, scale_shape, stored_shape


def _declare_packed(args: Arguments) -> tuple[tuple[int, ...], int]:
    op = args.op
    known = checks.known_format(op, args.format)
    _checks.dtype(op, "data", args.data, (known.stored_dtype,))
    checks.not_negative(op, "shape", args.shape)
    checks.packable(op, len(args.shape), known.packing)
    expected = stored_shape(args.shape, known.packing)
    if _checks.differ(args.data.shape, expected):
        raise RuntimeError(
            f"{op}: data has shape {list(args.data.shape)}, expected {list(expected)} "
            f"for {args.format} codes of shape {list(args.shape)}"
        )
    checks.scales(op, args.data, args.shape, args.scale, args.zero_point, args.block_shape)
    return tuple(args.block_shape), padding_of(args.shape, known.packing)


def _declare_codes(args: Arguments) -> tuple[tuple[int, ...], int]:
    op = args.op
    codes = args.codes
    known = checks.known_format(op, args.format)
    _checks.dtype(op, "codes", codes, (known.dtype,) if known.dtype.is_floating_point else INTEGERS)
    checks.packable(op, codes.ndim, known.packing)
    checks.scales(op, codes, codes.shape, args.scale, args.zero_point, args.block_shape)
    return tuple(args.block_shape), padding_of(codes.shape, known.packing)


def _declare_zeros(args: Arguments) -> tuple[tuple[int, ...], ...]:
    shape = tuple(args.shape)
    checks.not_negative(args.op, "shape", shape)
    checks.countable(args.op, shape)
    known = checks.scheme(args.op, len(shape), args.symmetric, args.format, args.block_shape, args.scale_dtype)
    return shape, stored_shape(shape, known.packing), scale_shape(shape, args.block_shape), tuple(args.block_shape)


def _declare_narrow(args: Arguments) -> tuple[tuple[int, ...], slices.Cut]:
    shape = source_shape(args.op, args)
    dim = _checks.dimension(args.op, "dim", args.dim, len(shape))
    return shape, (dim, slices.start_of(args.op, dim, shape[dim], args.start, args.length), args.length, False)


checked_shape = guarded(
    "(str op, Tensor data, Tensor scale, Tensor? zero_point, SymInt padding, str format, int[] block_shape)",
    lambda args: source_shape(args.op, args),
)
narrowed = guarded(
    "(str op, Tensor data, Tensor scale, Tensor? zero_point, SymInt padding, str format, int[] block_shape, "
    "int dim, SymInt start, SymInt length)",
    _declare_narrow,
)
of_packed = guarded(
    "(str op, Tensor data, Tensor scale, Tensor? zero_point, str format, int[] block_shape, SymInt[] shape)",
    _declare_packed,
)
of_codes = guarded(
    "(str op, Tensor codes, Tensor scale, Tensor? zero_point, str format, int[] block_shape)", _declare_codes
)
of_zeros = guarded(
    "(str op, SymInt[] shape, str format, int[] block_shape, bool symmetric, ScalarType scale_dtype)", _declare_zeros
)
