"""`experts_implementation="fanout"`, and `quantize_experts`. Importing this registers the first."""

import functools
import inspect
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface, use_experts_implementation

from ..._core import checks
from ..._core.dtypes import autocast_dtype
from ...experts.recompute import recomputed
from ...experts.switch_linear import switch_linear
from ...quantized.quantize import quantize
from ...routing.route import Route, route
from .expert_weights import (
    LORA_LAYERS,
    experts_in,
    float_weights,
    refuse_pefts_own_layers,
    replace_weights,
    storages_of,
    weight_names,
    weight_of,
)
from .options import NAME
from .schemes import Scheme, note_scheme

_Model = TypeVar("_Model", bound=torch.nn.Module)
_KNOWN_FLAGS = {"is_concatenated", "is_transposed", "has_bias", "has_gate", "has_post_expert_norm"}
# Those that a later transformers adds to the ways in which experts may differ, with their defaults.
_UNKNOWN_FLAGS = {
    name: parameter.default
    for name, parameter in inspect.signature(use_experts_implementation).parameters.items()
    if name not in {"experts_class", "experts_interface", *_KNOWN_FLAGS}
}


def _refuse_unknown_flags(experts: Any) -> None:
    for name, default in _UNKNOWN_FLAGS.items():
        if getattr(experts, name, default) != default:
            raise NotImplementedError(
                f'experts_implementation="{NAME}" does not know `{name}`, which {type(experts).__name__} declares'
            )


def _project(
    experts: Any, name: str, weight: Any, index: Tensor, x: Tensor, gates: Tensor | None, routing: Route
) -> Tensor:
    if isinstance(weight, Tensor) and x.dtype != weight.dtype and autocast_dtype(x) is None:
        x = x.to(weight.dtype)  # As transformers' own implementations do.
    bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    result = switch_linear(index, x, weight, None if bias is None else bias.to(x.dtype), gates=gates, route=routing)
    lora_layers = experts.__dict__.get(LORA_LAYERS)
    if lora_layers and name in lora_layers:
        result = lora_layers[name].adapted(result, index, x, gates, routing)
    return result


def _is_pure(experts: Any) -> bool:
    """Whether the activation is sure to give the same again in the backward: it is a library's, and has no state."""
    if experts.has_gate and not experts._apply_gate.__module__.startswith("transformers."):
        return False
    act_fn = getattr(experts, "act_fn", None)
    if act_fn is None:
        return True
    if not isinstance(act_fn, torch.nn.Module):
        return getattr(act_fn, "__module__", "").startswith(("transformers.", "torch."))
    if act_fn._parameters or act_fn._buffers or act_fn._modules or act_fn._forward_hooks or act_fn._forward_pre_hooks:
        return False
    is_known = type(act_fn).__module__.startswith(("transformers.", "torch.nn.modules.activation"))
    return is_known and not (isinstance(act_fn, torch.nn.RReLU) or act_fn.__dict__.get("inplace"))


def _activate(experts: Any, up: Tensor) -> Tensor:
    activation = experts._apply_gate if experts.has_gate else experts.act_fn
    return torch.unflatten(activation(up.flatten(0, 1)), 0, up.shape[:2])


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """An id beyond the experts marks a token that is dropped, or that another rank serves."""
    _refuse_unknown_flags(experts)
    index = top_k_index
    gates = top_k_weights
    up_name, down_name = weight_names(experts)
    down_weight = weight_of(experts, down_name)
    count = (down_weight if isinstance(down_weight, Tensor) else down_weight.data).shape[0]
    routing = route(index, count)
    up = _project(experts, up_name, weight_of(experts, up_name), index, hidden_states, None, routing)
    if up.requires_grad and _is_pure(experts):
        hidden = recomputed(functools.partial(_activate, experts), up)
    else:
        hidden = _activate(experts, up)
    if experts.has_post_expert_norm:
        down = _project(experts, down_name, down_weight, index, hidden, None, routing)
        ids = index.clamp(0, count - 1)
        normed = experts._apply_post_expert_norm(down.flatten(0, 1), ids.flatten()).unflatten(0, index.shape)
        result = (normed * gates.where(ids == index, 0).unsqueeze(2)).sum(1)
    else:
        result = _project(experts, down_name, down_weight, index, hidden, gates, routing)
    return result if result.dtype == hidden_states.dtype else result.to(hidden_states.dtype)


