"""A quantized cache and quicker experts for Hugging Face models.

Importing this registers `"fanout"` as an `attn_implementation`, as an `experts_implementation`, and as the method by
which `from_pretrained` loads quantized experts.
"""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ImportError("ops.adapters.transformers needs transformers; install the extra `fanout-ops[transformers]`")

import transformers as _transformers
from packaging.version import Version as _Version

if _Version(_transformers.__version__).release < (5, 27):
    raise ImportError(
        f"ops.adapters.transformers needs transformers 5.27 or later, found {_transformers.__version__}; "
        "install the extra `fanout-ops[transformers]`"
    )

from . import attention, hooks  # noqa: F401
from .cache import QuantizedCache, quantize_cache
from .loading import load_quantized
from .quantizing import quantize_experts

__all__ = ["QuantizedCache", "load_quantized", "quantize_cache", "quantize_experts"]
