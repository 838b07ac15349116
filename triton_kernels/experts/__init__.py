"""Kernels of `switch_rows` and `switch_linear`."""

from . import linear, matmul, parameter_grads, rows, weights

__all__ = ["linear", "matmul", "parameter_grads", "rows", "weights"]
