"""`experts_implementation="fanout"`, and `quantize_experts`. Importing this registers the first."""

from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from ..._core import checks
from ..._core.dtypes import autocast_dtype
from ...experts.api import switch_linear
from ...quantized.api import quantize
from ...routing.api import Route, route
from .expert_weights import Scheme, experts_in, float_weights, replace_weights, weight_of
from .options import NAME

_Model = TypeVar("_Model", bound=torch.nn.Module)


def _project(experts: Any, name: str, index: Tensor, x: Tensor, gates: Tensor | None, routing: Route) -> Tensor:
    weight, bias = weight_of(experts, name), getattr(experts, f"{name}_bias") if experts.has_bias else None
    if isinstance(weight, Tensor) and x.dtype != weight.dtype and autocast_dtype(x) is None:
        x = x.to(weight.dtype)  # As transformers' own implementations do.
    return switch_linear(index, x, weight, None if bias is None else bias.to(x.dtype), gates=gates, route=routing)


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """An id beyond the experts marks a token that is dropped, or that another rank serves."""
    index, gates, count = top_k_index, top_k_weights, weight_of(experts, "down_proj").shape[0]
    routing = route(index, count)
    up = _project(experts, "gate_up_proj" if experts.has_gate else "up_proj", index, hidden_states, None, routing)
    hidden = (experts._apply_gate if experts.has_gate else experts.act_fn)(up.flatten(0, 1)).unflatten(0, index.shape)
    if not experts.has_post_expert_norm:
        return _project(experts, "down_proj", index, hidden, gates, routing).to(hidden_states.dtype)
    down, ids = _project(experts, "down_proj", index, hidden, None, routing), index.clamp(0, count - 1)
    normed = experts._apply_post_expert_norm(down.flatten(0, 1), ids.flatten()).unflatten(0, index.shape)
    return (normed * gates.where(ids == index, 0).unsqueeze(2)).sum(1).to(hidden_states.dtype)


ExpertsInterface.register(NAME, _forward)


def quantize_experts(
    model: _Model, format: str = "int8", *, group_size: int | None = None, symmetric: bool = True
) -> _Model:
    """Quantizes the weights of a model's experts in place, switches it to `"fanout"`, and returns it.

    Each weight becomes an `ops.QBuffer` of shape `[experts, out, in]`. `save_pretrained` stores a model whose experts
    all have one scheme, and `from_pretrained` loads it in any process that has imported this adapter.

    Args:
        model: A transformers model, or any module that holds the experts of one.
        format: One of the formats of `ops.QTensor`.
        group_size: How many inputs share a scale. By default all do, which is one scale for each output channel.
        symmetric: As for `ops.quantize`.

    Raises:
        TypeError: An argument has the wrong Python type.
        RuntimeError: The model has no experts or is quantized already, or `ops.quantize` refuses the scheme.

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
    scheme, modules = Scheme(format, group_size, symmetric), experts_in(model)
    arguments = scheme.arguments()
    if not modules:
        raise RuntimeError(f"{op}: {type(model).__name__} has no module that takes an experts_implementation")
    owners = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    # A `Scheme` beside floats is that of another model, or another part, with the same config object.
    methods = [getattr(config, "quantization_config", None) for config in owners]
    if any(method and not isinstance(method, Scheme) for method in methods) or not all(map(float_weights, modules)):
        raise RuntimeError(f"{op}: the model is quantized already, expected experts with weights of floats")
    for experts in modules:
        replace_weights(experts, lambda weight: quantize(weight, **arguments))
    (model if isinstance(model, PreTrainedModel) else modules[0]).config.quantization_config = scheme
    return model
