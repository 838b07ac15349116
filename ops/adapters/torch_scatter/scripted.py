"""The functions of `ops.compat` under `torch.jit.script`.

It compiles a function's own line. What that calls becomes one op, which runs the same Python code as an eager call, so
no convention is written twice. Saved scripts hold these schemas.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._core.jit_trace import traced_whole
from ..._core.op import LIBRARY
from ..._torch_private.script import script_form_of
from . import any_order, in_order

_Function = TypeVar("_Function", bound=Callable[..., Any])


def public(function: _Function) -> _Function:
    """Lets a function of `ops.compat` be traced and scripted."""
    wrapper = traced_whole(function)
    script_form_of(wrapper)(function)
    return wrapper


def _op(function: Callable[..., Any], schema: str) -> Callable[[_Function], _Function]:
    """Defines the op that runs `function`, and decorates the call of it that stands for `function` in a script."""

    def run(*args: Any) -> Any:
        result = function(*args)
        lacks_arg = isinstance(result, tuple) and result[1] is None
        return (result[0], result[0].new_empty(0, dtype=torch.int64)) if lacks_arg else result

    # "Conservative", as a call may write into `out` and return it.
    LIBRARY.impl(LIBRARY.define(schema, alias_analysis="CONSERVATIVE"), run, "CompositeImplicitAutograd")
    return script_form_of(function)


@_op(in_order.reduce_csr, "compat_csr(str op, Tensor src, Tensor indptr, Tensor? out, str reduce) -> (Tensor, Tensor)")
def _csr(op: str, src: Tensor, indptr: Tensor, out: Tensor | None, reduce: str) -> tuple[Tensor, Tensor]:
    return torch.ops.fanout.compat_csr(op, src, indptr, out, reduce)


@_op(
    in_order.reduce_coo,
    "compat_coo(str op, Tensor src, Tensor index, Tensor? out, int? dim_size, str reduce) -> (Tensor, Tensor)",
)
def _coo(
    op: str, src: Tensor, index: Tensor, out: Tensor | None, dim_size: int | None, reduce: str
) -> tuple[Tensor, Tensor]:
    return torch.ops.fanout.compat_coo(op, src, index, out, dim_size, reduce)


@_op(in_order.gather, "compat_gather(str op, Tensor src, Tensor bounds, str name, Tensor? out) -> Tensor")
def _gather(op: str, src: Tensor, bounds: Tensor, name: str, out: Tensor | None) -> Tensor:
    return torch.ops.fanout.compat_gather(op, src, bounds, name, out)


@_op(
    any_order.reduce,
    "compat_scatter(str op, Tensor src, Tensor index, int dim, Tensor? out, int? dim_size, str reduce) "
    "-> (Tensor, Tensor)",
)
def _scatter(
    op: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, reduce: str
) -> tuple[Tensor, Tensor]:
    return torch.ops.fanout.compat_scatter(op, src, index, dim, out, dim_size, reduce)


@_op(
    any_order.std, "compat_std(Tensor src, Tensor index, int dim, Tensor? out, int? dim_size, bool unbiased) -> Tensor"
)
def _std(src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, unbiased: bool) -> Tensor:
    return torch.ops.fanout.compat_std(src, index, dim, out, dim_size, unbiased)


@_op(
    any_order.logsumexp,
    "compat_logsumexp(Tensor src, Tensor index, int dim, Tensor? out, int? dim_size, float eps) -> Tensor",
)
def _logsumexp(src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, eps: float) -> Tensor:
    return torch.ops.fanout.compat_logsumexp(src, index, dim, out, dim_size, eps)


@_op(
    any_order.softmax,
    "compat_softmax(str op, Tensor src, Tensor index, int dim, int? dim_size, float eps) -> Tensor",
)
def _softmax(op: str, src: Tensor, index: Tensor, dim: int, dim_size: int | None, eps: float) -> Tensor:
    return torch.ops.fanout.compat_softmax(op, src, index, dim, dim_size, eps)
