"""GPU kernels and their launchers. A launcher takes tensors and an explicit config, and returns new tensors."""
