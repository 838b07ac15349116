"""How a `config.json` describes quantized experts, and how `from_pretrained` makes room for them."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._core.dtypes import wide
from ...quantized.qtensor import QTensor
from .codes import Codes, Storage
from .expert_weights import experts_in, store_codes, weight_names, weight_of
from .options import NAME, grouped


@register_quantization_config(NAME)
class Scheme(QuantizationConfigMixin):
    """The `quantization_config` of a model with quantized experts.

    Attributes:
        group_size: `None` is one scale for each output channel.
        weights: For each weight of each experts module, in the model's order, the fields of its `Storage` that the
            other attributes do not give, or `None` for floats. If all modules are alike, it has those of one. Without
            it, each weight has groups along its inputs, and float32 scales.
    """

    weights: list[dict[str, Any] | None] | None = None

    def __init__(
        self,
        format: str,
        group_size: int | None,
        symmetric: bool,
        quant_method: str = NAME,
        weights: list[dict[str, Any] | None] | None = None,
    ) -> None:
        self.format = format
        self.group_size = group_size
        self.symmetric = symmetric
        self.quant_method = quant_method
        self.group_size = group_size and self.arguments()["block_shape"][-1]  # A plain int, which JSON takes.
        if weights is not None:
            self.weights = weights

    @staticmethod
    def of(modules: Sequence[Sequence[Storage | None]]) -> "Scheme | None":
        """From `storages_of` for each experts module. `None` if all hold floats."""
        if all(module == modules[0] for module in modules):
            modules = modules[:1]
        storages = [storage for module in modules for storage in module]
        if (first := next(filter(None, storages), None)) is None:
            return None
        scheme = Scheme(first.format, first.group_size, first.symmetric)
        scheme.weights = [None if storage is None else scheme._differences(storage) for storage in storages]
        return scheme

    def _common(self) -> dict[str, Any]:
        return {"format": self.format, "group_size": self.group_size, "symmetric": self.symmetric}

    def _differences(self, storage: Storage) -> dict[str, Any]:
        return {name: value for name, value in storage._asdict().items() if (name, value) not in self._common().items()}

    def arguments(self) -> dict[str, Any]:
        """Those of `quantize` for a weight."""
        return grouped("quantize_experts", 3, self.format, self.group_size, self.symmetric)

    def storages(self, model: Any) -> list[list[Storage | None]]:
        """For each weight of each experts module of a model that still holds floats."""
        modules = experts_in(model)
        if self.weights is None:
            return [[self._plain_storage(experts.down_proj.dtype)] * 2 for experts in modules]
        storages = [None if fields is None else Storage(**self._common() | fields) for fields in self.weights]
        pairs = [storages[first : first + 2] for first in range(0, len(storages), 2)]
        if len(pairs) not in (1, len(modules)):
            raise RuntimeError(
                f"from_pretrained: config.json has schemes for {len(pairs)} experts modules, "
                f"but {type(model).__name__} has {len(modules)}"
            )
        return pairs * len(modules) if len(pairs) == 1 else pairs

    def _plain_storage(self, dtype: torch.dtype) -> Storage:
        return Storage.of(QTensor.zeros((1, 1, 1), **self.arguments(), scale_dtype=wide(dtype), device="meta"))


def note_scheme(config: Any, scheme: Scheme) -> None:
    """A process without the adapter passes over an unknown scheme, but refuses an unknown implementation."""
    config.quantization_config = scheme
    config.experts_implementation = NAME


@register_quantizer(NAME)
class Loader(HfQuantizer):
    """Gives `from_pretrained` room for the codes, so that it never makes the floats."""

    requires_calibration = True  # Which is to say that it only loads what is quantized already.
    is_trainable = True
    is_compileable = True

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> Any:
        for experts, storages in zip(experts_in(model), self.quantization_config.storages(model), strict=True):
            if any(storages):
                pairs = zip(weight_names(experts), storages, strict=True)
                store_codes(experts, {name: storage.frame(weight_of(experts, name).shape) for name, storage in pairs})
        note_scheme(model.config, self.quantization_config)
        return model

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        """With `offload_buffers`, a layout can be read only now."""
        for path, codes in model.named_modules():
            if isinstance(codes, Codes) and codes.layout.is_meta and hasattr(codes, "_hf_hook"):
                codes.check_layout(path, load_offloaded_parameter(model, f"{path}.layout"))
        return model

    def is_serializable(self) -> bool:
        return True