ExpertsInterface.register(NAME, _forward)


def quantize_experts(
    model: _Model, format: str = "int8", *, group_size: int | None = None, symmetric: bool = True
) -> _Model:
    """Quantizes the weights of a model's experts in place, switches it to `"fanout"`, and returns it.

    Each weight becomes an `ops.QBuffer` of shape `[experts, out, in]`, whose parts are frozen parameters.
    `save_pretrained` stores the model, and `from_pretrained` loads it in any process that has imported this adapter,
    and raises in any other.

    It goes one layer at a time. If it is interrupted, the model works and can be saved, and the same call resumes.

    Args:
        model: A transformers model, or any module that holds the experts of one.
        format: One of the formats of `ops.QTensor`.
        group_size: How many inputs share a scale. By default all do, which is one scale for each output channel.
        symmetric: As for `ops.quantize`.

    Raises:
        TypeError: An argument has the wrong Python type.
        RuntimeError: The model has no experts or is quantized already, some experts are offloaded, parametrized or
            under FSDP, or `ops.quantize` refuses the scheme. Nothing has changed then.

    Example:
        >>> from transformers import MixtralConfig, MixtralForCausalLM
        >>> config = MixtralConfig(hidden_size=64, intermediate_size=32, num_hidden_layers=1, vocab_size=9)
        >>> model = quantize_experts(MixtralForCausalLM(config), "int4", group_size=32)
        >>> model.model.layers[0].mlp.experts.quantized_down_proj.q
        QTensor(format='int4', shape=(8, 64, 32), block_shape=(1, 1, 32), device='cpu')
    """
    op = "quantize_experts"
    if not isinstance(model, torch.nn.Module):
        raise checks.wrong_type(op, "model", model, "a Module")
    scheme = Scheme(format, group_size, symmetric)
    arguments = scheme.arguments()
    modules = experts_in(model)
    if not modules:
        raise RuntimeError(f"{op}: {type(model).__name__} has no module that takes an experts_implementation")
    refuse_pefts_own_layers(op, model)
    owners = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    # A `Scheme` beside floats is that of another model, or another part, with the same config object.
    methods = [getattr(config, "quantization_config", None) for config in owners]
    done = (scheme.format, scheme.group_size, scheme.symmetric)
    pending = [experts for experts in modules if not all(each and each[:3] == done for each in storages_of(experts))]
    weights = [weight for experts in pending for weight in float_weights(op, experts)]
    if not pending or any(method and not isinstance(method, Scheme) for method in methods):
        raise RuntimeError(f"{op}: the model is quantized already, expected experts with weights of floats")
    # A model that is all on meta is a frame to load a state into, unless accelerate fills it at each call.
    is_frame = all(each.is_meta for each in model.parameters()) and not any(hasattr(e, "_hf_hook") for e in pending)
    if any(weight.is_meta for weight in weights) and not is_frame:
        raise RuntimeError(f"{op}: some experts are offloaded or on the meta device, expected their weights in memory")
    del weights  # So that each layer's floats are freed as soon as it has its codes.
    for experts in pending:
        _refuse_unknown_flags(experts)
    config = (model if isinstance(model, PreTrainedModel) else modules[0]).config
    note_scheme(config, scheme)
    for experts in pending:
        replace_weights(experts, lambda weight: quantize(weight, **arguments))
    note_scheme(config, Scheme.of([storages_of(experts) for experts in modules]) or scheme)
    return model
