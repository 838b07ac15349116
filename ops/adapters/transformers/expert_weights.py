"""Where an experts module keeps its weights, as floats or as codes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._core.dtypes import FLOATS
from ..._core.sharding import is_sharded
from ...quantized.buffer import QBuffer
from ...quantized.qtensor import QTensor
from .codes import Codes, Storage
from .options import NAME

# The codes get names of their own. `save_pretrained` would cut whatever begins like a weight's into experts.
_PREFIX = "quantized_"
LORA_LAYERS = "lora_layers"
"""The attribute of an experts module that has the layers of `ops.adapters.peft`, by the names of their weights."""


def is_experts(module: torch.nn.Module) -> bool:
    """Whether `use_experts_implementation` has marked it."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def experts_in(model: torch.nn.Module) -> list[Any]:
    return list(filter(is_experts, model.modules()))


def weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def codes_of(experts: Any) -> dict[str, QBuffer]:
    """By the names of the float weights that have become codes."""
    return {
        name: getattr(experts, _PREFIX + name) for name in weight_names(experts) if hasattr(experts, _PREFIX + name)
    }


def weight_of(experts: Any, name: str) -> Any:
    """`[experts, out, in]`: a tensor or a `QTensor`. It fetches codes that are offloaded."""
    codes = experts._modules.get(_PREFIX + name)  # A module's `hasattr` takes microseconds to say no.
    if codes is not None:
        return codes.forward() if isinstance(codes, Codes) else codes.q  # A pickled model may hold a plain `QBuffer`.
    return getattr(experts, name).mT if experts.is_transposed else getattr(experts, name)


def is_key_of_codes(key: str) -> bool:
    """Whether a state holds the codes of some experts under this name."""
    return key.endswith(f".{_PREFIX}down_proj.data")


def storages_of(experts: Any) -> list[Storage | None]:
    """For each weight; `None` for floats."""
    codes = codes_of(experts)
    return [Storage.of(codes[name].q) if codes else None for name in weight_names(experts)]


def float_weights(op: str, experts: Any) -> list[Tensor]:
    """It raises unless `replace_weights` can take them."""
    weights = [] if codes_of(experts) else [weight_of(experts, name) for name in weight_names(experts)]
    if not weights or not all(weight.dtype in FLOATS for weight in weights):
        raise RuntimeError(f"{op}: the model is quantized already, expected experts with weights of floats")
    if not all(name in experts._parameters for name in weight_names(experts)):
        raise RuntimeError(f"{op}: the weights of {type(experts).__name__} are parametrized, expected plain parameters")
    is_split = any(map(is_sharded, weights)) and not experts._is_expert_parallel
    if is_split or getattr(experts, "_is_fsdp_managed_module", False):
        raise RuntimeError(f"{op}: the experts are under FSDP or tensor parallelism; quantize them first, then shard")
    return weights


def refuse_pefts_own_layers(op: str, model: torch.nn.Module) -> None:
    """Those add their change to a float weight at each call."""
    for layer in model.modules():
        name = vars(layer).get("parameter_name")
        if name is None or not hasattr(layer, "get_base_layer"):
            continue
        base = layer.get_base_layer()  # type: ignore[operator]
        if is_experts(base) and name in weight_names(base) and name not in vars(base).get(LORA_LAYERS, ()):
            raise RuntimeError(f"{op}: the experts have peft's own LoRA layers, which need floats; use add_lora")


def refuse_lost_factors(op: str, keys: Iterable[str], prefix: str) -> None:
    """peft finds no weight to adapt among codes, and would load the rest of an adapter with only a warning.

    Args:
        keys: Those of a state.
        prefix: That of quantized experts. With the layers of `load_lora` around them, the factors lie outside it.
    """
    for key in keys:
        if key.startswith((f"{prefix}lora_", f"{prefix}base_layer.")):
            raise RuntimeError(f"{op}: quantized experts have no place for {key}; use ops.adapters.peft.load_lora")


def store_codes(experts: Any, weights: Mapping[str, QTensor]) -> None:
    """Puts codes in place of both float weights, or of neither, wherever an exception or Ctrl-C comes.

    Args:
        weights: By the float weights' names, each `[experts, out, in]` with scales for each expert. Under expert
            parallelism they are this rank's experts. On the meta device they are a frame for `from_pretrained` to fill.
    """
    modules = {}
    for name in weight_names(experts):
        floats = getattr(experts, name)
        q = weights[name]
        modules[_PREFIX + name] = Codes.from_shard(q, floats.device_mesh) if is_sharded(floats) else Codes(q)
    others = {name: parameter for name, parameter in experts._parameters.items() if name not in weight_names(experts)}
    placeholders = {name: torch.empty(0) for name in weight_names(experts)}  # A model initialises its weights by name.
    experts.config._experts_implementation = NAME
    experts.register_forward_pre_hook(_refuse_other_implementations)
    experts.register_load_state_dict_pre_hook(_check_state)
    vars(experts).update(placeholders, _parameters=others, _modules=experts._modules | modules)


def replace_weights(experts: Any, encode: Callable[[Tensor], QTensor]) -> None:
    """`encode` gets each weight as a plain tensor of `[experts, out, in]`."""
    weights = {name: weight_of(experts, name).detach() for name in weight_names(experts)}
    store_codes(experts, {name: encode(w.to_local() if is_sharded(w) else w) for name, w in weights.items()})


def _check_state(experts: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """With `strict=False`, torch would pass over float weights, or an adapter's factors, without a word."""
    refuse_lost_factors("load_state_dict", state, prefix)
    for name in codes_of(experts):
        if prefix + name in state and state.pop(prefix + name).numel() > 1:  # A stub has one element.
            raise RuntimeError(f"load_state_dict: {prefix}{name} is floats, but these experts are quantized")


def _refuse_other_implementations(experts: Any, args: Any) -> None:
    if (implementation := experts.config._experts_implementation) != NAME and codes_of(experts):
        raise RuntimeError(
            f'quantize_experts: these experts need experts_implementation="{NAME}", got {implementation!r}'
        )
