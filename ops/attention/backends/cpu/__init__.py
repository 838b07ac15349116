"""The CPU back end: the kernel with its candidate configs."""

from autotune import config_first

from ...._core.backends import tuned_by
from . import decode
from .decode import attends_to  # noqa: F401

_PARTS = tuple(map(decode.Config, (512, 128, 2048)))

bind_attention = tuned_by("llvmlite", decode)("quantized_attention", config_first(decode.attend), _PARTS).bind
