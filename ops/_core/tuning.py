"""How a launcher joins `autotune`."""

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, Literal

from autotune import Kernel

Bucket = Mapping[str, Any]


def tuned(
    compiler: Literal["triton", "numba"],
    sources: Sequence[ModuleType],
    name: str,
    launch: Callable[..., Any],
    bucket: Callable[..., Bucket],
    keys: str,
    *candidates: tuple[int, ...],
) -> Kernel[Any]:
    """The candidates come as a table: the names of its columns, then a row for each."""
    configs = [dict(zip(keys.split(), values, strict=True)) for values in candidates]
    return Kernel(f"{name}.{compiler}", launch, compiler=compiler, candidates=configs, bucket=bucket, sources=sources)
