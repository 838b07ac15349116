"""What releases stored of `quantize`."""

import torch

from ._migrations import register

register(
    {
        "quantize_with_scale_dtype(Tensor x, int symmetric, str format, int[] block_shape, ScalarType scale_dtype) "
        "-> (Tensor, Tensor, Tensor)": lambda *args: torch.ops.fanout.quantize.default(*args),
    }
)
