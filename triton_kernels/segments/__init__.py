"""Kernels of the segment ops."""

from . import dots, fold, spread, tiling, vetting

__all__ = ["dots", "fold", "spread", "tiling", "vetting"]
