"""Checkpoints in the published layouts, with codes and values that come from the code of each layout's makers."""

import functools
import json
import shutil
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F

import ops
from tests.support.optional import needs

safetensors = needs("safetensors.torch")
transformers = needs("transformers")
fp8 = needs("transformers.integrations.finegrained_fp8")
mxfp4 = needs("transformers.integrations.mxfp4")

WEIGHTS = "model.safetensors"


class Maker(NamedTuple):
    """`encode(name, weight)` gives the tensors that stand for a weight, and its values. `None` leaves it floats."""

    config: dict
    encode: Callable


def block_fp8(block=(128, 128), scale_fmt="float", method="fp8", rename=lambda key: key, scale_as=None):
    """transformers' own quantizer, on weights that are padded to whole blocks as DeepSeek's kernels take them."""
    config = transformers.FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)

    def encode(name, weight):
        rows, columns = weight.shape[-2:]
        padded = F.pad(weight, (0, -columns % block[1], 0, -rows % block[0])) if block else weight
        (_, codes), (key, scale) = fp8.Fp8Quantize(quantizer).convert({name: padded}).items()
        values = fp8.Fp8Dequantize(quantizer)._dequantize_one(codes, scale, torch.float32)
        scale = scale if scale_as is None else scale_as(scale)
        return {name: codes[..., :rows, :columns], rename(key): scale}, values[..., :rows, :columns]

    return Maker(config.to_dict() | {"quant_method": method}, encode)


def fp8_with_float4_experts():
    """As DeepSeek-V4 is published. Any bytes are codes."""
    others = block_fp8(scale_fmt="ue8m0", rename=lambda key: key.replace("weight_scale_inv", "scale"))

    def encode(name, weight):
        if ".experts." not in name:
            return others.encode(name, weight)
        codes = torch.randint(-128, 128, (len(weight), weight.size(1) // 2), dtype=torch.int8)
        scale = torch.randint(119, 123, (len(weight), weight.size(1) // 32), dtype=torch.uint8)
        values = fp8.Fp8Dequantize(None)._dequantize_one(codes, scale, torch.float32)
        return {name: codes, name.replace("weight", "scale"): scale.view(torch.float8_e8m0fnu)}, values

    return Maker(others.config | {"expert_dtype": "fp4"}, encode)


def gpt_oss_mxfp4():
    """transformers has the decoder, but its encoder needs a GPU. Any bytes are codes."""

    def encode(name, weight):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        experts, inputs, outputs = weight.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
        values = mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values

    return Maker({"quant_method": "mxfp4"}, encode)


def compressed(preset, targets=("Linear",), **changes):
    """One of compressed-tensors' presets, with changes to the arguments of its weights."""
    library = needs("compressed_tensors")
    quantization = needs("compressed_tensors.quantization")
    scheme = quantization.preset_name_to_scheme(preset, list(targets))
    scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    format = library.compressors.format.infer_module_format(torch.nn.Linear, scheme).value
    scheme.format = format
    compressor = library.compressors.BaseCompressor.get_value_from_registry(format)
    config = quantization.QuantizationConfig(
        config_groups={"group_0": scheme}, format=format, quantization_status="compressed"
    )

    def encode(name, weight):
        if weight.ndim == 3:
            pairs = [encode(name, matrix) for matrix in weight]
            tensors = {key: torch.stack([each[key] for each, _ in pairs]) for key in pairs[0][0]}
            shapes = {key: torch.tensor(weight.shape) for key in tensors if key.endswith("_shape")}
            return tensors | shapes, torch.stack([values for _, values in pairs])
        scale, zero_point = quantization.utils.calculate_qparams(*_ranges(weight, scheme.weights), scheme.weights)
        state = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}, scheme)
        tensors = {name + key.removeprefix("weight"): tensor for key, tensor in state.items()}
        if scheme.input_activations and not scheme.input_activations.dynamic and name.endswith(".weight"):
            tensors[name.removesuffix("weight") + "input_scale"] = torch.ones(1)
        return tensors, compressor.decompress(state, scheme)["weight"].float()

    return Maker(config.model_dump(mode="json"), encode)


def _ranges(weight, arguments):
    if arguments.strategy == "tensor":
        return weight.aminmax()
    rows, columns = arguments.block_structure or (1, arguments.group_size or weight.size(1))
    highest = functools.partial(F.max_pool2d, kernel_size=(rows, columns), ceil_mode=True)
    return -highest(-weight[None])[0], highest(weight[None])[0]


def mixed(experts, others):
    """As Kimi is published, with one scheme of compressed-tensors for the experts and another for the rest."""
    groups = {
        "group_0": others.config["config_groups"]["group_0"],
        "group_1": experts.config["config_groups"]["group_0"],
    }
    config = others.config | {"config_groups": groups, "format": "mixed-precision"}
    return Maker(config, lambda name, weight: (experts if ".experts." in name else others).encode(name, weight))


def is_projection(name, weight):
    """The matrices of attention and of the experts, as checkpoints quantize them."""
    return weight.ndim >= 2 and "bias" not in name and (".experts." in name or "_proj.weight" in name)


def publish(model, maker, folder, is_quantized=is_projection):
    """Writes `folder/codes`, and `folder/floats` with the values of those codes. It gives both paths."""
    codes = folder / "codes"
    floats = folder / "floats"
    model.save_pretrained(floats)
    shutil.copytree(floats, codes)
    tensors = safetensors.load_file(codes / WEIGHTS)
    values = dict(tensors)
    torch.manual_seed(0)
    for name, weight in list(tensors.items()):
        if is_quantized(name, weight) and (encoded := maker.encode(name, weight)):
            del tensors[name]
            tensors |= encoded[0]
            values[name] = encoded[1]
    write(codes, tensors)
    write(floats, values)
    edit_config(codes, quantization_config=maker.config)
    return codes, floats


def write(folder, tensors):
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    safetensors.save_file(tensors, folder / WEIGHTS, {"format": "pt"})


def read(folder):
    return {name: tensor.clone() for name, tensor in safetensors.load_file(folder / WEIGHTS).items()}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def float_state(model):
    """The state that a model with quantized experts would have, if they were floats."""
    state = {name: tensor for name, tensor in model.state_dict().items() if ".quantized_" not in name}
    for path, module in model.named_modules():
        if isinstance(module, ops.QBuffer):
            values = ops.dequantize(module.q, torch.float32)
            is_transposed = model.get_submodule(path.rpartition(".")[0]).is_transposed
            state[path.replace(".quantized_", ".")] = values.mT if is_transposed else values
    return state
