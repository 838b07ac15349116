"""What the choice of a config depends on, for the Triton and the numba kernels alike."""

from typing import Any

from torch import Tensor

from autotune import size_bucket

from ..._core.tuning import Bucket


def route(index: Tensor, branches: int) -> Bucket:
    return {"entries": size_bucket(index.numel()), "branches": size_bucket(branches + 1)}


def _rows(data: Tensor, rows: int, k: int) -> Bucket:
    return {"dtype": data.dtype, "rows": size_bucket(rows), "k": size_bucket(k), "features": size_bucket(data.shape[1])}


def gather(source: Tensor, gates: Tensor | None, order: Tensor, k: int) -> Bucket:
    return _rows(source, source.shape[0], k)


def combine(source: Tensor, gates: Tensor | None, inverse: Tensor) -> Bucket:
    return _rows(source, *inverse.shape)


def dot(left: Tensor, right: Tensor, inverse: Tensor) -> Bucket:
    return _rows(left, *inverse.shape)


def _runs(data: Tensor, order: Tensor, offsets: Tensor, *features: int) -> Bucket:
    return {
        "dtype": data.dtype,
        "entries": size_bucket(order.shape[0]),
        "branches": size_bucket(offsets.shape[0] - 1),
        "features": tuple(map(size_bucket, features)),
    }


def multiply(source: Tensor, weight: Tensor, *rest: Any) -> Bucket:
    return _runs(source, rest[-2], rest[-1], *weight.shape[1:])


def weight_grad(grad: Tensor, x: Tensor, *rest: Any) -> Bucket:
    return _runs(grad, rest[-2], rest[-1], grad.shape[1], x.shape[1])


def bias_grad(grad: Tensor, gates: Tensor | None, order: Tensor, offsets: Tensor) -> Bucket:
    return _runs(grad, order, offsets, grad.shape[1])
