"""Makes a model look to peft like one with all its weights in memory as floats, while peft adds its layers.

peft finds its targets among the parameters, and reads only their shapes, dtypes and devices. It so builds the very
layers, under the very names, that it builds on the float model.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ..transformers.expert_weights import codes_of, experts_in


def is_offloaded(module: nn.Module) -> bool:
    return _offloading_hook(module) is not None


def _offloading_hook(module: nn.Module) -> Any:
    hook = getattr(module, "_hf_hook", None)
    return next((each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)), None)


def _stand_in(module: nn.Module, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> nn.Parameter:
    """It holds one element, which is NaN. Its device is that on which `module` runs."""
    hook = _offloading_hook(module)
    element = torch.full((), torch.nan, dtype=dtype, device=device if hook is None else hook.execution_device)
    return nn.Parameter(element.expand(*shape), requires_grad=False)


def stand_in_for_codes(experts: Any, name: str, dtype: torch.dtype) -> nn.Parameter:
    """Laid out as the float weight of this name was."""
    codes = codes_of(experts)[name]
    count, out_features, in_features = codes.q.shape
    shape = (count, in_features, out_features) if experts.is_transposed else (count, out_features, in_features)
    return _stand_in(codes, shape, dtype, codes.data.device)


@contextlib.contextmanager
def _in_memory(module: nn.Module) -> Iterator[None]:
    originals = {name: weight for name, weight in module.named_parameters(recurse=False) if weight.is_floating_point()}
    stand_ins = {name: _stand_in(module, each.shape, each.dtype, each.device) for name, each in originals.items()}
    module._parameters.update(stand_ins)
    try:
        yield
    finally:
        module._parameters.update(originals)
        for weight in originals.values():
            weight.requires_grad_(False)


@contextlib.contextmanager
def _without_codes(experts: Any, dtype: torch.dtype) -> Iterator[None]:
    """The stand-ins are in the float model's order, which is that in which peft nests its layers."""
    codes = codes_of(experts)
    stand_ins = {name: stand_in_for_codes(experts, name, dtype) for name in codes}
    original = {name: vars(experts)[name] for name in ("_parameters", "_modules", *codes)}
    children = {name: child for name, child in experts._modules.items() if child not in codes.values()}
    vars(experts).update(stand_ins, _parameters=stand_ins | experts._parameters, _modules=children)
    try:
        yield
    finally:
        vars(experts).update(original, _modules=original["_modules"] | children)


@contextlib.contextmanager
def as_floats(model: Any) -> Iterator[None]:
    """Inside it, codes are hidden, and they and offloaded weights have stand-ins."""
    dtype = getattr(model, "dtype", torch.get_default_dtype())
    offloaded = list(filter(is_offloaded, model.modules()))
    with contextlib.ExitStack() as stack:
        for module in offloaded:
            stack.enter_context(_in_memory(module))
        if offloaded and "hf_device_map" in vars(model):  # peft would rewrite the checkpoint, and offload the adapter.
            stack.callback(setattr, model, "hf_device_map", vars(model).pop("hf_device_map"))
        for experts in filter(codes_of, experts_in(model)):
            stack.enter_context(_without_codes(experts, dtype))
        yield
