"""What a launcher is bound for, and the buckets by which its config is chosen, on a GPU and on the CPU alike."""

import math
from typing import Any, NamedTuple

import torch

from autotune import Bucket, is_worth_tuning, size_bucket

from .weight import Weight


class Rows(NamedTuple):
    """Rows that are permuted into expert order or back. `rows` and `positions` are buckets, so upper bounds."""

    device: torch.device
    dtype: torch.dtype
    features: int
    top_k: int
    rows: int
    positions: int

    def bucket(self) -> Bucket:
        exact = {"dtype": self.dtype, "top_k": size_bucket(self.top_k), "features": size_bucket(self.features)}
        moved_bytes = self.rows * (self.top_k + 1) * self.features * self.dtype.itemsize
        return Bucket(self.device, exact, {"rows": self.rows}, is_worth_tuning(moved_bytes))


class Layer(NamedTuple):
    """A call of `switch_linear` on real numbers, with at least one entry, expert and output feature.

    Attributes:
        entries: Symbolic, so no launcher may keep it.
        x_top_k: The entries for each row of `x`. The next is the same for the result and its gradient.
        is_route_given: Whether the route is the caller's, and so may hold anything.
        allows_tf32: Whether torch's own float32 matmuls may use TensorFloat-32.
    """

    device: torch.device
    dtype: torch.dtype
    entries: int
    experts: int
    weight: Weight
    x_top_k: int
    out_top_k: int
    has_gates: bool
    is_route_given: bool
    allows_tf32: bool

    def rows(self, features: int, top_k: int) -> Rows:
        rows = size_bucket(self.entries // top_k)
        return Rows(self.device, self.dtype, features, top_k, rows, size_bucket(self.entries))

    def bucket(self, *features: int, **facts: Any) -> Bucket:
        """Of a kernel that has a tensor of `features` for each expert."""
        exact = {"dtype": self.dtype, "experts": size_bucket(self.experts), "features": [*map(size_bucket, features)]}
        entries = size_bucket(self.entries)
        per_expert = math.prod(features)
        moved_bytes = (entries * sum(features) + min(entries, self.experts) * per_expert) * self.dtype.itemsize
        is_large = is_worth_tuning(moved_bytes, 2 * entries * per_expert)
        return Bucket(self.device, exact | facts, {"entries": entries}, is_large)

    def gemm_bucket(self, weight: Weight, **facts: Any) -> Bucket:
        """Of the product with `weight`, which is the layer's or its transpose."""
        return self.bucket(weight.N, weight.K, weight=weight.format or weight.dtype, k_major=weight.k_major, **facts)
