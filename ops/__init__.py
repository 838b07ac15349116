"""Fast segment reductions, quantized repeats and branch dispatch for PyTorch.

The names in `__all__` are the public interface. Every module below is private.
"""

from ._backend import use_backend

__all__ = ["use_backend"]
