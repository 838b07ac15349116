"""Kernels of the segment ops."""
