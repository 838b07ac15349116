"""What the choice of a config depends on, for the Triton and the numba kernels alike."""

from typing import NamedTuple

import torch

from autotune import Bucket, size_bucket

from ...routing.route import MANY_ENTRIES


def of_rows(device: torch.device, dtype: torch.dtype, rows: int, k: int, features: int) -> Bucket:
    kind, rows = {"dtype": dtype, "k": size_bucket(k), "features": size_bucket(features)}, size_bucket(rows)
    return Bucket(device, kind, {"rows": rows}, rows * k >= MANY_ENTRIES)


class Layer(NamedTuple):
    """A kind of call of `switch_linear`."""

    device: torch.device
    dtype: torch.dtype
    rows: int
    k: int
    branches: int
    out_features: int
    in_features: int

    def of_rows(self, features: int) -> Bucket:
        return of_rows(self.device, self.dtype, self.rows, self.k, features)

    def of_runs(self, *features: int) -> Bucket:
        kind = {"dtype": self.dtype, "branches": size_bucket(self.branches), "features": [*map(size_bucket, features)]}
        entries = size_bucket(self.rows * self.k)
        return Bucket(self.device, kind, {"entries": entries}, entries >= MANY_ENTRIES)
