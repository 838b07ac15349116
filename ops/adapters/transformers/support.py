"""Which models `"fanout"` serves. It goes by what a model declares and what its code does, not by a list of names."""

import ast
import functools
import inspect
import re
import sys
import warnings
from types import ModuleType
from typing import Any

import torch
from transformers import PreTrainedModel

from .expert_weights import experts_in
from .options import NAME


def _modules_of(model_class: type) -> list[ModuleType]:
    """Those that define the model and the models that it inherits from."""
    models = [base for base in model_class.__mro__ if issubclass(base, PreTrainedModel) and base is not PreTrainedModel]
    return [sys.modules[base.__module__] for base in models if base.__module__ in sys.modules]


def _uses_interface(module: ModuleType) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in vars(module)


def _defines_attention(module: ModuleType) -> bool:
    classes = [each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__]
    return any("Attention" in each.__name__ and issubclass(each, torch.nn.Module) for each in classes)


def _source_of(module: ModuleType) -> str:
    try:
        return inspect.getsource(module)
    except (OSError, TypeError):
        return ""


@functools.cache
def _passes_softcap_or_sinks(module: ModuleType) -> bool:
    """These are why most models that use the interface do not declare `"sdpa"`."""
    return bool(re.search(r"\b(softcap|s_aux)=", _source_of(module)))


@functools.cache
def _branches_on_sdpa(module: ModuleType) -> bool:
    """Whether its code compares something with `"sdpa"`, or has a table with that key."""
    if module.__name__.rpartition(".")[2] in ("modeling_gemma4", "modeling_gemma4_unified"):
        return False  # They only ask whether the mask may be missing, and `attention.make_mask` gives them one.
    source = _source_of(module)
    if not re.search("[\"']sdpa[\"']", source):
        return False
    branches = [node for node in ast.walk(ast.parse(source)) if isinstance(node, (ast.Compare, ast.MatchValue))]
    leaves = [leaf for node in branches for leaf in ast.walk(node)]
    in_table = any(isinstance(each, dict) and "sdpa" in each for each in vars(module).values())
    return in_table or any(isinstance(leaf, ast.Constant) and leaf.value == "sdpa" for leaf in leaves)


def _attention_for(model: Any) -> tuple[str | None, str]:
    """The implementation that a model or its class gets for `"fanout"`, and why. `None` is a refusal."""
    modules = _modules_of(model if isinstance(model, type) else type(model))
    uses_interface = any(map(_uses_interface, modules))
    if not model._supports_sdpa:
        takes_any_mask = model._supports_flash_attn or model._supports_flex_attn  # Or else it may need eager's.
        if uses_interface and takes_any_mask and any(map(_passes_softcap_or_sinks, modules)):
            return NAME, ""
        if uses_interface:
            return None, 'does not declare support for "sdpa"'
        return "eager", "does not attend through transformers' AttentionInterface"
    if any(map(_branches_on_sdpa, modules)):
        return "sdpa", 'has code of its own for the name "sdpa"'
    if not uses_interface and any(map(_defines_attention, modules)):
        return "sdpa", "does not attend through transformers' AttentionInterface"
    return NAME, ""


def choose_attention(model: Any) -> str:
    """What a model that asks for `"fanout"` runs: ours, or with a notice its own."""
    implementation, reason = _attention_for(model)
    if implementation is None:
        raise NotImplementedError(
            f'attn_implementation="{NAME}" adds only soft caps and sinks to "sdpa", and '
            f'{type(model).__name__} {reason}; load it with attn_implementation="eager", which works with a '
            "QuantizedCache too"
        )
    if implementation != NAME:
        warnings.warn(
            f'attn_implementation="{NAME}": {type(model).__name__} {reason}, so it runs "{implementation}". '
            "A QuantizedCache saves it memory, and no time.",
            stacklevel=2,
        )
        _pass_on(model.config, implementation)
    return implementation


def switch_attention(op: str, models: list[Any]) -> None:
    """Sets `"fanout"` on a model, which comes first, and on its parts. If it cannot attend from codes, this warns."""
    for model in models:
        implementation, reason = _attention_for(model)
        if implementation is None or (implementation != NAME and model is models[0]):
            warnings.warn(
                f'{op}: {type(model).__name__} {reason}, so it keeps "{model.config._attn_implementation}". '
                "A QuantizedCache saves it memory, and no time.",
                stacklevel=3,
            )
            return
    models[0].set_attn_implementation(NAME)


def _pass_on(config: Any, implementation: str) -> None:
    """To the configs of the model's own parts, which need not be models that choose for themselves."""
    for name in config.sub_configs:
        part: Any = getattr(config, name, None)
        if type(part).__module__ == type(config).__module__ and part._attn_implementation == NAME:
            part._attn_implementation_internal = implementation
            _pass_on(part, implementation)


@functools.cache
def _is_served(config_class: type) -> bool:
    module = sys.modules.get(config_class.__module__.replace("configuration_", "modeling_"))
    classes = [each for each in vars(module).values() if isinstance(each, type)] if module else []
    models = [each for each in classes if getattr(each, "config_class", None) is config_class]
    models = [each for each in models if issubclass(each, PreTrainedModel)]
    return not models or any(_attention_for(each)[0] == NAME for each in models)


@torch.compiler.assume_constant_result
def is_served(config_class: type) -> bool:
    """For a name that was written into a config, past `choose_attention`."""
    return _is_served(config_class)


def notice_unserved_experts(model: Any) -> None:
    """For a model that asks for `experts_implementation="fanout"`. Its other parts, such as a vision tower, ask too."""
    if experts_in(model):
        return
    if model.can_generate() or any(re.search("Expert|MoE|Moe", type(module).__name__) for module in model.modules()):
        warnings.warn(
            f'experts_implementation="{NAME}" has no effect on {model.config.model_type}: it has no module that takes '
            "an experts_implementation",
            stacklevel=2,
        )
