"""Chooses, stores and warms the launch configs of registered kernels. It knows no op."""

from .kernel import Kernel, kernels, size_bucket
from .recording import is_recording, record
from .workloads import workload

__all__ = ["Kernel", "is_recording", "kernels", "record", "size_bucket", "workload"]
