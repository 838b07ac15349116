"""What releases stored: `v1/` is from commit 136327d, and `v2/` from f845abc.

The quantized experts and the accelerated layers in `v2/` are opened by the adapters' tests.
"""
