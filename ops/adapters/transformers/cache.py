"""`QuantizedCache`."""

from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.cache_utils import DYNAMIC_LAYER_TYPE_MAPPING, Cache, get_layer_types_and_kwargs

from ..._core import checks as _checks
from ..._torch_private.tensors import pytree
from ...quantized import checks
from ...quantized.formats import WHOLE
from .layers import QuantizedLayer

_QUANTIZED_KINDS = ("full_attention", "sliding_attention", "chunked_attention")


class QuantizedCache(Cache):
    """A cache for `generate()` that holds keys and values as codes, and writes each token in place.

    A model with `attn_implementation="fanout"` attends straight from the codes; any other gets them dequantized.
    Layers that hold more than keys and values, such as a state-space model's, stay as transformers makes them.

    Args:
        config: The model's.
        format: One of the formats of `ops.QTensor`.
        group_size: How many features of a token share a scale. `None` is all of them.
        symmetric: As for `ops.quantize`.

    Raises:
        TypeError: `config` is no model's config.
        RuntimeError: The format is unknown, `group_size` is not positive, or a float8 format is not symmetric.

    Example:
        >>> from ops.adapters.transformers import QuantizedCache
        >>> from transformers import LlamaConfig
        >>> cache = QuantizedCache(LlamaConfig(num_hidden_layers=1), "int4", group_size=32, symmetric=False)
        >>> _ = cache.update(torch.randn(1, 2, 5, 64), torch.randn(1, 2, 5, 64), 0)
        >>> cache.get_seq_length()
        5
    """

    def __init__(
        self, config: PreTrainedConfig, format: str = "int8", group_size: int | None = None, symmetric: bool = True
    ) -> None:
        op = "QuantizedCache"
        if not isinstance(config, PreTrainedConfig):
            raise _checks.wrong_type(op, "config", config, "a model's config")
        _checks.flag(op, "symmetric", symmetric)
        if group_size is not None and (group_size := _checks.integer(op, "group_size", group_size)) < 1:
            raise RuntimeError(f"{op}: group_size is {group_size}, expected at least 1, or None")
        scheme: dict[str, Any] = {
            "format": format,
            "block_shape": (1, 1, 1, group_size or WHOLE),
            "symmetric": symmetric,
        }
        checks.scheme(op, 4, **scheme, scale_dtype=torch.float32)
        decoder = config.get_text_config(decoder=True)
        # Doge computes on its values, and then also hands them to attention.
        may_hand_over_codes = decoder.model_type != "doge"
        layers = [
            QuantizedLayer(scheme, options.get("sliding_window"), may_hand_over_codes)
            if kind in _QUANTIZED_KINDS
            else DYNAMIC_LAYER_TYPE_MAPPING[kind](**options)
            for kind, options in zip(*get_layer_types_and_kwargs(decoder), strict=True)
        ]
        super().__init__(layers=layers)

    @property
    def nbytes(self) -> int:
        """Of all layers, with their spare room."""
        leaves = pytree.tree_leaves([vars(layer) for layer in self.layers])
        return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor))
