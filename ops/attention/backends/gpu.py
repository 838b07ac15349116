"""The Triton back end: the decoding kernel with its candidate configs."""

from autotune import Bucket

from ..._core.backends import tuned_by
from ..._core.gpu import attention as kernels
from ...quantized.formats import WHOLE
from . import Launcher, Layout, Problem

_ONE_BLOCK = 1 << 30
_CANDIDATES = (
    kernels.decode.Config(tile=64, programs=512, num_warps=4),
    kernels.decode.Config(tile=64, programs=256, num_warps=4),
    kernels.decode.Config(tile=128, programs=256, num_warps=8),
    kernels.decode.Config(tile=32, programs=1024, num_warps=4),
    kernels.decode.Config(tile=32, programs=1024, num_warps=2),
)


def _kernel_layout(layout: Layout) -> kernels.decode.Layout:
    return kernels.decode.Layout(
        format=layout.format.name,
        bits=layout.format.bits,
        features=layout.features,
        block_shape=tuple(_ONE_BLOCK if block == WHOLE else min(block, _ONE_BLOCK) for block in layout.block_shape),
        scale_dtypes=tuple(dtype for dtype in (layout.scale_dtype, layout.zero_point_dtype) if dtype is not None),
    )


def _prepare(config: kernels.decode.Config, problem: Problem) -> Launcher:
    return kernels.decode.prepare(
        config,
        device=problem.device,
        dtype=problem.dtype,
        rows=problem.rows,
        key_layout=_kernel_layout(problem.keys),
        value_layout=_kernel_layout(problem.values),
        mask_dtype=problem.mask_dtype,
        has_lengths=problem.has_lengths,
        causal=problem.causal,
    )


_KERNEL = tuned_by("triton", kernels)("quantized_attention", _prepare, _CANDIDATES)


def supports(layout: Layout) -> bool:
    return layout.format.bits <= 8 and layout.features <= kernels.decode.MAX_FEATURES


def bind(bucket: Bucket, problem: Problem) -> Launcher:
    return _KERNEL.bind(bucket, problem)
