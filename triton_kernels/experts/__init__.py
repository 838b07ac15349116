"""Kernels of `switch_rows` and `switch_linear`."""

from . import linear, parameter_grads, rows, tiles, weights

__all__ = ["linear", "parameter_grads", "rows", "tiles", "weights"]
