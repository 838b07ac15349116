"""`experts_implementation="fanout"`. Importing this registers it."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface, use_experts_implementation

from ..._core.dtypes import autocast_dtype
from ...experts.recompute import recomputed
from ...experts.switch_linear import switch_linear
from ...routing.route import Route, route
from .expert_weights import (
    LORA_LAYERS,
    weight_names,
    weight_of,
)
from .options import NAME

_KNOWN_FLAGS = {"is_concatenated", "is_transposed", "has_bias", "has_gate", "has_post_expert_norm"}
# Those that a later transformers adds to the ways in which experts may differ, with their defaults.
_UNKNOWN_FLAGS = {
    name: parameter.default
    for name, parameter in inspect.signature(use_experts_implementation).parameters.items()
    if name not in {"experts_class", "experts_interface", *_KNOWN_FLAGS}
}


def refuse_unknown_flags(experts: Any) -> None:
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


@torch.compiler.assume_constant_result  # Dynamo 2.11 cannot read a function's `__module__`.
def _is_defined_in(function: Any, *packages: str) -> bool:
    return getattr(function, "__module__", "").startswith(packages)


def _is_pure(experts: Any) -> bool:
    """Whether the activation is sure to give the same again in the backward: it is a library's, and has no state."""
    has_own_gate = "_apply_gate" in experts.__dict__
    if experts.has_gate and (has_own_gate or not _is_defined_in(type(experts)._apply_gate, "transformers.")):
        return False
    act_fn = getattr(experts, "act_fn", None)
    if act_fn is None:
        return True
    if not isinstance(act_fn, torch.nn.Module):
        return _is_defined_in(act_fn, "transformers.", "torch.")
    if act_fn._parameters or act_fn._buffers or act_fn._modules or act_fn._forward_hooks or act_fn._forward_pre_hooks:
        return False
    is_known = _is_defined_in(type(act_fn), "transformers.", "torch.nn.modules.activation")
    return is_known and not (isinstance(act_fn, torch.nn.RReLU) or act_fn.__dict__.get("inplace"))


def _activate(experts: Any, up: Tensor) -> Tensor:
    activation = experts._apply_gate if experts.has_gate else experts.act_fn
    return torch.unflatten(activation(up.flatten(0, 1)), 0, up.shape[:2])


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """An id beyond the experts marks a token that is dropped, or that another rank serves."""
    refuse_unknown_flags(experts)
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
