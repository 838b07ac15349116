"""`replace_aten`: our kernels behind `torch.segment_reduce`."""

import threading
import warnings
from typing import Any, Self

import torch
from torch import Tensor

from .._torch_private import dispatcher
from ..segments.reduce import segment_reduce, segment_reduce_backward

_lock = threading.Lock()
_handles: set["Replacement"] = set()
_libraries: list[torch.library.Library] = []  # One while there is any handle.


def _forward(data: Tensor, reduce: str, *, indices: Tensor | None = None, **options: Any) -> Tensor:
    if indices is not None:  # ATen's autograd formula would lose them.
        raise RuntimeError("torch.segment_reduce: indices are not supported; call ops.segment_reduce for them")
    return segment_reduce(data.detach(), reduce, **options)


class Replacement:
    """What `replace_aten` returns. ATen's kernels are back once every handle has been removed, in any order."""

    def remove(self) -> None:
        with _lock:
            _handles.discard(self)
            if not _handles and _libraries:
                dispatcher.unregister(_libraries.pop())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def replace_aten() -> Replacement:
    """Sends `torch.segment_reduce` and its backward to our kernels, in the whole process, eager and compiled.

    It takes effect at once, and lasts until the handle's `remove()` or the end of a `with` block. Only the kernels are
    replaced, so ATen's autograd stays, with no second derivative.

    Example:
        >>> with ops.replace_aten():
        ...     torch.segment_reduce(torch.ones(1000, dtype=torch.bfloat16), "sum", lengths=torch.tensor([1000]))
        tensor([1000.], dtype=torch.bfloat16)
    """
    handle = Replacement()
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        if not _libraries:
            library = torch.library.Library("aten", "IMPL")
            for device in ("CPU", "CUDA"):
                library.impl("segment_reduce", _forward, device)
                library.impl("_segment_reduce_backward", segment_reduce_backward, device)
            _libraries.append(library)
        _handles.add(handle)
    return handle
