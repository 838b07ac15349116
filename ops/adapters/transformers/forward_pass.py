"""How a layer of a `QuantizedCache` learns which tokens are padding, and whether our attention will read it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


class ForwardPass(NamedTuple):
    """What the latest forward pass has told the cache, as it made its mask."""

    takes_codes: bool = False  # Whether the model's attention is ours.
    queries: int = 0
    live: Tensor | None = None  # `[batch, positions]`, false for padding.


FLOAT_KEYS: Any = WeakIdKeyDictionary()  # Those of layers that no mask has told who attends, each with its layer.


def notice_reader(keys: Tensor) -> None:
    """Our attention calls this with its floats. If they are a layer's own, it gets that layer's codes from now on.

    This serves code that calls a model's layers by itself, or makes its own masks.
    """
    if not torch.compiler.is_compiling() and FLOAT_KEYS and keys in FLOAT_KEYS:
        FLOAT_KEYS.pop(keys).forward_pass = ForwardPass(takes_codes=True)
