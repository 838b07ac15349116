"""The CPU back end: the decoding kernel with its candidate configs."""

from autotune import Bucket

from ...._core.backends import tuned_by
from ...._cpu.simd import LANES
from ....quantized.formats import WHOLE
from .. import Launcher, Layout, Problem
from . import decode

_CANDIDATES = tuple(map(decode.Config, (512, 128, 2048)))
_KERNEL = tuned_by("llvmlite", decode)("quantized_attention", decode.prepare, _CANDIDATES)


def supports(layout: Layout) -> bool:
    """Whether the features fill SIMD vectors, each of which has one scale."""
    block = layout.block_shape[3]
    has_whole_vectors = block == WHOLE or block >= layout.features or block % LANES == 0
    return layout.format.bits <= 8 and layout.features % LANES == 0 and has_whole_vectors


def bind(bucket: Bucket, problem: Problem) -> Launcher:
    return _KERNEL.bind(bucket, problem)
