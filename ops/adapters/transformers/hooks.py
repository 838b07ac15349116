"""The methods of transformers that importing the adapter wraps, because transformers has no hook for the purpose.

Each wrapper passes straight through for a model that neither asks for `"fanout"` nor has our cache or our codes.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers import GenerationMixin, PreTrainedModel, masking_utils, modeling_utils
from transformers.distributed.expert_parallel import EpDispatchExpertsParallel
from transformers.generation.continuous_batching import ContinuousBatchingManager

from . import checkpoints, parallel, support
from .cache import prepare_forward, prepare_generation
from .expert_weights import codes_of, is_experts, is_key_of_codes, refuse_lost_factors
from .loading import Reader, Request
from .options import NAME


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces `owner.name` by the decorated function, which gets the original before the call's arguments."""

    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)

    return install


@_around(PreTrainedModel, "get_correct_attn_implementation")
def _choose_attention(original: Any, model: Any, *args: Any, **kwargs: Any) -> str:
    """transformers lets any model take any registered name."""
    implementation = original(model, *args, **kwargs)
    return support.choose_attention(model) if implementation == NAME else implementation


@_around(ContinuousBatchingManager, "switch_to_cb_friendly_attn")
def _batch_with_sdpa(original: Any, manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """Continuous batching has a paged cache of floats and a fixed list of names. It restores ours when it stops."""
    is_ours = model.config._attn_implementation == NAME
    if is_ours:
        model.set_attn_implementation("sdpa")
    original(manager, model, *args, **kwargs)
    if is_ours:
        manager._original_attn_impl = NAME


@_around(GenerationMixin, "_prepare_cache_for_generation")
def _prepare_cache(
    original: Any,
    model: Any,
    generation_config: Any,
    model_kwargs: Any,
    generation_mode: Any,
    batch_size: int,
    max_cache_length: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`generate()` makes only its own caches, and takes any other on trust, even under `use_cache=False`."""
    if prepare_generation(model, generation_config, model_kwargs, max_cache_length):
        return None
    given = (generation_config, model_kwargs, generation_mode, batch_size, max_cache_length)
    return original(model, *given, *args, **kwargs)


@_around(masking_utils, "_preprocess_mask_arguments")
def _prepare_forward(
    original: Any, config: Any, inputs_embeds: Any, attention_mask: Any, cache: Any, *args: Any, **kwargs: Any
) -> Any:
    """A cache is told nothing of the padding, or of the attention that reads it. Every mask is made through here."""
    encoder_states = args[2] if len(args) > 2 else kwargs.get("encoder_hidden_states")
    if cache is not None and encoder_states is None:
        prepare_forward(cache, config, inputs_embeds.shape[1], attention_mask)
    return original(config, inputs_embeds, attention_mask, cache, *args, **kwargs)


@_around(PreTrainedModel, "post_init")
def _notice_experts_at_load(original: Any, model: Any) -> None:
    """transformers accepts an `experts_implementation` that no module of the model reads."""
    original(model)
    if model.config._experts_implementation == NAME:
        support.notice_unserved_experts(model)


@_around(PreTrainedModel, "set_experts_implementation")
def _notice_experts_later(original: Any, model: Any, experts_implementation: Any) -> None:
    original(model, experts_implementation)
    requested = (
        experts_implementation.values() if isinstance(experts_implementation, dict) else [experts_implementation]
    )
    if NAME in requested:
        support.notice_unserved_experts(model)


@_around(PreTrainedModel, "save_pretrained")
def _save(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """A config may be shared or be that of a part, so only the modules know what is quantized."""
    with checkpoints.described(model):
        return original(model, *args, **kwargs)


@_around(modeling_utils, "remove_tied_weights_from_state_dict")
def _add_stubs(original: Any, state_dict: dict[str, Any], model: Any) -> dict[str, Any]:
    """Every state that is saved passes here, once its shards are gathered. That of an adapter has no codes."""
    has_codes = any(map(is_key_of_codes, state_dict))
    return original(state_dict, model) | (checkpoints.stubs(model) if has_codes else {})


@_around(modeling_utils, "revert_weight_conversion")
def _keep_stubs_unsplit(original: Any, model: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Saving cuts whatever has the name of an experts' weight into one tensor for each expert."""
    stubs = {name: state_dict[name] for name in checkpoints.stubs(model) if name in state_dict}
    if not stubs:
        return original(model, state_dict)
    return original(model, {name: tensor for name, tensor in state_dict.items() if name not in stubs}) | stubs


@_around(modeling_utils, "get_hf_quantizer")
def _choose_reader(
    original: Any, config: Any, request: Any, device_map: Any, weights_only: bool, *args: Any, **kwargs: Any
) -> Any:
    """A checkpoint's own scheme would win over that of `load_quantized`."""
    if isinstance(request, Request):
        if (reader := request.reader(config, weights_only)) is not None:
            return reader, config, device_map
        request = None
    return original(config, request, device_map, weights_only, *args, **kwargs)


@_around(PreTrainedModel, "_load_pretrained_model")
def _load_from_reader(
    original: Any, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kwargs: Any
) -> Any:
    """A quantizer cannot give the tensors to load. Without files, what is offloaded is written anew, as it must be."""
    reader = load_config.hf_quantizer
    if isinstance(reader, Reader) and reader.state is not None:
        state_dict, load_config = reader.take(load_config)
        checkpoint_files = None
    return original(model, state_dict, checkpoint_files, load_config, *args, **kwargs)


@_around(PreTrainedModel, "_finalize_model_loading")
def _check_loaded(original: Any, model: Any, load_config: Any, loading_info: Any) -> Any:
    """transformers only warns of a missing tensor, and tells a quantizer nothing of it."""
    checkpoints.check_loaded(model, loading_info)
    return original(model, load_config, loading_info)


@_around(PreTrainedModel, "load_adapter")
def _check_adapter(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers only reports the tensors that it has no place for."""
    loading_info = original(model, *args, **kwargs)
    for path, module in model.named_modules():
        if is_experts(module) and codes_of(module):
            refuse_lost_factors("load_adapter", sorted(loading_info.unexpected_keys), f"{path}.")
    return loading_info


@_around(EpDispatchExpertsParallel, "install_forward")
def _shard_codes(original: Any, style: Any, module: Any, ep_mesh: Any, **options: Any) -> Any:
    """The dispatcher that this installs counts the experts of a rank, so they must be sharded by now."""
    parallel.shard_codes(module, ep_mesh)
    return original(style, module, ep_mesh, **options)


@_around(PreTrainedModel, "_validate_parallel_plan")
def _check_plan(original: Any, model: Any, plan: Any, styles: Any, plan_name: str, *args: Any, **kwargs: Any) -> None:
    """transformers would warn that the rules for the float weights are not applied, and go on."""
    original(model, parallel.without_codes(model, plan, plan_name), styles, plan_name, *args, **kwargs)
