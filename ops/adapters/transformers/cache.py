"""`QuantizedCache`."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, DynamicCache, EncoderDecoderCache, PreTrainedConfig
from transformers.cache_utils import DYNAMIC_LAYER_TYPE_MAPPING, Cache, get_layer_types_and_kwargs

from ..._core import checks
from ..._torch_private.tensors import pytree
from .layers import QuantizedLayer, read_beams
from .options import grouped

_QUANTIZED_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")


class QuantizedCache(DynamicCache):
    """A cache for `generate()` that holds keys and values as codes, and writes each token in place.

    A model with `attn_implementation="fanout"` attends straight from the codes; any other gets them dequantized.
    Layers that hold more than keys and values, such as a state-space model's, stay as transformers makes them.
    With cross-attention it is an `EncoderDecoderCache`, which keeps the encoder's keys and values as floats.
    A backward that needs the gradient of cached keys or values raises, and so does a write to a layer's `keys`.

    Args:
        config: The model's.
        format: One of the formats of `ops.QTensor`.
        group_size: How many features of a token share a scale. `None` is all of them.
        symmetric: As for `ops.quantize`.

    Raises:
        TypeError: `config` is no model's config.
        RuntimeError: The format is unknown, `group_size` is not positive, or a float8 format is not symmetric.
        NotImplementedError: The model takes no cache, or only one of its own class.

    Example:
        >>> from ops.adapters.transformers import QuantizedCache
        >>> from transformers import LlamaConfig
        >>> cache = QuantizedCache(LlamaConfig(num_hidden_layers=1), "int4", group_size=32, symmetric=False)
        >>> _ = cache.update(torch.randn(1, 2, 5, 64), torch.randn(1, 2, 5, 64), 0)
        >>> cache.get_seq_length()
        5
    """

    def __new__(cls, config: Any = None, *args: Any, **kwargs: Any) -> "QuantizedCache":
        return super().__new__(_WithEncoder if cls is QuantizedCache and _attends_to_encoder(config) else cls)

    def __init__(
        self, config: PreTrainedConfig, format: str = "int8", group_size: int | None = None, symmetric: bool = True
    ) -> None:
        op = "QuantizedCache"
        if not isinstance(config, PreTrainedConfig):
            raise checks.wrong_type(op, "config", config, "a model's config")
        scheme = grouped(op, 4, format, group_size, symmetric)
        if not _takes_a_cache(config):
            raise NotImplementedError(f"{op}: {config.model_type} takes no cache, or only one of its own kind")
        if _attends_to_encoder(config) and not isinstance(self, EncoderDecoderCache):
            raise NotImplementedError(f"{op}: the subclass {type(self).__name__} has no room for cross-attention")
        layer_types, layer_options = get_layer_types_and_kwargs(config.get_text_config(decoder=True))
        layers = [
            QuantizedLayer(scheme, options.get("sliding_window"))
            if layer_type in _QUANTIZED_LAYER_TYPES
            else DYNAMIC_LAYER_TYPE_MAPPING[layer_type](**options)
            for layer_type, options in zip(layer_types, layer_options, strict=True)
        ]
        Cache.__init__(self, layers=layers)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        """As a `DynamicCache`: each layer's keys and values, dequantized, and its sliding window."""
        for layer in self.layers:
            window = getattr(layer, "sliding_window", None)
            yield layer.keys, layer.values, None if window is None else torch.tensor(window)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """Reads the indices once for all layers, and checks them before any layer changes."""
        filled = [layer for layer in self.layers if isinstance(layer, QuantizedLayer) and layer.stored]
        parents = read_beams(beam_idx, filled[0].sequences) if filled else None
        for layer in self.layers:
            if isinstance(layer, QuantizedLayer):
                layer.reorder_cache(beam_idx, parents)
            else:
                layer.reorder_cache(beam_idx)

    @property
    def nbytes(self) -> int:
        """Of all layers, with their spare capacity."""
        return _bytes_of(self.layers)


class _WithEncoder(EncoderDecoderCache, QuantizedCache):
    """Models look for an `EncoderDecoderCache`, and append the encoder's keys to the decoder's in any other."""

    def __init__(self, config: PreTrainedConfig, *args: Any, **kwargs: Any) -> None:
        QuantizedCache.__init__(self, config, *args, **kwargs)
        decoder = QuantizedCache.__new__(QuantizedCache)
        Cache.__init__(decoder, layers=self.layers)
        EncoderDecoderCache.__init__(self, decoder, DynamicCache())

    @property
    def nbytes(self) -> int:
        return _bytes_of(self.layers + self.cross_attention_cache.layers)


def prepare_generation(model: Any, generation_config: Any, cache: Any) -> None:
    """Before `generate()` uses a cache that it was given, if that is ours."""
    if not isinstance(getattr(cache, "self_attention_cache", cache), QuantizedCache):
        return
    if model.config.is_encoder_decoder and not isinstance(cache, EncoderDecoderCache):
        raise RuntimeError(
            f"QuantizedCache: {type(model).__name__} has an encoder, but the cache was made for a decoder alone; "
            "make it from model.config"
        )
    generation_config.use_cache = True  # Or else each step would append the whole sequence again.


def _attends_to_encoder(config: Any) -> bool:
    return bool(getattr(config, "is_encoder_decoder", False) or getattr(config, "add_cross_attention", False))


def _takes_a_cache(config: PreTrainedConfig) -> bool:
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if not hasattr(model_class, "_supports_default_dynamic_cache"):
        return True
    arguments = inspect.signature(model_class.forward).parameters
    return model_class._supports_default_dynamic_cache() and ("cache" in arguments or "past_key_values" in arguments)


def _bytes_of(layers: list[Any]) -> int:
    leaves = pytree.tree_leaves([vars(layer) for layer in layers])
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor))
