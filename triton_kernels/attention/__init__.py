"""Kernels of attention over quantized keys and values, and of writing a KV cache."""

from . import cache, cache_layout, codes, decode, split_k, tiles, write

__all__ = ["cache", "cache_layout", "codes", "decode", "split_k", "tiles", "write"]
