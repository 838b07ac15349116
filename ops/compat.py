"""torch_scatter's sorted-segment functions, with its signatures and conventions: `import ops.compat as torch_scatter`.

The rows lie along the last dimension of `indptr` or `index`, whose other dimensions broadcast against `src`. An empty
segment gives 0, and the arg `src.size(dim)`. The first of tied rows takes the gradient. `out=` is overwritten by the
`csr` functions, and joins the reduction in the `coo` ones.

Example:
    >>> ops.compat.segment_max_csr(torch.tensor([1.0, 5.0, 5.0]), torch.tensor([0, 3, 3]))
    (tensor([5., 0.]), tensor([1, 3]))
    >>> ops.compat.segment_coo(torch.tensor([1.0, 2.0, 6.0]), torch.tensor([0, 0, 2]), reduce="mean")
    tensor([1.5000, 0.0000, 6.0000])
"""

from torch import Tensor

from ._core.jit_trace import traced_whole as _traced_whole
from .adapters import torch_scatter as _scatter

__all__ = [
    "gather_coo",
    "gather_csr",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
]


@_traced_whole
def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """Reduces the rows between each two entries of `indptr` by `sum` (or `add`), `mean`, `min` or `max`."""
    return _scatter.reduce_csr("segment_csr", src, indptr, out, reduce)[0]


@_traced_whole
def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """`segment_csr` with `reduce="sum"`."""
    return _scatter.reduce_csr("segment_sum_csr", src, indptr, out, "sum")[0]


@_traced_whole
def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """`segment_csr` with `reduce="mean"`. A mean of integers is truncated."""
    return _scatter.reduce_csr("segment_mean_csr", src, indptr, out, "mean")[0]


@_traced_whole
def segment_min_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each segment's minimum, and the first row that has it."""
    return _scatter.reduce_csr("segment_min_csr", src, indptr, out, "min")


@_traced_whole
def segment_max_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each segment's maximum, and the first row that has it."""
    return _scatter.reduce_csr("segment_max_csr", src, indptr, out, "max")


@_traced_whole
def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Repeats each segment's entry of `src` for its rows. Rows in no segment are 0, or stay as they are in `out`."""
    return _scatter.gather("gather_csr", src, indptr, "indptr", out)


@_traced_whole
def segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduces the rows that have the same entry in the sorted `index`, into `dim_size` segments."""
    return _scatter.reduce_coo("segment_coo", src, index, out, dim_size, reduce)[0]


@_traced_whole
def segment_sum_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """`segment_coo` with `reduce="sum"`."""
    return _scatter.reduce_coo("segment_sum_coo", src, index, out, dim_size, "sum")[0]


@_traced_whole
def segment_mean_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """`segment_coo` with `reduce="mean"`. A mean of integers is truncated."""
    return _scatter.reduce_coo("segment_mean_coo", src, index, out, dim_size, "mean")[0]


@_traced_whole
def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each segment's minimum, and the first row that has it."""
    return _scatter.reduce_coo("segment_min_coo", src, index, out, dim_size, "min")


@_traced_whole
def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each segment's maximum, and the first row that has it."""
    return _scatter.reduce_coo("segment_max_coo", src, index, out, dim_size, "max")


@_traced_whole
def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """The entries of `src` that the sorted `index` names."""
    return _scatter.gather("gather_coo", src, index, "index", out)


segment_add_csr = segment_sum_csr
segment_add_coo = segment_sum_coo
