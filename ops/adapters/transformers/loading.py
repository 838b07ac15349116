"""`load_quantized`.

`from_pretrained` does the loading, so its options, its sharding and its offloading all hold. In place of the files it
gets lazy tensors: the parts of each experts' codes, and floats for whatever else the files hold as codes.
"""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._core import checks
from ...quantized.buffer import QBuffer
from ...quantized.qtensor import QTensor
from . import published
from .assembly import Assembly, Piece, Source, find_sources
from .codes import Storage
from .expert_weights import codes_of, experts_in, storages_of, store_codes, weight_names, weight_of
from .experts import refuse_unknown_flags
from .files import OP, Lazy, in_memory, open_files
from .options import NAME, hub_options
from .published import Coded
from .rounding import Rounding
from .schemes import Loader, Scheme, note_scheme


def load_quantized(
    name: str | os.PathLike[str],
    format: str | None = None,
    *,
    group_size: int | None = None,
    symmetric: bool = True,
    **options: Any,
) -> Any:
    """`from_pretrained(name, **options)` for a model whose experts are codes, and run on `"fanout"`.

    It reads one expert at a time, so the experts' floats are never in memory. Quantized layers outside the experts
    become floats. The model has the class that its `config.json` names, or else that of `AutoModelForCausalLM`.

    Args:
        name: A model on the hub, or a folder.
        format: Without one, it keeps the checkpoint's own codes and scales, bit for bit: block FP8, MXFP4,
            compressed-tensors, or those that `save_pretrained` wrote. With one, it quantizes a checkpoint of floats as
            `quantize_experts` does, with its `group_size` and `symmetric`.

    Raises:
        TypeError: An argument has the wrong Python type.
        RuntimeError: The checkpoint has a scheme that cannot be kept, has one beside a `format`, or has neither. Or the
            model has no experts, or a tensor is missing or damaged; the message names it.

    Example:
        >>> import tempfile
        >>> from transformers import MixtralConfig, MixtralForCausalLM
        >>> config = MixtralConfig(hidden_size=64, intermediate_size=32, num_hidden_layers=1, vocab_size=9)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     MixtralForCausalLM(config).save_pretrained(folder)
        ...     model = load_quantized(folder, "int4")
        >>> model.model.layers[0].mlp.experts.quantized_down_proj.q
        QTensor(format='int4', shape=(8, 64, 32), block_shape=(1, 1, 32), device='cpu')
    """
    if not isinstance(name, (str, os.PathLike)):
        raise checks.wrong_type(OP, "name", name, "a str or a path")
    if format is None and (group_size is not None or symmetric is not True):
        raise RuntimeError(f"{OP}: group_size and symmetric need a format; without one the checkpoint's scheme is kept")
    for option in ("quantization_config", "gguf_file", "state_dict"):
        if options.get(option) is not None:
            raise RuntimeError(f"{OP}: it takes no {option}, as it reads and quantizes the files itself")
    rounding = None if format is None else Rounding(OP, format, group_size, symmetric)
    # transformers would give a tensor that is missing random values, and not say which one has another shape.
    own: dict[str, Any] = {"quantization_config": Request(rounding, options.get("key_mapping"))}
    own |= dict.fromkeys(("output_loading_info", "ignore_mismatched_sizes"), True)
    model, info = _class_of(name, options).from_pretrained(name, **options | own)
    if info["missing_keys"]:
        first, *others = sorted(info["missing_keys"])
        raise RuntimeError(f"{OP}: the files hold no {first}" + (f", nor {len(others)} more" if others else ""))
    if info["mismatched_keys"] and not options.get("ignore_mismatched_sizes"):
        key, found, expected = min(info["mismatched_keys"])
        raise RuntimeError(f"{OP}: {key} has shape {list(found)}, expected {list(expected)}")
    return (model, info) if options.get("output_loading_info") else model


def _class_of(name: str | os.PathLike[str], options: dict[str, Any]) -> Any:
    config = options.get("config")
    if isinstance(config, PreTrainedConfig):
        fields = vars(config)
    else:
        fields, _ = PreTrainedConfig.get_config_dict(name, **hub_options(options))
    found = getattr(transformers, (fields.get("architectures") or [""])[0], None)
    is_remote = "auto_map" in fields and options.get("trust_remote_code")
    is_model = isinstance(found, type) and issubclass(found, PreTrainedModel)
    return found if is_model and not is_remote else AutoModelForCausalLM


class Request(QuantizationConfigMixin):
    """The `quantization_config` by which the hooks know a call of `load_quantized`."""

    def __init__(self, rounding: Rounding | None, key_mapping: dict[str, str] | None) -> None:
        self.quant_method = NAME
        self.rounding = rounding
        self.key_mapping = key_mapping

    def reader(self, config: Any, weights_only: bool) -> "Reader | None":
        """Takes the checkpoint's scheme out of `config`. `None` for a scheme of ours, which needs no reader."""
        owners = [
            each for each in (config, config.get_text_config(decoder=True)) if hasattr(each, "quantization_config")
        ]
        scheme: Any = next(filter(None, (each.quantization_config for each in owners)), {})
        scheme = scheme if isinstance(scheme, dict) else scheme.to_dict()
        if scheme and self.rounding is not None:
            raise RuntimeError(
                f"{OP}: the checkpoint is quantized already, by {scheme.get('quant_method')!r}; give no format, and "
                "its codes are kept"
            )
        if not scheme and self.rounding is None:
            raise RuntimeError(f'{OP}: the checkpoint holds floats; give a format to quantize them, such as "int4"')
        if scheme.get("quant_method") == NAME:
            return None
        layout = published.layout_of(scheme) if scheme else None
        for owner in owners:
            vars(owner).pop("quantization_config", None)
        return Reader(self, layout, weights_only)


