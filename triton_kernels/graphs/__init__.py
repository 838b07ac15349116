"""Kernels of the ops on graphs."""

from . import dots

__all__ = ["dots"]
