"""What `torch.nn.Module` has no public hook for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class FixedDtypeModule(torch.nn.Module):
    """Its buffers follow a module to other devices, and ignore its casts.

    `to`, `half`, `type`, `to_empty` and their kin all reach a child through `_apply` alone.
    """

    def converted(self, buffer: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
        """What takes the place of `buffer`."""
        result = convert(buffer)
        return result if result.dtype == buffer.dtype else buffer.to(result.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(lambda buffer: self.converted(buffer, fn), recurse)
