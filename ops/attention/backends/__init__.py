"""Attention on Triton, on the CPU and in plain torch."""
