"""`add_lora` and `load_lora`."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import peft
import torch
from peft.tuners import lora

from ..._core import checks
from ..transformers.expert_weights import LORA_LAYERS, codes_of, experts_in, is_experts, weight_names
from ..transformers.options import hub_options
from .layers import CANNOT_MERGE, ExpertParallel, ParamWrapper
from .refusals import refuse_initialisations_of_matrices, refuse_to_copy_or_read
from .stand_ins import as_floats


def add_lora(model: torch.nn.Module, config: peft.LoraConfig, **options: Any) -> peft.PeftModel:
    """`peft.get_peft_model`, for a model with float or quantized experts. It changes `model` in place.

    Experts that get an adapter switch to `"fanout"`, and run it as two thin `switch_linear`s beside each projection.
    What the result saves is a plain peft adapter, which also opens on the float model without this library.

    Args:
        model: A transformers model.
        config: Its `target_parameters` name the experts' weights as the float model does.
        options: Those of `peft.get_peft_model`, such as `adapter_name`.

    Raises:
        TypeError: An argument has the wrong Python type.
        RuntimeError: `config` would copy or read weights that are quantized or offloaded, or has an initialisation
            such as PiSSA for the experts. Nothing has changed then.
        ValueError: peft refuses `config`, as it does `lora_dropout` and `use_dora` with `target_parameters`.

    Example:
        >>> import peft, transformers
        >>> from ops.adapters.transformers import quantize_experts
        >>> sizes = transformers.MixtralConfig(hidden_size=64, intermediate_size=32, num_hidden_layers=1, vocab_size=9)
        >>> model = quantize_experts(transformers.MixtralForCausalLM(sizes), "int4")
        >>> config = peft.LoraConfig(r=4, target_modules=[], target_parameters=["experts.down_proj"])
        >>> [tuple(p.shape) for p in add_lora(model, config).parameters() if p.requires_grad]
        [(32, 32), (64, 32)]
    """
    op = "add_lora"
    _check(op, model, config)
    if options.get("mixed"):
        raise RuntimeError(f"{op}: mixed must be False, as peft mixes no adapters of parameters with other kinds")
    with _injection(op, model, config, options.get("adapter_name", "default")):
        return _adopted(peft.get_peft_model(model, config, **options))


def load_lora(model: torch.nn.Module, folder: str | os.PathLike[str], **options: Any) -> peft.PeftModel:
    """`peft.PeftModel.from_pretrained`, with the layers of `add_lora`. It changes `model` in place.

    Args:
        model: A transformers model, with float or quantized experts, whichever the adapter was trained on.
        folder: A LoRA adapter that peft saved, or its name on the Hub.
        options: Those of `peft.PeftModel.from_pretrained`, such as `is_trainable`. Here `strict_adapter_check` is
            `"error"` by default.

    Raises:
        TypeError: `model` is no module, or the adapter is no LoRA.
        RuntimeError: The adapter lacks a tensor, or has one that does not fit the model. Or as for `add_lora`.

    Example:
        >>> import peft, tempfile, transformers
        >>> from ops.adapters.transformers import quantize_experts
        >>> sizes = transformers.MixtralConfig(hidden_size=64, intermediate_size=32, num_hidden_layers=1, vocab_size=9)
        >>> config = peft.LoraConfig(r=4, target_modules=[], target_parameters=["experts.down_proj"])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     peft.get_peft_model(transformers.MixtralForCausalLM(sizes), config).save_pretrained(folder)
        ...     model = load_lora(quantize_experts(transformers.MixtralForCausalLM(sizes), "int4"), folder)
        >>> model.active_adapters
        ['default']
    """
    op = "load_lora"
    folder = os.fspath(folder)
    config = options.get("config") or peft.PeftConfig.from_pretrained(folder, **hub_options(options))
    _check(op, model, config)
    with _injection(op, model, config, options.get("adapter_name", "default")):
        return _adopted(peft.PeftModel.from_pretrained(model, folder, **{"strict_adapter_check": "error"} | options))


def _check(op: str, model: Any, config: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise checks.wrong_type(op, "model", model, "a Module")
    if isinstance(model, peft.PeftModel):
        raise RuntimeError(f"{op}: the model has an adapter already; use its add_adapter or load_adapter for another")
    if not isinstance(config, peft.LoraConfig) or config.peft_type != peft.PeftType.LORA:
        raise checks.wrong_type(op, "config", config, "a LoraConfig")


@contextlib.contextmanager
def _injection(op: str, model: Any, config: Any, adapter: str) -> Iterator[None]:
    """Inside it peft adds its own layers. Those on the weights of experts then become ours."""
    refuse_to_copy_or_read(op, model, config)
    with as_floats(model):
        refuse_initialisations_of_matrices(op, model, config)
        try:
            yield
        finally:  # peft's own layers would fail on codes, so even those that an error leaves behind.
            layers = list(filter(_adapts_experts, model.modules()))
            for layer in layers:
                ParamWrapper.adopt(layer, _ranks(model) if layer.get_base_layer()._is_expert_parallel else None)
    for layer in layers:
        if layer.ranks is not None and adapter in layer.lora_A:  # Each rank has drawn its own.
            layer.ranks.broadcast(layer.lora_A[adapter].weight)
            layer.ranks.broadcast(layer.lora_B[adapter].weight)


def _adapts_experts(layer: torch.nn.Module) -> bool:
    if not isinstance(layer, lora.ParamWrapper):
        return False
    module = layer.get_base_layer()
    return is_experts(module) and layer.parameter_name in weight_names(module)


def _ranks(model: Any) -> ExpertParallel:
    """The ranks of one tensor-parallel group have one batch."""
    mesh = model._mesh_manager.get_mesh("ep")
    return ExpertParallel(mesh, mesh.size() // model._mesh_manager.get_mesh("tp").size())


def _adopted(model: Any) -> Any:
    model.base_model.__class__ = LoraModel
    return model


class LoraModel(lora.LoraModel):
    """So that later adapters go the way of the first."""

    def inject_adapter(self, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        with _injection("add_adapter", model, self.peft_config[adapter_name], adapter_name):
            super().inject_adapter(model, adapter_name, *args, **kwargs)

    def _check_merge_allowed(self) -> None:
        """Before any layer is merged."""
        super()._check_merge_allowed()
        if any(codes_of(experts) and LORA_LAYERS in vars(experts) for experts in experts_in(self.model)):
            raise RuntimeError(CANNOT_MERGE)
