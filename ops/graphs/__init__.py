"""Message passing over a graph's edges: SpMM and SDDMM."""
