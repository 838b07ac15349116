"""torch_scatter's functions, with its signatures and conventions: `import ops.compat as torch_scatter`.

The `scatter` functions reduce along `dim`, by an index in any order that broadcasts against `src`. In the others, the
rows lie along the last dimension of `indptr` or of a sorted `index`, whose other dimensions broadcast. An empty segment
gives 0, and the arg `src.size(dim)`. The first of tied rows takes the gradient. `out=` is overwritten by the `csr`
functions, and included in the reduction by the others. `segment_csr`, `segment_coo` and `scatter` give the shapes and
the errors of their relatives.
"""

from torch import Tensor

from .adapters.torch_scatter import any_order as _any_order
from .adapters.torch_scatter import in_order as _in_order
from .adapters.torch_scatter import modules as _modules
from .adapters.torch_scatter.formulas import EPS as _EPS
from .adapters.torch_scatter.formulas import with_own_arg as _with_own_arg
from .adapters.torch_scatter.scripted import public as _public

__all__ = [
    "gather_coo",
    "gather_csr",
    "install",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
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


@_public
def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """Reduces the rows between each two entries of `indptr` by `sum` (or `add`), `mean`, `min` or `max`.

    Args:
        src: `[*batch, rows, *features]`.
        indptr: `[*batch, segments + 1]`, whose batch dimensions broadcast.
        out: If given, it is overwritten with the result, `[*batch, segments, *features]`.

    Raises:
        RuntimeError: The shapes do not fit, or `indptr` falls or is out of range. On a GPU the latter is a device-side
            assertion.

    Example:
        >>> ops.compat.segment_csr(torch.tensor([1.0, 3.0, 6.0]), torch.tensor([0, 2, 3]), reduce="mean")
        tensor([2., 6.])
    """
    return _in_order.reduce_csr("segment_csr", src, indptr, out, reduce)[0]


@_public
def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """`segment_csr` with `reduce="sum"`.

    Example:
        >>> ops.compat.segment_sum_csr(torch.tensor([1.0, 3.0, 6.0]), torch.tensor([0, 2, 3]))
        tensor([4., 6.])
    """
    return _in_order.reduce_csr("segment_sum_csr", src, indptr, out, "sum")[0]


@_public
def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """`segment_csr` with `reduce="mean"`. A mean of integers is truncated.

    Example:
        >>> ops.compat.segment_mean_csr(torch.tensor([1.0, 3.0, 6.0]), torch.tensor([0, 2, 3]))
        tensor([2., 6.])
    """
    return _in_order.reduce_csr("segment_mean_csr", src, indptr, out, "mean")[0]


@_public
def segment_min_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each segment's minimum, and the first row that has it.

    Example:
        >>> ops.compat.segment_min_csr(torch.tensor([1.0, 3.0, 6.0]), torch.tensor([0, 2, 3]))
        (tensor([1., 6.]), tensor([0, 2]))
    """
    return _with_own_arg(_in_order.reduce_csr("segment_min_csr", src, indptr, out, "min"))


@_public
def segment_max_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each segment's maximum, and the first row that has it.

    Example:
        >>> ops.compat.segment_max_csr(torch.tensor([1.0, 3.0, 6.0]), torch.tensor([0, 3, 3]))
        (tensor([6., 0.]), tensor([2, 3]))
    """
    return _with_own_arg(_in_order.reduce_csr("segment_max_csr", src, indptr, out, "max"))


@_public
def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Repeats each segment's entry of `src` for its rows. Rows in no segment are 0, or stay as they are in `out`.

    `src` is `[*batch, segments, *features]`. The result has the rows of `out`, or else those up to the last of
    `indptr`. The errors are those of `segment_csr`.

    Example:
        >>> ops.compat.gather_csr(torch.tensor([4.0, 6.0]), torch.tensor([0, 2, 3]))
        tensor([4., 4., 6.])
    """
    return _in_order.gather("gather_csr", src, indptr, "indptr", out)


@_public
def segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduces the rows that have the same entry in the sorted `index`, into `dim_size` segments.

    Args:
        src: `[*batch, rows, *features]`.
        index: `[*batch, rows]`, whose batch dimensions broadcast.
        out: If given, it is included in the reduction and gets the result, `[*batch, dim_size, *features]`.
        dim_size: By default that of `out`, or the greatest index + 1.

    Raises:
        IndexError: An index is out of range.
        RuntimeError: The shapes do not fit, or `index` is not sorted.

    Example:
        >>> ops.compat.segment_coo(torch.tensor([1.0, 3.0, 6.0]), torch.tensor([0, 0, 1]), dim_size=3)
        tensor([4., 6., 0.])
    """
    return _in_order.reduce_coo("segment_coo", src, index, out, dim_size, reduce)[0]


@_public
def segment_sum_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """`segment_coo` with `reduce="sum"`.

    Example:
        >>> ops.compat.segment_sum_coo(torch.tensor([1.0, 3.0, 6.0]), torch.tensor([0, 0, 1]))
        tensor([4., 6.])
    """
    return _in_order.reduce_coo("segment_sum_coo", src, index, out, dim_size, "sum")[0]


@_public
def segment_mean_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """`segment_coo` with `reduce="mean"`. A mean of integers is truncated.

    Example:
        >>> ops.compat.segment_mean_coo(torch.tensor([1.0, 3.0, 6.0]), torch.tensor([0, 0, 1]))
        tensor([2., 6.])
    """
    return _in_order.reduce_coo("segment_mean_coo", src, index, out, dim_size, "mean")[0]


@_public
def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each segment's minimum, and the first row that has it.

    Example:
        >>> ops.compat.segment_min_coo(torch.tensor([1.0, 3.0, 6.0]), torch.tensor([0, 0, 1]))
        (tensor([1., 6.]), tensor([0, 2]))
    """
    return _with_own_arg(_in_order.reduce_coo("segment_min_coo", src, index, out, dim_size, "min"))


@_public
def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each segment's maximum, and the first row that has it.

    Example:
        >>> ops.compat.segment_max_coo(torch.tensor([1.0, 3.0, 6.0]), torch.tensor([0, 0, 1]))
        (tensor([3., 6.]), tensor([1, 2]))
    """
    return _with_own_arg(_in_order.reduce_coo("segment_max_coo", src, index, out, dim_size, "max"))


@_public
def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """The entries of `src` that the sorted `index` names.

    `src` is `[*batch, segments, *features]`, and the result `[*batch, rows, *features]`, which overwrites any `out`.
    The errors are those of `segment_coo`.

    Example:
        >>> ops.compat.gather_coo(torch.tensor([4.0, 6.0]), torch.tensor([0, 0, 1]))
        tensor([4., 4., 6.])
    """
    return _in_order.gather("gather_coo", src, index, "index", out)


@_public
def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduces the entries along `dim` that have the same index by `sum` (or `add`), `mul`, `mean`, `min` or `max`.

    Args:
        src: Of any shape.
        index: In any order. It broadcasts against `src`, and a vector lies along `dim`.
        dim: The last by default. For rows of features it is 0.
        out: If given, it is included in the reduction and gets the result: like `src` with `dim_size` along `dim`.
        dim_size: By default that of `out`, or the greatest index + 1.

    Raises:
        IndexError: `dim` or an index is out of range. On a GPU the latter is a device-side assertion.
        RuntimeError: The shapes do not fit.

    Example:
        >>> ops.compat.scatter(torch.tensor([1.0, 3.0, 6.0]), torch.tensor([1, 1, 0]), reduce="mean")
        tensor([6., 2.])
    """
    return _any_order.reduce("scatter", src, index, dim, out, dim_size, reduce)[0]


@_public
def scatter_sum(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """`scatter` with `reduce="sum"`. It gives the same bits on every run.

    Example:
        >>> ops.compat.scatter_sum(torch.tensor([1.0, 3.0, 6.0]), torch.tensor([1, 1, 0]))
        tensor([6., 4.])
    """
    return _any_order.reduce("scatter_sum", src, index, dim, out, dim_size, "sum")[0]


@_public
def scatter_mul(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """`scatter` with `reduce="mul"`. An empty segment gives 1.

    Example:
        >>> ops.compat.scatter_mul(torch.tensor([1.0, 3.0, 6.0]), torch.tensor([1, 1, 0]), dim_size=3)
        tensor([6., 3., 1.])
    """
    return _any_order.reduce("scatter_mul", src, index, dim, out, dim_size, "mul")[0]


@_public
def scatter_mean(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """`scatter` with `reduce="mean"`. A mean of integers is rounded down.

    Example:
        >>> ops.compat.scatter_mean(torch.tensor([1.0, 3.0, 6.0]), torch.tensor([1, 1, 0]))
        tensor([6., 2.])
    """
    return _any_order.reduce("scatter_mean", src, index, dim, out, dim_size, "mean")[0]


@_public
def scatter_min(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each segment's minimum, and the first position along `dim` that has it.

    Example:
        >>> ops.compat.scatter_min(torch.tensor([1.0, 3.0, 6.0]), torch.tensor([1, 1, 0]))
        (tensor([6., 1.]), tensor([2, 0]))
    """
    return _with_own_arg(_any_order.reduce("scatter_min", src, index, dim, out, dim_size, "min"))


@_public
def scatter_max(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each segment's maximum, and the first position along `dim` that has it.

    Example:
        >>> ops.compat.scatter_max(torch.tensor([1.0, 3.0, 6.0]), torch.tensor([1, 1, 0]))
        (tensor([6., 3.]), tensor([2, 1]))
    """
    return _with_own_arg(_any_order.reduce("scatter_max", src, index, dim, out, dim_size, "max"))


@_public
def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """Each segment's standard deviation. The sums of squared deviations are added to `out`, and taken from there.

    With `unbiased`, the divisor is one less than the segment's size, and at least 1.

    Example:
        >>> ops.compat.scatter_std(torch.tensor([1.0, 3.0, 6.0]), torch.tensor([1, 1, 0]))
        tensor([0.0000, 1.4142])
    """
    return _any_order.std(src, index, dim, out, dim_size, unbiased)


@_public
def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = _EPS,
) -> Tensor:
    """`torch.logsumexp` of each segment, with 0 in place of −inf. `eps` is added to its sum of `exp(row - maximum)`.

    Example:
        >>> ops.compat.scatter_logsumexp(torch.zeros(3), torch.tensor([1, 1, 0]))
        tensor([0.0000, 0.6931])
    """
    return _any_order.logsumexp(src, index, dim, out, dim_size, eps)


@_public
def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None) -> Tensor:
    """`torch.softmax` over each segment, in the shape of `src`.

    Example:
        >>> ops.compat.scatter_softmax(torch.zeros(3), torch.tensor([1, 1, 0]))
        tensor([0.5000, 0.5000, 1.0000])
    """
    return _any_order.softmax("scatter_softmax", src, index, dim, dim_size, 0.0)


@_public
def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = _EPS, dim_size: int | None = None
) -> Tensor:
    """`torch.log_softmax` over each segment, in the shape of `src`. `eps` is as in `scatter_logsumexp`.

    Example:
        >>> ops.compat.scatter_log_softmax(torch.zeros(3), torch.tensor([1, 1, 0]))
        tensor([-0.6931, -0.6931,  0.0000])
    """
    return _any_order.softmax("scatter_log_softmax", src, index, dim, dim_size, eps)


def install() -> None:
    """Makes `import torch_scatter` and its submodules give these functions, in code that is imported afterwards.

    Example:
        >>> ops.compat.install()
        >>> from torch_scatter import scatter_max
        >>> scatter_max is ops.compat.scatter_max
        True
    """
    _modules.install(_FUNCTIONS)


scatter_add = scatter_sum
segment_add_csr = segment_sum_csr
segment_add_coo = segment_sum_coo

_FUNCTIONS = {name: globals()[name] for name in __all__ if name != "install"}
composite = _modules.module_of("torch_scatter", _FUNCTIONS)  # For `torch_scatter.composite.scatter_softmax`.
utils = composite
