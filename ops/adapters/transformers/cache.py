"""`QuantizedCache`."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.cache_utils import DYNAMIC_LAYER_TYPE_MAPPING, Cache, get_layer_types_and_kwargs

from ..._core import checks
from ..._torch_private.tensors import pytree
from .layers import QuantizedLayer
from .options import grouped

_QUANTIZED_KINDS = ("full_attention", "sliding_attention", "chunked_attention")


class QuantizedCache(Cache):
    """A cache for `generate()` that holds keys and values as codes, and writes each token in place.

    A model with `attn_implementation="fanout"` attends straight from the codes; any other gets them dequantized.
    Layers that hold more than keys and values, such as a state-space model's, stay as transformers makes them.
    No gradient reaches the keys and values that pass through it. It serves one model until `reset()`.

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
            raise checks.wrong_type(op, "config", config, "a model's config")
        scheme = grouped(op, 4, format, group_size, symmetric)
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

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        """As a `DynamicCache`: each layer's keys and values, dequantized, and its sliding window."""
        for layer in self.layers:
            window = getattr(layer, "sliding_window", None)
            yield layer.keys, layer.values, None if window is None else torch.tensor(window)

    @property
    def nbytes(self) -> int:
        """Of all layers, with their spare room."""
        leaves = pytree.tree_leaves([vars(layer) for layer in self.layers])
        return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor))
