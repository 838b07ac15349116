"""Chooses, stores and warms the launch configs of registered kernels. It knows no op."""

from .kernel import Bucket, Kernel, Launcher, config_first, is_felt, kernels, size_bucket
from .recording import record
from .workloads import workload

__all__ = ["Bucket", "Kernel", "Launcher", "config_first", "is_felt", "kernels", "record", "size_bucket", "workload"]
