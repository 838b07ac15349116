"""Attention that reads quantized keys and values."""
