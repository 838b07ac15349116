"""Chooses, stores and warms the launch configs of registered kernels. It knows no op."""

from .kernel import Kernel, size_bucket

__all__ = ["Kernel", "size_bucket"]
