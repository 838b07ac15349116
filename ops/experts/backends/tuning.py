"""What the choice of a config depends on, for the Triton and the CPU kernels alike."""

import math
from typing import Any, NamedTuple

import torch

from autotune import Bucket, is_worth_tuning, size_bucket


def of_rows(device: torch.device, dtype: torch.dtype, rows: int, k: int, features: int) -> Bucket:
    kind = {"dtype": dtype, "k": size_bucket(k), "features": size_bucket(features)}
    rows = size_bucket(rows)
    return Bucket(device, kind, {"rows": rows}, is_worth_tuning(rows * (k + 1) * features * dtype.itemsize))


class Layer(NamedTuple):
    """A kind of call of `switch_linear`.

    Attributes:
        storage: The format of the weight's codes, or the dtype of its floats.
        is_deep: Whether the weight's lines run along `in_features`.
        is_aligned: Whether each of those lines starts on 16 bytes.
        allows_tf32: Whether torch's own float32 matmuls may use TensorFloat-32.
    """

    device: torch.device
    dtype: torch.dtype
    rows: int
    k: int
    branches: int
    out_features: int
    in_features: int
    storage: str | torch.dtype
    is_deep: bool
    is_aligned: bool
    allows_tf32: bool

    def of_rows(self, features: int) -> Bucket:
        return of_rows(self.device, self.dtype, self.rows, self.k, features)

    def of_runs(self, *features: int, **facts: Any) -> Bucket:
        kind = {"dtype": self.dtype, "branches": size_bucket(self.branches), "features": [*map(size_bucket, features)]}
        entries = size_bucket(self.rows * self.k)
        per_branch = math.prod(features)
        moved = (entries * sum(features) + min(entries, self.branches) * per_branch) * self.dtype.itemsize
        return Bucket(self.device, kind | facts, {"entries": entries}, is_worth_tuning(moved, 2 * entries * per_branch))

    def of_product(self, is_back: bool, **facts: Any) -> Bucket:
        """Of the product with the weight, or with its transpose."""
        features = (self.in_features, self.out_features) if is_back else (self.out_features, self.in_features)
        return self.of_runs(*features, weight=self.storage, deep=self.is_deep != is_back, **facts)

    def of_outer(self, **facts: Any) -> Bucket:
        """Of the weight's gradient, which is made in the layout of its lines."""
        features = (self.out_features, self.in_features) if self.is_deep else (self.in_features, self.out_features)
        return self.of_runs(*features, **facts)