class Reader(Loader):
    """Makes room for the codes, and the lazy tensors that fill it.

    Attributes:
        state: What `from_pretrained` loads in place of the files, until it takes it.
    """

    requires_calibration = False

    def __init__(self, request: Request, layout: published.Layout | None, weights_only: bool) -> None:
        super().__init__(request, pre_quantized=False)  # So transformers reads in turn, and not ahead on threads.
        self._request = request
        self._layout = layout
        self._weights_only = weights_only
        self._dtypes: dict[str, torch.dtype] = {}
        self.state: dict[str, Lazy] | None = None

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> Any:
        modules = experts_in(model)
        if not modules:
            raise RuntimeError(f"{OP}: {type(model).__name__} has no module that takes an experts_implementation")
        with torch.device("cpu"):
            tensors = self._open(options["checkpoint_files"])
            sources = find_sources(model, tensors, get_model_conversion_mapping(model, self._request.key_mapping))
            parts: dict[str, Lazy] = {}
            for path, experts in list(model.named_modules()):
                if experts in modules:
                    parts |= self._replace_weights(path, experts, sources, tensors)
        scheme = Scheme.of([storages_of(experts) for experts in modules])
        if scheme is None:
            raise RuntimeError(f"{OP}: the checkpoint's experts are floats, so there are no codes to keep")
        self.quantization_config = scheme
        note_scheme(model.config, scheme)
        self._dtypes = {key: part.dtype for key, part in parts.items()}
        unused = {key for name, source in sources.items() if published.is_of_activations(name) for key in source.keys}
        unused -= {key for name in model.state_dict() if name in sources for key in sources[name].keys}
        self.state = parts | {
            key: each.floats() if isinstance(each, Coded) else each
            for key, each in tensors.items()
            if key not in unused
        }
        return model

    def _open(self, paths: list[str]) -> dict[str, Piece]:
        files = open_files(paths, self._weights_only)
        coded = {} if self._layout is None else self._layout(files)
        return {**files, **coded}

    def _replace_weights(
        self, path: str, experts: Any, sources: dict[str, Source], tensors: dict[str, Piece]
    ) -> dict[str, Lazy]:
        """Gives the parts of its codes, and takes their sources out of `tensors`. Experts of floats may stay so."""
        refuse_unknown_flags(experts)
        rounding = self._request.rounding
        assemblies = {}
        pieces: list[Piece] = []
        for name in weight_names(experts):
            key = f"{path}.{name}"
            if key not in sources:
                raise RuntimeError(f"{OP}: the files hold no tensor for {key}")
            weight = getattr(experts, name).detach()
            assemblies[name] = Assembly(key, weight, experts.is_transposed, sources[key], experts.config)
            pieces += sources[key].all_pieces
        floats = [piece for piece in pieces if isinstance(piece, Lazy)]
        if rounding is None and len(floats) == len(pieces):
            return {}
        if rounding is None and floats:
            raise RuntimeError(f"{OP}: {path} cannot keep codes beside floats, but {floats[0].name} is not quantized")
        frames = {}
        readers = {}
        for name, assembly in assemblies.items():
            weight = weight_of(experts, name)
            storage, readers[name] = assembly.keep() if rounding is None else _rounded(assembly, rounding, weight.dtype)
            frames[name] = storage.frame(weight.shape)
            for key in sources[f"{path}.{name}"].keys:
                tensors.pop(key, None)
        store_codes(experts, frames)
        paths = {module: prefix for prefix, module in experts.named_modules(prefix=path)}
        parts: dict[str, Lazy] = {}
        for name, codes in codes_of(experts).items():
            parts |= _lazy_parts(paths[codes], codes, readers[name])
        return parts

    def take(self, load_config: Any) -> tuple[dict[str, Lazy] | None, Any]:
        """The state, and a config under which a model's `_keep_in_fp32_modules` casts no codes."""
        state = self.state
        self.state = None
        plan = load_config.dtype_plan and self._dtypes | load_config.dtype_plan
        return state, dataclasses.replace(load_config, dtype_plan=plan)

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        """The model is then as one that was saved with these codes and loaded again."""
        model.hf_quantizer = Loader(self.quantization_config)
        return model


def _rounded(assembly: Assembly, rounding: Rounding, dtype: torch.dtype) -> tuple[Storage, Callable[[int], QTensor]]:
    return rounding.storage(dtype), lambda expert: rounding(assembly.floats(expert))


def _lazy_parts(path: str, codes: QBuffer, read_expert: Callable[[int], QTensor]) -> dict[str, Lazy]:
    """The state of `codes`. Reading one part makes them all, and the others wait for their turn."""
    likes = {name: (part.shape, part.dtype) for name, part in codes.named_parameters()}
    waiting: dict[tuple[str, range], Tensor] = {}

    def read(name: str, experts: range | None) -> Tensor:
        experts = range(likes[name][0][0]) if experts is None else experts
        if (name, experts) not in waiting:
            for each, (shape, dtype) in likes.items():
                waiting[each, experts] = torch.empty(len(experts), *shape[1:], dtype=dtype, device="cpu")
            for number, expert in enumerate(experts):
                with torch.device("cpu"):
                    q = read_expert(expert)
                for each, (_, dtype) in likes.items():
                    waiting[each, experts][number] = getattr(q, each)[0].view(dtype)
        return waiting.pop((name, experts))

    parts = [
        Lazy(f"{path}.{name}", tuple(shape), dtype, functools.partial(read, name))
        for name, (shape, dtype) in likes.items()
    ]
    parts.append(in_memory(f"{path}.layout", codes._encoded_layout(torch.device("cpu"))))
    return {part.name: part for part in parts}
