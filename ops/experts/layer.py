"""The declaration of `switch_linear` and of its backward: their checks, their results and their workload line."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.dtypes import COMPLEX, FLOATS
from .._core.op import Arguments, Result
from .._core.symbols import ask, pinned
from .._torch_private.tensors import contiguous_strides
from ..quantized import checks as quantized_checks
from ..quantized.formats import FORMATS, WHOLE
from ..routing.route import check_index, kernel_dtype
from . import checks
from .backends.weight import ALIGNMENT, Weight

DIFFERENTIABLE = ("x", "weight", "bias", "gates", "scale", "zero_point")
"""The backward op has an entry of `output_mask` and a result for each of these."""


def _allows_tf32(x: Tensor) -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


class Call(NamedTuple):
    """A checked call. Its properties are the keys of its workload line, which tells of the real layer that it runs.

    Attributes:
        shape: That of the weight, counted in values.
    """

    args: Arguments
    shape: tuple[int, ...]
    backward: bool = False

    @property
    def results(self) -> Result | tuple[Result | None, ...]:
        return tuple(map(self.gradient, DIFFERENTIABLE)) if self.backward else self.result

    @property
    def result(self) -> Result:
        choices = self.args.index.shape[1:] if self.args.gates is None else ()
        return Result((self.rows, *choices, self.shape[1]), self.args.x.dtype)

    def gradient(self, name: str) -> Result | None:
        """Codes and integer zero points have none."""
        operand = getattr(self.args, name)
        if not self.args.output_mask[DIFFERENTIABLE.index(name)] or operand is None:
            return None
        if (name == "weight" and self.format is not None) or not (operand.is_floating_point() or operand.is_complex()):
            return None
        if name == "weight" and self.args.transposed:
            return Result((self.shape[0], self.shape[2], self.shape[1]), operand.dtype)
        return Result(operand.shape, operand.dtype)

    @property
    def is_empty(self) -> bool:
        """Whether every result is zeros."""
        return 0 in (self.rows, self.k, self.branches, self.out_features)

    @property
    def is_complex(self) -> bool:
        """A complex layer runs as a real one of twice the features, with the same number of multiplications."""
        return self.args.x.dtype in COMPLEX

    def stored_weight(self) -> Weight:
        """How the real layer's weight lies in memory. It pins the weight's sizes and strides."""
        args = self.args
        shape = pinned((self.branches, self.out_features, self.in_features))
        if self.is_complex:
            return Weight(shape, True, self.dtype, contiguous_strides(shape), True)
        strides = pinned(args.weight.stride())
        k_major = (self.format is not None and FORMATS[self.format].packing > 1) or not strides[1] == 1 != strides[2]

        def in_lines(sizes: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(sizes) if k_major else (sizes[0], sizes[2], sizes[1])

        starts_aligned = args.weight.data_ptr() % ALIGNMENT == 0
        weight = Weight(in_lines(shape), k_major, args.weight.dtype, in_lines(strides), starts_aligned)
        if self.format is None:
            return weight
        scales = [args.scale] if args.zero_point is None else [args.scale, args.zero_point]
        scale_strides = in_lines(pinned(args.scale.stride()))
        if pinned(scales[-1].stride()) != pinned(args.scale.stride()):
            scale_strides = contiguous_strides(in_lines(pinned(args.scale.shape)))
        return weight._replace(
            dtype=torch.int32 if args.weight.itemsize == 4 else torch.uint8,
            format=self.format,
            block_shape=in_lines(self.block_shape),
            scale_strides=scale_strides,
            scale_dtypes=tuple(part.dtype for part in scales),
        )

    @property
    def workload(self) -> str | None:
        return None if self.is_empty else "switch_linear"

    @property
    def dtype(self) -> torch.dtype:
        return self.args.x.dtype.to_real()

    @property
    def rows(self) -> int:
        return self.args.x.shape[0]

    @property
    def k(self) -> int:
        return self.args.index.shape[1] if self.args.index.ndim == 2 else 1

    @property
    def branches(self) -> int:
        return self.shape[0]

    @property
    def out_features(self) -> int:
        return self.shape[1] * (2 if self.is_complex else 1)

    @property
    def in_features(self) -> int:
        return self.shape[2] * (2 if self.is_complex else 1)

    @property
    def shared_x(self) -> bool:
        return self.args.x.ndim == 2

    @property
    def bias(self) -> bool:
        return self.args.bias is not None

    @property
    def gates(self) -> bool:
        return self.args.gates is not None

    @property
    def gates_dtype(self) -> torch.dtype | None:
        return self.args.gates.dtype.to_real() if self.gates else None

    @property
    def index_dtype(self) -> torch.dtype:
        return kernel_dtype(self.args.index)

    @property
    def transposed(self) -> bool:
        return not self.stored_weight().k_major

    @property
    def misaligned(self) -> bool:
        return not self.stored_weight().is_aligned

    @property
    def tf32(self) -> bool:
        return self.dtype == torch.float32 and ask(_allows_tf32, self.args.x)

    @property
    def weight_dtype(self) -> torch.dtype | None:
        return self.args.weight.dtype if self.format is None and self.args.weight.dtype != self.args.x.dtype else None

    @property
    def format(self) -> str | None:
        return self.args.format

    @property
    def block_shape(self) -> tuple[int, ...]:
        return (1, 1, WHOLE) if self.format is None else tuple(self.args.block_shape)

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.float32 if self.format is None else self.args.scale.dtype

    @property
    def zero_point_dtype(self) -> torch.dtype | None:
        return None if self.args.zero_point is None else self.args.zero_point.dtype


def has_dtype_of_x(name: str, tensor: Tensor | None, x: Tensor) -> None:
    if tensor is not None and tensor.dtype != x.dtype:
        raise RuntimeError(f"switch_linear: {name} must have the dtype of x, {x.dtype}, got {tensor.dtype}")


def _weight_shape(op: str, args: Arguments) -> tuple[int, ...]:
    if args.scale is None and args.zero_point is None and args.format is None:
        if args.x.dtype in COMPLEX or args.weight.dtype not in FLOATS:  # Other floats are rounded to the dtype of x.
            has_dtype_of_x("weight", args.weight, args.x)
        return tuple(args.weight.shape)
    if args.scale is None:
        raise TypeError(f"{op}: scale must be a Tensor, got NoneType")
    if args.block_shape is None:
        raise TypeError(f"{op}: block_shape must be a tuple or list of ints, got NoneType")
    if args.x.dtype in COMPLEX:
        raise RuntimeError(f"{op}: x must be real for a quantized weight, got {args.x.dtype}")
    scheme = (args.scale, args.zero_point, args.padding, args.format, args.block_shape)
    return quantized_checks.layout(op, args.weight, *scheme)


def declare(args: Arguments) -> Call:
    op = "switch_linear"
    index = args.index
    x = args.x
    shape = _weight_shape(op, args)
    check_index(op, index)
    if index.ndim > 2:
        raise RuntimeError(f"{op}: index must have shape [], [rows] or [rows, k], got {list(index.shape)}")
    if len(shape) != 3:
        raise RuntimeError(f"{op}: weight must have shape [branches, out, in], got {list(shape)}")
    if index.ndim == 2 and x.ndim == 3:
        checks.has_shape(op, "x", x, (*index.shape, shape[2]), "rows and k of index, in of weight")
    elif index.ndim > 0:
        checks.has_shape(op, "x", x, (index.shape[0], shape[2]), "rows of index, in of weight")
    else:
        checks.has_shape(op, "x", x, (x.shape[0] if x.ndim > 0 else 1, shape[2]), "rows, in of weight")
    if args.bias is not None:
        checks.has_shape(op, "bias", args.bias, shape[:2], "branches and out of weight")
    has_dtype_of_x("bias", args.bias, x)
    checks.same_device(op, index, x=x, weight=args.weight, bias=args.bias)
    if x.dtype not in FLOATS + COMPLEX:
        raise RuntimeError(f"{op}: x must be float16, bfloat16, float32, float64 or complex, got {x.dtype}")
    if index.ndim == 0 and args.gates is not None:
        raise RuntimeError(f"{op}: gates must be None with an index of shape [], got shape {list(args.gates.shape)}")
    checks.gates_for(op, index, args.gates, may_be_complex=x.dtype in COMPLEX)
    checks.route_for(op, index, shape[0], (args.order, args.inverse, args.offsets))
    return Call(args, shape)


def declare_backward(args: Arguments) -> Call:
    op = "switch_linear_backward"
    call = declare(args)
    checks.has_shape(op, "grad", args.grad, call.result.shape, "that of the result")
    if args.grad.dtype != args.x.dtype:
        raise RuntimeError(f"{op}: grad must have the dtype of x, {args.x.dtype}, got {args.grad.dtype}")
    checks.same_device(op, args.index, grad=args.grad)
    if len(args.output_mask) != len(DIFFERENTIABLE):
        raise RuntimeError(f"{op}: output_mask must have an entry for each of {', '.join(DIFFERENTIABLE)}")
    if args.scale is not None and args.output_mask[DIFFERENTIABLE.index("scale")]:
        quantized_checks.has_gradient("switch_linear", args.scale.dtype)
    return call._replace(backward=True)
