"""What `save_pretrained` writes for quantized experts, and what `from_pretrained` checks, so that no weight is lost."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from .codes import Codes
from .expert_weights import codes_of, experts_in, is_key_of_codes, storages_of
from .options import NAME
from .schemes import Scheme


def stubs(model: torch.nn.Module) -> dict[str, Tensor]:
    """One element under the name of each float weight that is now codes.

    A transformers that does not know our codes would give the missing weights random values. A wrong shape it refuses.
    """
    quantized = {experts: codes_of(experts) for experts in experts_in(model)}
    return {
        f"{path}.{name}": torch.full((1, 1, 1), torch.nan, device="cpu")
        for path, module in model.named_modules()
        for name in quantized.get(module, ())
    }


def _configs_in(config: Any) -> list[Any]:
    parts = [getattr(config, name, None) for name in config.sub_configs]
    return [config, *(each for part in parts if isinstance(part, PreTrainedConfig) for each in _configs_in(part))]


@contextlib.contextmanager
def described(model: Any) -> Iterator[None]:
    """Inside it, the model's config says how this model's experts are stored, and nothing else."""
    scheme = Scheme.of([storages_of(experts) for experts in experts_in(model)])
    with contextlib.ExitStack() as undo:

        def change(owner: Any, name: str, value: Any) -> None:
            """`None` removes the attribute."""
            if name in vars(owner):
                undo.callback(vars(owner).__setitem__, name, vars(owner).pop(name))
            if value is not None:
                undo.callback(vars(owner).pop, name)
                vars(owner)[name] = value

        for config in _configs_in(model.config):
            if _is_ours(vars(config).get("quantization_config")):
                change(config, "quantization_config", None)
                change(config, "experts_implementation", None)
        if scheme is not None:
            if (other := getattr(model.config, "quantization_config", None)) is not None:
                raise RuntimeError(f"save_pretrained: the model has quantized experts, but its config says {other}")
            change(model.config, "quantization_config", scheme)
            # A process without the adapter refuses this name before it reads any weight.
            change(model.config, "experts_implementation", NAME)
            # With a quantizer, transformers saves the model's own state in place of one that it is given.
            change(model, "hf_quantizer", None)
        yield


def _is_ours(method: Any) -> bool:
    """A config that was read without its model holds a dict."""
    return isinstance(method, Scheme) or (isinstance(method, dict) and method.get("quant_method") == NAME)


def _lacking(loading_info: Any) -> set[str]:
    return loading_info.missing_keys | {key for key, *_ in loading_info.mismatched_keys}


def _refuse_random_experts(model: Any, loading_info: Any) -> None:
    """For files with codes that the model has no place for, as under a config of floats."""
    modules = experts_in(model)
    weights = {f"{path}.down_proj" for path, module in model.named_modules() if module in modules}
    if absent := weights & _lacking(loading_info):
        raise RuntimeError(
            f"from_pretrained: the files hold quantized experts, but the config expects floats for {min(absent)}; "
            "load them with the config.json that save_pretrained wrote"
        )


def check_loaded(model: Any, loading_info: Any) -> None:
    """Every part of every experts' codes must have come from the files, in the scheme of their `config.json`."""
    if any(map(is_key_of_codes, loading_info.unexpected_keys)):
        _refuse_random_experts(model, loading_info)
    if not (names := stubs(model)):
        return
    base = f"{model.base_model_prefix}."  # The files may be those of the model with its head, or without.
    bare_names = {name.removeprefix(base) for name in names}
    loading_info.unexpected_keys -= {
        key for key in loading_info.unexpected_keys if key.removeprefix(base) in bare_names
    }
    for name in names:  # Experts that shared their floats each have their own codes.
        model.all_tied_weights_keys.pop(name, None)
    lacking = _lacking(loading_info)
    for path, codes in model.named_modules():
        if not isinstance(codes, Codes):
            continue
        if absent := sorted(lacking & codes.state_dict(prefix=f"{path}.").keys()):
            raise RuntimeError(
                f"from_pretrained: the files hold no {', '.join(absent)} in the scheme of their config.json"
            )
        codes.check_layout(path, codes.layout)
        codes.finish_loading()
