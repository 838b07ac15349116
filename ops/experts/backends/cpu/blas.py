"""From what length a run of rows is quicker in torch's matmul than in ours. It follows from the processor."""

import functools

import torch

from ...._cpu.jit import processor_has

BY_PROCESSOR = 0
NEVER = 1 << 40


@functools.cache
def shortest_for_torch(blas_from: int, dtype: torch.dtype) -> int:
    """A config's `blas_from`, with `BY_PROCESSOR` worked out."""
    if blas_from != BY_PROCESSOR:
        return blas_from
    if dtype == torch.float64:  # A tile of these does not fit the registers.
        return 9
    if processor_has({torch.bfloat16: "amx-bf16", torch.float16: "amx-fp16"}.get(dtype, "")):
        return 16
    return NEVER if processor_has("avx2") else 64  # Our tile is shaped for AVX2 and AVX-512.
