"""Where an experts module keeps its weights, as floats or as codes, and how transformers loads the codes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._core.dtypes import FLOATS
from ...quantized.buffer import QBuffer, holds_own_layout
from ...quantized.qtensor import QTensor
from .options import NAME, grouped

# The codes get names of their own. `save_pretrained` would cut whatever begins like a weight's into experts.
_PREFIX = "quantized_"


def experts_in(model: torch.nn.Module) -> list[Any]:
    """The modules that `use_experts_implementation` has marked."""
    return [module for module in model.modules() if hasattr(module, "has_gate") and hasattr(module, "is_transposed")]


def _names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def weight_of(experts: Any, name: str) -> Any:
    """`[experts, out, in]`: a tensor or a `QTensor`."""
    if hasattr(experts, _PREFIX + name):
        return getattr(experts, _PREFIX + name).q
    return getattr(experts, name).mT if experts.is_transposed else getattr(experts, name)


def float_weights(experts: Any) -> bool:
    return all(getattr(weight_of(experts, name), "dtype", None) in FLOATS for name in _names(experts))


def replace_weights(experts: Any, encode: Callable[[Tensor], QTensor]) -> None:
    for name in _names(experts):
        experts.add_module(_PREFIX + name, QBuffer(encode(weight_of(experts, name).detach())))
        delattr(experts, name)
        setattr(experts, name, torch.empty(0))  # A model initialises it by name, also when it is loaded.
    experts.config._experts_implementation = NAME
    experts.register_forward_pre_hook(_refuse_other_implementations)


def _refuse_other_implementations(experts: Any, args: Any) -> None:
    if (implementation := experts.config._experts_implementation) != NAME:
        raise RuntimeError(
            f'quantize_experts: these experts need experts_implementation="{NAME}", got {implementation!r}'
        )


@register_quantization_config(NAME)
class Scheme(QuantizationConfigMixin):
    """The arguments of `quantize_experts`, which a saved `config.json` holds."""

    def __init__(self, format: str, group_size: int | None, symmetric: bool, quant_method: str = NAME) -> None:
        self.format, self.group_size, self.symmetric, self.quant_method = format, group_size, symmetric, quant_method
        self.group_size = group_size and self.arguments()["block_shape"][-1]  # A plain int, which JSON takes.

    def arguments(self) -> dict[str, Any]:
        """Those of `quantize` for a weight."""
        return grouped("quantize_experts", 3, self.format, self.group_size, self.symmetric)


@register_quantizer(NAME)
class _Loader(HfQuantizer):
    """Gives `from_pretrained` room for the codes, so that it never makes the floats."""

    requires_calibration = True  # Which is to say that it only loads what is quantized already.
    is_trainable = is_compileable = True

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> Any:
        arguments = self.quantization_config.arguments()
        for experts in experts_in(model):
            replace_weights(experts, lambda weight: QTensor.zeros(weight.shape, **arguments, device=weight.device))
        return model

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        """transformers passes by the buffers' own check, and only warns of what is missing."""
        for name, module in model.named_modules():
            if isinstance(module, QBuffer) and not holds_own_layout(module):
                raise RuntimeError(
                    f"from_pretrained: the files hold no {name} in the scheme of their config.json. Were only some "
                    "experts quantized, or those of another model with the same config object?"
                )
        return model

    def is_serializable(self) -> bool:
        return True
