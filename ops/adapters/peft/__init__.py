"""LoRA on the float or quantized experts of a Hugging Face model, through peft."""

import importlib.util

if importlib.util.find_spec("peft") is None:
    raise ImportError("ops.adapters.peft needs peft; install the extra `fanout-ops[peft]`")

import peft as _peft
from packaging.version import Version as _Version

if _Version(_peft.__version__).release < (0, 22):
    raise ImportError(
        f"ops.adapters.peft needs peft 0.22 or later, found {_peft.__version__}; install the extra `fanout-ops[peft]`"
    )

from .lora import add_lora, load_lora

__all__ = ["add_lora", "load_lora"]
