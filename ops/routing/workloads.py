"""The workload line of `route`."""

import torch
from torch import Tensor

import autotune
from autotune.gpus import on_host

from .._core.dtypes import INDICES
from .backends import backend
from .ids import ids_in_range
from .route import route


def check(line: object, sizes: str, dtypes: tuple[torch.dtype, ...] = (), dtype_keys: str = "") -> None:
    for key in sizes.split():
        size = getattr(line, key)
        if size is not None and size < 0:
            raise ValueError(f"{key} must not be negative, got {size}")
    for key in dtype_keys.split():
        dtype = getattr(line, key)
        if dtype is not None and dtype not in dtypes:
            raise ValueError(f"{key} must be one of {', '.join(map(str, dtypes))}, got {dtype}")


def skewed_index(rows: int, k: int, branches: int, device: torch.device) -> Tensor:
    """As from a trained router: the busiest branch gets about four times the entries of the idlest."""
    return ((4 ** torch.rand(rows, k, device=device) - 1) / 3 * branches).long()


def read_as_scatters_do(device: torch.device) -> None:
    """Before it groups its rows, a scatter checks the index, and the host looks for copies in it."""
    ids_in_range(torch.zeros(1, dtype=torch.int64, device=device), 0, 1, "route", "index")
    for dtype in INDICES:
        ids = torch.zeros(2, dtype=dtype, device=device)
        if on_host(ids):
            backend(device).are_copies(ids, 0)


@autotune.workload("route")
class Route:
    rows: int
    branches: int
    k: int = 1
    index_dtype: torch.dtype = torch.int64

    def __post_init__(self) -> None:
        check(self, "rows branches k", INDICES, "index_dtype")

    def nbytes(self) -> int:
        return 8 * (5 * self.rows * self.k + 2 * self.branches)

    def run(self, device: torch.device) -> None:
        read_as_scatters_do(device)
        route(skewed_index(self.rows, self.k, self.branches, device).to(self.index_dtype), self.branches)
