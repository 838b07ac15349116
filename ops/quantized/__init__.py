"""Quantized tensors and their exact copies."""
