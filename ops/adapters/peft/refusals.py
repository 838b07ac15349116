"""The options of a `LoraConfig` that need more of a weight than its shape. peft itself refuses other variants."""

import copy
from typing import Any

from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import nn

from ..transformers.expert_weights import codes_of, experts_in, is_experts, weight_names
from .stand_ins import is_offloaded

_PLAIN_INITIALISATIONS = (True, False, "gaussian")


def refuse_to_copy_or_read(op: str, model: nn.Module, config: Any) -> None:
    """These options would take the values of stand-ins, or train what is read anew from its file at each call."""
    needs_values = {
        "init_lora_weights": config.init_lora_weights not in _PLAIN_INITIALISATIONS,
        "use_dora": config.use_dora,
        "kasa_config": config.kasa_config,
        "trainable_token_indices": config.trainable_token_indices,
        "bias": config.bias != "none",
    }
    for option, is_set in needs_values.items():
        if is_set and any(map(is_offloaded, model.modules())):
            raise RuntimeError(f"{op}: {option}={getattr(config, option)!r} needs the weights, but some are offloaded")
    copied = [("layer_replication", model)] if config.layer_replication else []
    names = tuple(config.modules_to_save or ())
    copied += [("modules_to_save", module) for path, module in model.named_modules() if path.endswith(names)]
    for option, module in copied:
        if any(map(is_offloaded, module.modules())) or any(map(codes_of, experts_in(module))):
            raise RuntimeError(f"{op}: {option} would copy weights that are quantized or offloaded")


def refuse_initialisations_of_matrices(op: str, model: nn.Module, config: Any) -> None:
    """peft has these for a module's `weight` alone. It would fail at the experts, having rewritten the router's.

    The codes must have their stand-ins, as peft turns some `target_modules` into the parameters that it finds.
    """
    if config.init_lora_weights in _PLAIN_INITIALISATIONS:
        return
    config = copy.deepcopy(config)
    convert_peft_config_for_transformers(config, model, None)
    targets = tuple(f".{target}" for target in config.target_parameters or ())
    for path, module in model.named_modules():
        path = path.replace(".base_layer", "")
        if is_experts(module) and any(f".{path}.{name}".endswith(targets) for name in weight_names(module)):
            raise RuntimeError(
                f'{op}: init_lora_weights must be True, False or "gaussian" for the weights of experts, '
                f"got {config.init_lora_weights!r}"
            )
