"""Where an experts module keeps its weights, as floats or as codes, and how transformers loads the codes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._core.dtypes import FLOATS, wide
from ...quantized.buffer import QBuffer
from ...quantized.formats import WHOLE
from ...quantized.qtensor import QTensor
from .options import NAME, grouped

# The codes get names of their own. `save_pretrained` would cut whatever begins like a weight's into experts.
_PREFIX = "quantized_"
Options = list[Any]  # The format, the group size and the symmetry, as JSON holds them.


def experts_in(model: torch.nn.Module) -> list[Any]:
    """The modules that `use_experts_implementation` has marked."""
    return [module for module in model.modules() if hasattr(module, "has_gate") and hasattr(module, "is_transposed")]


def weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def weight_of(experts: Any, name: str) -> Any:
    """`[experts, out, in]`: a tensor or a `QTensor`."""
    codes = experts._modules.get(_PREFIX + name)  # A module's `hasattr` takes microseconds to say no.
    if codes is not None:
        return codes.q
    return getattr(experts, name).mT if experts.is_transposed else getattr(experts, name)


def quantized_names(experts: Any) -> list[str]:
    """Of the float weights that have become codes."""
    return [name for name in weight_names(experts) if hasattr(experts, _PREFIX + name)]


def is_key_of_codes(key: str) -> bool:
    """Whether a state holds the codes of some experts under this name."""
    return key.endswith(f".{_PREFIX}down_proj.data")


def scheme_of(experts: Any) -> Options | None:
    """`None` for experts that we have not quantized."""
    if not quantized_names(experts):
        return None
    q = weight_of(experts, "down_proj")
    group_size = q.block_shape[-1]
    return [q.format, None if group_size == WHOLE else group_size, q.zero_point is None or q.is_centred]


def float_weights(op: str, experts: Any) -> list[Tensor]:
    weights = [weight_of(experts, name) for name in weight_names(experts)]
    if not all(getattr(weight, "dtype", None) in FLOATS for weight in weights):
        raise RuntimeError(f"{op}: the model is quantized already, expected experts with weights of floats")
    if not all(name in experts._parameters for name in weight_names(experts)):
        raise RuntimeError(f"{op}: the weights of {type(experts).__name__} are parametrized, expected plain parameters")
    return weights


def replace_weights(experts: Any, encode: Callable[[Tensor], QTensor]) -> None:
    """Both weights become codes or neither does, wherever an exception or Ctrl-C comes."""
    buffers = {_PREFIX + name: QBuffer(encode(weight_of(experts, name).detach())) for name in weight_names(experts)}
    others = {name: parameter for name, parameter in experts._parameters.items() if name not in weight_names(experts)}
    placeholders = {name: torch.empty(0) for name in weight_names(experts)}  # A model initialises its weights by name.
    experts.config._experts_implementation = NAME
    experts.register_forward_pre_hook(_refuse_other_implementations)
    experts.register_load_state_dict_pre_hook(_check_state)
    vars(experts).update(placeholders, _parameters=others, _modules=experts._modules | buffers)


def _check_state(experts: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """With `strict=False`, torch would pass over float weights without a word."""
    for name in quantized_names(experts):
        if prefix + name in state and state.pop(prefix + name).numel() > 1:  # A stub has one element.
            raise RuntimeError(f"load_state_dict: {prefix}{name} is floats, but these experts are quantized")


def _refuse_other_implementations(experts: Any, args: Any) -> None:
    if (implementation := experts.config._experts_implementation) != NAME and quantized_names(experts):
        raise RuntimeError(
            f'quantize_experts: these experts need experts_implementation="{NAME}", got {implementation!r}'
        )


@register_quantization_config(NAME)
class Scheme(QuantizationConfigMixin):
    """The arguments of `quantize_experts`, which a saved `config.json` holds.

    Where the experts modules differ, `per_module` has the options of each in the model's order, or `None` for floats.
    """

    per_module: list[Options | None] | None = None

    def __init__(
        self,
        format: str,
        group_size: int | None,
        symmetric: bool,
        quant_method: str = NAME,
        per_module: list[Options | None] | None = None,
    ) -> None:
        self.format = format
        self.group_size = group_size
        self.symmetric = symmetric
        self.quant_method = quant_method
        self.group_size = group_size and self.arguments()["block_shape"][-1]  # A plain int, which JSON takes.
        if per_module is not None:
            self.per_module = per_module

    def options(self) -> Options:
        return [self.format, self.group_size, self.symmetric]

    def arguments(self) -> dict[str, Any]:
        """Those of `quantize` for a weight."""
        return grouped("quantize_experts", 3, self.format, self.group_size, self.symmetric)


def note_scheme(config: Any, scheme: Scheme) -> None:
    """A process without the adapter passes over an unknown scheme, but refuses an unknown implementation."""
    config.quantization_config = scheme
    config.experts_implementation = NAME


@register_quantizer(NAME)
class _Loader(HfQuantizer):
    """Gives `from_pretrained` room for the codes, so that it never makes the floats."""

    requires_calibration = True  # Which is to say that it only loads what is quantized already.
    is_trainable = True
    is_compileable = True

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> Any:
        modules = experts_in(model)
        schemes = self.quantization_config.per_module or [self.quantization_config.options()] * len(modules)
        if len(schemes) != len(modules):
            raise RuntimeError(
                f"from_pretrained: config.json has schemes for {len(schemes)} experts modules, "
                f"but {type(model).__name__} has {len(modules)}"
            )
        for experts, scheme in zip(modules, schemes, strict=True):
            if scheme is not None:
                replace_weights(experts, functools.partial(_room_for, Scheme(*scheme).arguments()))
        note_scheme(model.config, self.quantization_config)
        return model

    def is_serializable(self) -> bool:
        return True


def _room_for(arguments: dict[str, Any], weight: Tensor) -> QTensor:
    return QTensor.zeros(weight.shape, **arguments, scale_dtype=wide(weight.dtype), device=weight.device)
