"""`QuantizedCache` and `quantize_cache`."""

import inspect
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    DynamicCache,
    EncoderDecoderCache,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.cache_utils import (
    DYNAMIC_LAYER_TYPE_MAPPING,
    STATIC_LAYER_TYPE_MAPPING,
    Cache,
    get_layer_types_and_kwargs,
)
from transformers.generation.configuration_utils import ALL_STATIC_CACHE_IMPLEMENTATIONS

from ..._core import checks
from ..._torch_private.tensors import pytree
from .fixed_layer import FixedLayer
from .forward_pass import ForwardPass
from .layers import OP, QuantizedLayer, Scheme, crop_layers, read_beams
from .options import NAME, grouped
from .support import switch_attention

_QUANTIZED_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
_FIXED_IMPLEMENTATIONS = tuple(name for name in ALL_STATIC_CACHE_IMPLEMENTATIONS if "offloaded" not in name)
_SCHEME = "_fanout_cache_scheme"  # The attribute by which `quantize_cache` marks a model.

_Model = TypeVar("_Model", bound=torch.nn.Module)


class QuantizedCache(DynamicCache):
    """A cache for `generate()` that holds keys and values as codes, and writes each token in place.

    Keys have a scale and an offset for each channel and 32 tokens, values have scales for each token, and the newest
    16 to 47 tokens stay floats. A prompt attends to its own exact keys.
    A model with `attn_implementation="fanout"` attends straight from the codes; any other gets them dequantized.
    Layers that hold more than keys and values, such as a state-space model's, stay as transformers makes them.
    With cross-attention it is an `EncoderDecoderCache`, which keeps the encoder's keys and values as floats.
    A backward that needs the gradient of cached keys or values raises, and so does a write to a layer's `keys`.

    Args:
        config: The model's.
        format: One of the formats of `ops.QTensor`.
        group_size: How many features of a value share a scale. `None` is all of them, or 32 for codes of under 8 bits.
        symmetric: Whether values have no offsets.
        max_cache_len: A fixed size in tokens, with which a decoding step compiles once and needs no sync. A token
            beyond it is a `RuntimeError`. By default the cache grows.

    Raises:
        TypeError: `config` is no model's config.
        RuntimeError: The format is unknown, a size is not positive, or a float8 format is not symmetric.
        NotImplementedError: The model takes no cache, or only one of its own class.

    Example:
        >>> from ops.adapters.transformers import QuantizedCache
        >>> from transformers import LlamaConfig
        >>> cache = QuantizedCache(LlamaConfig(num_hidden_layers=1), "int4")
        >>> _ = cache.update(torch.randn(1, 2, 5, 64), torch.randn(1, 2, 5, 64), 0)
        >>> cache.get_seq_length()
        5
    """

    def __new__(cls, config: Any = None, *args: Any, **kwargs: Any) -> "QuantizedCache":
        return super().__new__(_WithEncoder if cls is QuantizedCache and _attends_to_encoder(config) else cls)

    def __init__(
        self,
        config: PreTrainedConfig,
        format: str = "int8",
        group_size: int | None = None,
        symmetric: bool = True,
        *,
        max_cache_len: int | None = None,
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise checks.wrong_type(OP, "config", config, "a model's config")
        scheme = _checked_scheme(OP, format, group_size, symmetric)
        if max_cache_len is not None:
            max_cache_len = checks.integer(OP, "max_cache_len", max_cache_len)
            if max_cache_len < 1:
                raise RuntimeError(f"{OP}: max_cache_len must be at least 1, got {max_cache_len}")
        _gains(OP, config)
        if _attends_to_encoder(config) and not isinstance(self, EncoderDecoderCache):
            raise NotImplementedError(f"{OP}: the subclass {type(self).__name__} has no room for cross-attention")
        described = zip(*get_layer_types_and_kwargs(config.get_text_config(decoder=True)), strict=True)
        Cache.__init__(self, layers=[_new_layer(name, own, scheme, max_cache_len) for name, own in described])

    def _quantized_layers(self) -> list[QuantizedLayer]:
        return [layer for layer in self.layers if isinstance(layer, QuantizedLayer)]

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        """As a `DynamicCache`: each layer's keys and values, dequantized, and its sliding window."""
        for layer in self.layers:
            window = getattr(layer, "sliding_window", None)
            yield layer.keys, layer.values, None if window is None else torch.tensor(window)

    def crop(self, tokens_to_remove: int) -> None:
        """Checks that each quantized layer can take the tokens back, before any layer changes."""
        others = [layer for layer in self.layers if not isinstance(layer, QuantizedLayer)]
        crop_layers(self._quantized_layers(), tokens_to_remove, others)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Reads the indices once for all layers, and checks them before any layer changes."""
        filled = [layer for layer in self._quantized_layers() if layer.is_initialized]
        parents = read_beams(beam_idx, filled) if filled else None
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


def quantize_cache(
    model: _Model, format: str = "int8", *, group_size: int | None = None, symmetric: bool = True
) -> _Model:
    """Changes a model in place, so that each `generate()` that is given no cache makes a new `QuantizedCache`.

    It also sets `attn_implementation="fanout"`, or warns that the model keeps its own attention. With
    `cache_implementation="static"` the cache has a fixed size, and compiles. A call that asks for another
    implementation, or for `use_cache=False`, gets that. `save_pretrained` stores nothing of this. A model with no
    layer that can be quantized stays as it is, with a warning.

    Args:
        model: One of transformers, or a module that holds one, such as peft's.
        format, group_size, symmetric: As for `QuantizedCache`.

    Returns:
        The model.

    Raises:
        TypeError: `model` holds no model of transformers.
        RuntimeError, NotImplementedError: As from `QuantizedCache`. The model stays as it was.

    Example:
        >>> from ops.adapters.transformers import quantize_cache
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = quantize_cache(GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=1, n_head=2)).eval(), "int4")
        >>> output = model.generate(torch.tensor([[1, 2]]), max_new_tokens=2, return_dict_in_generate=True)
        >>> type(output.cache).__name__
        'QuantizedCache'
    """
    op = "quantize_cache"
    models = _outermost_models(model) if isinstance(model, torch.nn.Module) else []
    if not models:
        raise checks.wrong_type(op, "model", model, "a model of transformers")
    scheme = _checked_scheme(op, format, group_size, symmetric)
    gaining = []
    for each in models:
        if not each.can_generate():
            warnings.warn(f"{op} has no effect on {type(each).__name__}: it does not generate", stacklevel=2)
        elif _gains(op, each.config):
            gaining.append(each)
    for each in gaining:
        parts = [part for part in each.modules() if isinstance(part, PreTrainedModel)]
        switch_attention(op, parts)
        for part in parts:  # Some models leave `generate()` to one of these.
            setattr(part, _SCHEME, tuple(scheme))
    return model


def _outermost_models(module: torch.nn.Module) -> list[Any]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return [model for child in module.children() for model in _outermost_models(child)]


def prepare_generation(model: Any, generation_config: Any, model_kwargs: dict[str, Any], max_length: int) -> bool:
    """Before `generate()` looks for a cache. Gives whether this has made one, as `quantize_cache` has asked."""
    is_made = model_kwargs.get("cache") is None and _wants_our_cache(model, generation_config)
    if is_made:
        is_fixed = generation_config.cache_implementation in _FIXED_IMPLEMENTATIONS
        size = _fixed_size(model, generation_config, max_length) if is_fixed else None
        model_kwargs["cache"] = QuantizedCache(model.config, *getattr(model, _SCHEME), max_cache_len=size)
        if generation_config.is_assistant:
            drafts = generation_config.num_assistant_tokens
            model_kwargs["cache"].activate_past_recording(recurrent_states_to_keep=drafts)
    cache = model_kwargs.get("cache")
    if isinstance(getattr(cache, "self_attention_cache", cache), QuantizedCache):
        if model.config.is_encoder_decoder and not isinstance(cache, EncoderDecoderCache):
            raise RuntimeError(
                f"{OP}: {type(model).__name__} has an encoder, but the cache was made for a decoder alone; "
                "make it from model.config"
            )
        generation_config.use_cache = True  # Or else each step would append the whole sequence again.
    return is_made


def _fixed_size(model: Any, generation_config: Any, max_length: int) -> int:
    """As for a `StaticCache` it never shrinks, so that a shorter call runs the graph of an earlier one."""
    max_length += generation_config.prompt_lookup_num_tokens or 0  # Its last drafts may go beyond the end.
    size = max(max_length, generation_config.max_cache_len or 0, getattr(model, "_previous_max_cache_length", 0))
    model._previous_max_cache_length = size
    return size


def _wants_our_cache(model: Any, generation_config: Any) -> bool:
    """A checkpoint's `use_cache=False` is a leftover of training, but a caller's is meant."""
    is_refused = generation_config.use_cache is False and model.generation_config.use_cache is not False
    is_plain = generation_config.cache_implementation in (None, "dynamic", *_FIXED_IMPLEMENTATIONS)
    return hasattr(model, _SCHEME) and is_plain and not is_refused and model._supports_default_dynamic_cache()


def prepare_forward(cache: Any, config: Any, queries: int, mask: Any) -> None:
    """Tells the layers, if the cache is ours, what `update` is not given: who attends, and which tokens are padding."""
    if isinstance(cache, EncoderDecoderCache):
        cache = cache.self_attention_cache
    layers = cache._quantized_layers() if isinstance(cache, QuantizedCache) else []
    if not layers:
        return
    is_needed = mask is None or any(layer.needs_mask(queries) for layer in layers)
    live = layers[0].live_tokens(mask, queries) if is_needed else None
    forward = ForwardPass(config._attn_implementation == NAME, queries, live)
    for layer in layers:
        layer.begin(forward)


def _checked_scheme(op: str, format: str, group_size: int | None, symmetric: bool) -> Scheme:
    block_shape = grouped(op, 1, format, group_size, symmetric)["block_shape"]
    return Scheme(format, None if group_size is None else block_shape[0], symmetric)


def _new_layer(layer_type: str, options: dict[str, Any], scheme: Scheme, max_cache_len: int | None) -> Any:
    if layer_type in _QUANTIZED_LAYER_TYPES:
        window = options.get("sliding_window")
        return QuantizedLayer(scheme, window) if max_cache_len is None else FixedLayer(scheme, window, max_cache_len)
    if max_cache_len is None:
        return DYNAMIC_LAYER_TYPE_MAPPING[layer_type](**options)
    if layer_type not in STATIC_LAYER_TYPE_MAPPING:
        raise NotImplementedError(f"{OP}: a layer of type {layer_type} has no fixed size; leave out max_cache_len")
    return STATIC_LAYER_TYPE_MAPPING[layer_type](max_cache_len=max_cache_len, **options)


def _gains(op: str, config: PreTrainedConfig) -> bool:
    """Whether any layer can be quantized. If none can there is a warning, and an error if the model takes no cache."""
    if not _takes_a_cache(config):
        raise NotImplementedError(f"{op}: {config.model_type} takes no cache, or only one of its own kind")
    layer_types, _ = get_layer_types_and_kwargs(config.get_text_config(decoder=True))
    if any(layer_type in _QUANTIZED_LAYER_TYPES for layer_type in layer_types):
        return True
    warnings.warn(
        f"{op} has no effect on {config.model_type}: none of its layers can be quantized, as none holds only keys and "
        f"values ({', '.join(dict.fromkeys(layer_types))})",
        stacklevel=3,
    )
    return False


def _attends_to_encoder(config: Any) -> bool:
    return bool(getattr(config, "is_encoder_decoder", False) or getattr(config, "add_cross_attention", False))


def _takes_a_cache(config: PreTrainedConfig) -> bool:
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if not hasattr(model_class, "_supports_default_dynamic_cache"):
        return True
    arguments = inspect.signature(model_class.forward).parameters
    return model_class._supports_default_dynamic_cache() and ("cache" in arguments or "past_key_values" in arguments)


def _bytes_of(layers: list[Any]) -> int:
    leaves = pytree.tree_leaves([vars(layer) for layer in layers if not isinstance(layer, QuantizedLayer)])
    floats = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))
    return floats + sum(layer.nbytes for layer in layers if isinstance(layer, QuantizedLayer))
