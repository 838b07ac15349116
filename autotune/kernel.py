"""A launcher together with its candidate configs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, Generic, Literal, TypeVar

Config = Mapping[str, int]
Result = TypeVar("Result")

_KERNELS: dict[str, "Kernel[Any]"] = {}


def kernels() -> dict[str, "Kernel[Any]"]:
    """The kernels that have been made so far, by name."""
    return dict(_KERNELS)


def size_bucket(size: int) -> int:
    """The power of two at or above `size`, so that calls of about the same size share a config."""
    return 1 << (size - 1).bit_length() if size > 0 else 0


class Kernel(Generic[Result]):
    """Calls `launch(*args, **config)` with the best known config for the arguments.

    Args:
        name: Unique, such as `"segment_reduce.triton"`.
        launch: Takes a tensor first, allocates its own results and returns them. It changes no argument, so it can be
            run any number of times.
        compiler: What compiles the kernel; its version is part of the key.
        candidates: The configs to choose from. The first is the default.
        bucket: From the arguments, a dict of the dtypes, options and bucketed sizes that the choice depends on.
        sources: The modules whose text decides the kernel's speed; their hash is part of the key.
    """

    def __init__(
        self,
        name: str,
        launch: Callable[..., Result],
        *,
        compiler: Literal["triton", "numba"],
        candidates: Sequence[Config],
        bucket: Callable[..., Mapping[str, Any]],
        sources: Sequence[ModuleType],
    ) -> None:
        self.name = name
        self.launch = launch
        self.compiler = compiler
        self.candidates = tuple(candidates)
        self.bucket = bucket
        self.sources = tuple(sources)
        self._forced: Config | None = None
        _KERNELS[name] = self

    @contextlib.contextmanager
    def forced(self, config: Config) -> Iterator[None]:
        """Has every call in the process use `config`, whatever is set or stored. For tests and benchmarks."""
        previous, self._forced = self._forced, config
        try:
            yield
        finally:
            self._forced = previous

    def config(self, *args: Any) -> Config:
        return self.candidates[0] if self._forced is None else self._forced

    def __call__(self, *args: Any) -> Result:
        return self.launch(*args, **self.config(*args))
