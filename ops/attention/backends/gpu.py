"""The Triton back end: the launcher with its candidate configs."""

from typing import Any

from torch import Tensor

from autotune import config_first

from ..._core.backends import tuned_by
from ..._core.dtypes import as_integers
from ..._core.gpu import attention as kernels
from ...quantized.formats import FORMATS, WHOLE
from ...quantized.parts import Parts

_ONE_BLOCK = 1 << 30


def attends_to(cache: Parts) -> bool:
    return FORMATS[cache.format].bits <= 8 and cache.shape[3] <= kernels.decode.MOST_FEATURES


def _side(cache: Parts) -> Any:
    data, _, format, (scale, zero_point, block_shape) = cache
    scales, blocks = (
        (scale,) if zero_point is None else (scale, zero_point),
        [_ONE_BLOCK if block == WHOLE else min(block, _ONE_BLOCK) for block in block_shape],
    )
    return kernels.decode.Side(as_integers(data), scales, tuple(blocks), format, FORMATS[format].bits, cache.shape[3])


def _attend(config: Any, query: Tensor, keys: Parts, values: Parts, *args: Any) -> Tensor:
    return kernels.decode.attend(config, query, _side(keys), _side(values), *args)


_PARTS = (
    kernels.decode.Config(tile=64, programs=512, num_warps=4),
    kernels.decode.Config(tile=64, programs=256, num_warps=4),
    kernels.decode.Config(tile=128, programs=256, num_warps=8),
    kernels.decode.Config(tile=32, programs=1024, num_warps=4),
    kernels.decode.Config(tile=32, programs=1024, num_warps=2),
)

bind_attention = tuned_by("triton", kernels)("quantized_attention", config_first(_attend), _PARTS).bind
