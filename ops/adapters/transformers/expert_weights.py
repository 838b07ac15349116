"""Where an experts module keeps its weights, as floats or as codes, and how transformers loads the codes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._core import checks
from ..._core.dtypes import FLOATS
from ...quantized import checks as quantized_checks
from ...quantized.buffer import QBuffer
from ...quantized.formats import WHOLE
from ...quantized.qtensor import QTensor

NAME = "fanout"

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
        op = "quantize_experts"
        if group_size is not None and (group_size := checks.integer(op, "group_size", group_size)) < 1:
            raise RuntimeError(f"{op}: group_size must be at least 1, got {group_size}")
        checks.flag(op, "symmetric", symmetric)
        self.format, self.group_size, self.symmetric, self.quant_method = format, group_size, symmetric, quant_method
        quantized_checks.scheme(op, 3, symmetric, format, self.blocks(), torch.float32)

    def blocks(self) -> tuple[int, int, int]:
        return 1, 1, self.group_size or WHOLE


@register_quantizer(NAME)
class _Loader(HfQuantizer):
    """Gives `from_pretrained` room for the codes, so that it never makes the floats."""

    requires_calibration = True  # Which is to say that it only loads what is quantized already.
    is_trainable = is_compileable = True

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> Any:
        scheme = self.quantization_config

        def room_for(weight: Tensor) -> QTensor:
            layout = {"block_shape": scheme.blocks(), "symmetric": scheme.symmetric, "device": weight.device}
            return QTensor.zeros(weight.shape, scheme.format, **layout)

        for experts in experts_in(model):
            replace_weights(experts, room_for)
        return model

    def is_serializable(self) -> bool:
        return True
