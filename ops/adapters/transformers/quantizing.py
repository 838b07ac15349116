"""`quantize_experts`."""

from typing import TypeVar

import torch
from transformers import PreTrainedModel

from ..._core import checks
from .expert_weights import (
    experts_in,
    float_weights,
    refuse_pefts_own_layers,
    replace_weights,
    storages_of,
)
from .experts import refuse_unknown_flags
from .rounding import Rounding
from .schemes import Scheme, note_scheme

_Model = TypeVar("_Model", bound=torch.nn.Module)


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
        group_size: How many inputs share a scale. -1 is all, which gives one scale for each output channel. The
            default is 32 for codes of under 8 bits, and otherwise -1.
        symmetric: As for `ops.quantize`. Symmetric codes of under 8 bits get bfloat16 scales. For integers these are
            fitted by least squares and have a sign, so that all codes are used.

    Raises:
        TypeError: An argument has the wrong Python type.
        RuntimeError: The model has no experts or is quantized already, some experts are offloaded, parametrized or
            under FSDP, or `ops.quantize` refuses the scheme. Nothing has changed then.

    Example:
        >>> from transformers import MixtralConfig, MixtralForCausalLM
        >>> config = MixtralConfig(hidden_size=64, intermediate_size=32, num_hidden_layers=1, vocab_size=9)
        >>> model = quantize_experts(MixtralForCausalLM(config), "int4")
        >>> model.model.layers[0].mlp.experts.quantized_down_proj.q
        QTensor(format='int4', shape=(8, 64, 32), block_shape=(1, 1, 32), device='cpu')
    """
    op = "quantize_experts"
    if not isinstance(model, torch.nn.Module):
        raise checks.wrong_type(op, "model", model, "a Module")
    rounding = Rounding(op, format, group_size, symmetric)
    scheme = Scheme(*rounding.scheme)
    modules = experts_in(model)
    if not modules:
        raise RuntimeError(f"{op}: {type(model).__name__} has no module that takes an experts_implementation")
    refuse_pefts_own_layers(op, model)
    owners = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    # A `Scheme` beside floats is that of another model, or another part, with the same config object.
    methods = [getattr(config, "quantization_config", None) for config in owners]
    done = rounding.scheme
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
        refuse_unknown_flags(experts)
    config = (model if isinstance(model, PreTrainedModel) else modules[0]).config
    note_scheme(config, scheme)
    for experts in pending:
        replace_weights(experts, rounding)
    note_scheme(config, Scheme.of([storages_of(experts) for experts in modules]) or scheme)
    return model
