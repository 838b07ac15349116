"""Fast segment reductions, quantized repeats and branch dispatch for PyTorch.

The names in `__all__` are the public interface. Every module below is private.
"""

from . import branching, compat, quantized, segments
from ._backend import use_backend
from .branching import *  # noqa: F403
from .quantized import *  # noqa: F403
from .segments import *  # noqa: F403

__all__ = ["compat", "use_backend", *segments.__all__, *quantized.__all__, *branching.__all__]
