"""Exact copies of quantized tensors."""

__all__: list[str] = []
