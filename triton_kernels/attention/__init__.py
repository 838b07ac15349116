"""Kernels of attention over quantized keys and values."""

from . import decode

__all__ = ["decode"]
