"""A GPU that is not there. CPU tensors take every branch of a CUDA tensor, down to Triton's own C launcher."""

from .device import Device, stand_in
from .libcuda import LIMITS

__all__ = ["LIMITS", "Device", "stand_in"]
