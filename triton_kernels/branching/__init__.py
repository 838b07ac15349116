"""Kernels of the branching ops."""
