"""Kernels of the quantized ops."""
