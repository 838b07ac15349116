"""Chooses, stores and warms the launch configs of registered kernels. It knows no op."""

from .kernel import Bucket, Kernel, Launcher, config_first, is_worth_tuning, kernels, size_bucket
from .recording import record
from .workloads import workload

__all__ = [
    "Bucket",
    "Kernel",
    "Launcher",
    "config_first",
    "is_worth_tuning",
    "kernels",
    "record",
    "size_bucket",
    "workload",
]
