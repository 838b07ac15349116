"""`load_quantized` keeps a checkpoint's codes, or quantizes its floats as it reads them. Anything else is an error."""

import copy
import json
import re

import pytest
import torch
from torch.testing import assert_close

from tests.adapters import published_checkpoints as makers
from tests.adapters.published_checkpoints import WEIGHTS, block_fp8, compressed, float_state, publish, read, write
from tests.adapters.transformers_models import build, tiny_config, tiny_model
from tests.support.optional import needs

transformers = needs("transformers")
adapter = needs("ops.adapters.transformers")
pytestmark = pytest.mark.usefixtures("without_kernels")

TOKENS = torch.arange(3, 21).view(2, 9)
EXPERTS = "model.layers.0.mlp.experts"
QUERY = "model.layers.0.self_attn.q_proj.weight"
load = transformers.AutoModelForCausalLM.from_pretrained

# Each layout's maker, and the format and the blocks in which the experts' down projection is kept.
LAYOUTS = {
    "block FP8": (block_fp8, "float8_e4m3fn", (128, 128)),
    "FP8 for each tensor": (lambda: block_fp8(None), "float8_e4m3fn", (-1, -1)),
    "MXFP8": (
        lambda: block_fp8((1, 32), "ue8m0", "mxfp8", scale_as=lambda scale: scale.view(torch.uint8)),
        "float8_e4m3fn",
        (1, 32),
    ),
    "FP8 with float4 experts": (makers.fp8_with_float4_experts, "float4_e2m1fn", (1, 32)),
    "MXFP4": (makers.gpt_oss_mxfp4, "float4_e2m1fn", (1, 32)),
    "W4A16": (lambda: compressed("W4A16"), "uint4", (1, 128)),
    "W4A16_ASYM": (lambda: compressed("W4A16_ASYM"), "uint4", (1, 128)),
    "W4A16 for each channel": (lambda: compressed("W4A16", strategy="channel", group_size=None), "uint4", (1, -1)),
    "W2A16": (lambda: compressed("W2A16", symmetric=False), "uint2", (1, 128)),
    "W8A16": (lambda: compressed("W8A16"), "uint8", (1, 128)),
    "W8A16, asymmetric": (lambda: compressed("W8A16", symmetric=False), "uint8", (1, 128)),
    "W8A8": (lambda: compressed("W8A8"), "int8", (1, -1)),
    "W8A8, asymmetric": (lambda: compressed("W8A8", symmetric=False), "int8", (1, -1)),
    "W4AFP8": (lambda: compressed("W4AFP8"), "int8", (1, 128)),
    "FP8": (lambda: compressed("FP8"), "float8_e4m3fn", (-1, -1)),
    "FP8_DYNAMIC": (lambda: compressed("FP8_DYNAMIC"), "float8_e4m3fn", (1, -1)),
    "FP8_BLOCK": (lambda: compressed("FP8_BLOCK"), "float8_e4m3fn", (128, 128)),
    "MXFP4A16": (lambda: compressed("MXFP4A16"), "float4_e2m1fn", (1, 32)),
    "MXFP8A16": (lambda: compressed("MXFP8A16"), "float8_e4m3fn", (1, 32)),
    "mixed": (
        lambda: makers.mixed(compressed("W4A16", ["re:.*experts.*"], group_size=32), compressed("FP8_DYNAMIC")),
        "uint4",
        (1, 32),
    ),
}
# Those that transformers dequantizes itself. It drops the zero points of experts, and takes no blocks of theirs.
DEQUANTIZED = ["block FP8", "MXFP8", "FP8 with float4 experts", "MXFP4", "W4A16", "W8A16", "FP8_DYNAMIC", "mixed"]


def published(layout, folder, **sizes):
    """Large enough for several blocks of 128."""
    model_type = "gpt_oss" if layout == "MXFP4" else "qwen3_moe"
    sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 128, "moe_intermediate_size": 128} | sizes
    config = tiny_config(model_type, **sizes, initializer_range=0.03, num_hidden_layers=1, layer_types=None)
    return publish(build(config), LAYOUTS[layout][0](), folder)


def codes_of(model, name="down_proj"):
    return model.get_submodule(f"{EXPERTS}.quantized_{name}").q


def bits(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)


def summary(module, prefix=""):
    state = {name: tensor for name, tensor in module.state_dict().items() if name.startswith(prefix)}
    return {name: (tensor.dtype, tensor.shape, hash(bits(tensor).numpy().tobytes())) for name, tensor in state.items()}


def assert_same(model, other):
    assert summary(model) == summary(other)
    assert_close(model(TOKENS).logits, other(TOKENS).logits, rtol=0, atol=0)


def assert_has_the_values(model, expected):
    assert_close(float_state(model), dict(expected.state_dict()), rtol=0, atol=0)
    assert_close(model(TOKENS).logits, expected(TOKENS).logits, rtol=1e-4, atol=1e-4)


# Checkpoints of codes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_codes_are_kept_and_have_the_values_that_their_makers_give(layout, tmp_path):
    codes, floats = published(layout, tmp_path)
    model, report = adapter.load_quantized(codes, output_loading_info=True)
    assert not any(report.values())
    assert_has_the_values(model, load(floats))

    q = codes_of(model)
    assert (q.format, q.block_shape[1:]) == LAYOUTS[layout][1:]
    stored = {name: bits(tensor) for name, tensor in sorted(read(codes).items()) if "down_proj" in name}
    for part, pattern in ((q.data, "(weight|packed|blocks)$"), (q.scale, r"(weight_scale(_inv)?|\.scale|_scales)$")):
        assert torch.equal(bits(part), torch.cat([stored[name] for name in stored if re.search(pattern, name)]))

    assert not any(part.requires_grad for name, part in model.named_parameters() if ".quantized_" in name)
    model.save_pretrained(tmp_path / "again")
    assert_same(load(tmp_path / "again"), model)


@pytest.mark.parametrize("layout", DEQUANTIZED)
def test_the_logits_are_those_of_the_model_that_transformers_dequantizes(layout, tmp_path):
    codes, _ = published(layout, tmp_path)
    ours = adapter.load_quantized(codes)
    makers.edit_config(codes, quantization_config=LAYOUTS[layout][0]().config | {"dequantize": True})
    assert_has_the_values(ours, load(codes))


@pytest.mark.parametrize("layout", ["block FP8", "FP8_BLOCK"])
def test_a_projection_that_ends_inside_a_block(layout, tmp_path):
    codes, floats = published(layout, tmp_path, hidden_size=200, moe_intermediate_size=160)
    model = adapter.load_quantized(codes)
    assert_has_the_values(model, load(floats))
    assert codes_of(model, "gate_up_proj").block_shape == (1, 32, 128)


@pytest.mark.parametrize("symmetric", [True, False])
def test_rows_that_end_inside_a_word(symmetric, tmp_path):
    maker = compressed("W4A16", strategy="channel", group_size=None, symmetric=symmetric)
    codes, floats = publish(build(tiny_config("qwen3_moe", moe_intermediate_size=21)), maker, tmp_path)
    assert_has_the_values(adapter.load_quantized(codes), load(floats, experts_implementation="eager"))


def test_fp8_with_a_scalar_scale_that_its_config_does_not_mention(tmp_path):
    maker = block_fp8(None, rename=lambda key: key.removesuffix("_inv"), scale_as=torch.squeeze)
    codes, floats = publish(tiny_model("mixtral"), maker._replace(config={"quant_method": "fp8"}), tmp_path)
    assert_has_the_values(adapter.load_quantized(codes), load(floats))


def test_zero_points_count_whatever_the_config_says(tmp_path):
    maker = compressed("W4A16_ASYM", group_size=16)._replace(config=compressed("W4A16", group_size=16).config)
    codes, floats = publish(tiny_model("mixtral"), maker, tmp_path)
    assert_has_the_values(adapter.load_quantized(codes), load(floats))


def test_a_layer_whose_experts_were_left_as_floats(tmp_path):
    def is_quantized(name, weight):
        return makers.is_projection(name, weight) and ".layers.1." not in name

    codes, floats = publish(tiny_model("mixtral"), block_fp8((16, 16)), tmp_path, is_quantized)
    model = adapter.load_quantized(codes)
    assert_has_the_values(model, load(floats))
    model.save_pretrained(tmp_path / "again")
    assert_same(adapter.load_quantized(tmp_path / "again"), model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("layout", ["block FP8", "MXFP4", "W4A16"])
def test_a_dtype_casts_all_but_the_codes_and_their_scales(layout, dtype, tmp_path):
    codes, _ = published(layout, tmp_path)
    model = adapter.load_quantized(codes, dtype=dtype)
    assert model.get_parameter(QUERY).dtype == dtype
    assert summary(model.get_submodule(EXPERTS), "quantized") == summary(
        adapter.load_quantized(codes).get_submodule(EXPERTS), "quantized"
    )
    assert model.generate(TOKENS, max_new_tokens=2, min_new_tokens=2).shape == (2, 11)


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded modules")
@pytest.mark.parametrize("layout", ["block FP8", "MXFP4", "W4A16_ASYM", None])
def test_a_device_map_offloads_the_codes(layout, tmp_path):
    needs("accelerate")
    codes, floats = published(layout or "block FP8", tmp_path)
    arguments = (codes,) if layout else (floats, "int4")
    expected = adapter.load_quantized(*arguments)
    device_map = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    device_map["model.layers"] = "disk"
    model = adapter.load_quantized(*arguments, device_map=device_map, offload_folder=tmp_path / "offloaded")
    assert_close(model(TOKENS).logits, expected(TOKENS).logits)
    assert model.get_parameter(f"{EXPERTS}.quantized_down_proj.data").is_meta
    model.save_pretrained(tmp_path / "again")
    assert_same(load(tmp_path / "again"), expected)
    assert_same(adapter.load_quantized(*arguments, device_map="auto"), expected)


# Checkpoints of floats


@pytest.mark.parametrize(
    ("model_type", "scheme", "saving"),
    [
        ("mixtral", {"format": "int4"}, {"max_shard_size": "20KB"}),
        ("mixtral", {"format": "int8"}, {"save_original_format": False}),
        ("gpt_oss", {"format": "float4_e2m1fn"}, {}),
        ("granitemoe", {"format": "uint4", "group_size": 24, "symmetric": False}, {}),
        ("nemotron_h", {"format": "uint2", "group_size": -1}, {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_floats_get_the_codes_of_quantize_experts(model_type, scheme, saving, dtype, tmp_path):
    tiny_model(model_type).save_pretrained(tmp_path / "floats", **saving)
    model = adapter.load_quantized(tmp_path / "floats", **scheme, dtype=dtype)
    assert_same(model, adapter.quantize_experts(load(tmp_path / "floats", dtype=dtype), **scheme))
    model.save_pretrained(tmp_path / "codes")
    assert_same(adapter.load_quantized(tmp_path / "codes"), model)


def test_other_ways_to_name_a_model_and_its_files(tmp_path):
    model = tiny_model("mixtral")
    config = copy.deepcopy(model.config)  # It names no class.
    model.model.save_pretrained(tmp_path / "base")
    config.save_pretrained(tmp_path / "pickled")
    torch.save(model.state_dict(), tmp_path / "pickled/pytorch_model.bin")
    adapter.quantize_experts(model)
    assert_same(adapter.load_quantized(tmp_path / "pickled", "int8"), model)
    assert_same(adapter.load_quantized(str(tmp_path), "int8", subfolder="pickled", config=config), model)
    assert not hasattr(config, "quantization_config")
    base = adapter.load_quantized(tmp_path / "base", "int8")
    assert_close(base.state_dict(), model.model.state_dict(), rtol=0, atol=0)


def test_a_config_that_is_given_keeps_its_scheme(tmp_path):
    codes, _ = publish(tiny_model("mixtral"), block_fp8((16, 16)), tmp_path)
    config = transformers.AutoConfig.from_pretrained(codes)
    assert_same(*(adapter.load_quantized(codes, config=config) for _ in range(2)))


def test_it_holds_the_result_and_the_floats_of_less_than_a_layer(tmp_path):
    config = tiny_config("mixtral", hidden_size=128, intermediate_size=128, num_local_experts=16, num_hidden_layers=3)
    build(config).save_pretrained(tmp_path)
    with torch.profiler.profile(profile_memory=True) as profile:
        model = adapter.load_quantized(tmp_path, "int4")
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).cumsum(0)
    result = sum(tensor.nbytes for tensor in model.state_dict().values())
    layer = 16 * 3 * 128 * 128 * 4
    assert result <= held.max() < result + layer / 2


# What is refused


def parts_of(tensors):
    """The names of the tensors of one expert's weight, and of one weight outside the experts."""
    pattern = rf"{EXPERTS}\.(2\.up_proj\.weight|down_proj(?!_bias))|{QUERY}"
    return [name for name in tensors if re.match(pattern, name)]


def names_in(name):
    """An error may name a missing weight by its codes, or by the floats that they stand for."""
    return re.escape(name.removesuffix("_packed"))


@pytest.mark.parametrize("layout", ["block FP8", "MXFP4", "W4A16_ASYM", "W8A8"])
def test_any_tensor_that_is_missing_or_of_another_shape_or_dtype_is_named(layout, tmp_path):
    codes, _ = published(layout, tmp_path, num_attention_heads=2)
    tensors = read(codes)
    assert len(parts_of(tensors)) >= 3
    for name in parts_of(tensors):
        others = {key: tensor for key, tensor in tensors.items() if key != name}
        tensor = tensors[name]
        damages = [{}, {name: torch.cat([tensor, tensor])}]
        if layout != "MXFP4" or name != QUERY:
            damages.append({name: torch.zeros_like(tensor, dtype=torch.int16)})
        for damage in damages:
            write(codes, others | damage)
            with pytest.raises(RuntimeError, match=f"load_quantized: .*{names_in(name)}"):
                adapter.load_quantized(codes)


@pytest.mark.parametrize("name", [f"{EXPERTS}.1.down_proj.weight_scale_inv", f"{QUERY}_scale_inv"])
def test_a_scale_that_is_nan_is_named(name, tmp_path):
    codes, _ = published("block FP8", tmp_path)
    tensors = read(codes)
    tensors[name][0, 0] = torch.nan
    write(codes, tensors)
    with pytest.raises(RuntimeError, match=f"{name} is damaged"):
        adapter.load_quantized(codes)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"experts\.2\.", r"hold no .*experts\.2\.gate_proj\.weight"),
        (r"experts\.3\.", r"hold no .*experts\.3\.gate_proj\.weight"),
        (r"experts\.\d\.up_proj", r"gate_up_proj is .* nothing matches .*up_proj"),
        (r"layers\.1\.mlp\.experts", r"hold no tensor for model\.layers\.1\.mlp\.experts\.gate_up_proj"),
        (r"model\.norm", r"hold no model\.norm\.weight"),
    ],
)
def test_floats_that_are_missing_are_named(pattern, message, tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    write(tmp_path, {name: tensor for name, tensor in read(tmp_path).items() if not re.search(pattern, name)})
    with pytest.raises(RuntimeError, match=message):
        adapter.load_quantized(tmp_path, "int4")


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("count", [3, 5])
def test_another_number_of_experts_than_the_config_has(model_type, count, tmp_path):
    tiny_model(model_type).save_pretrained(tmp_path)
    makers.edit_config(tmp_path, num_local_experts=count)
    with pytest.raises(RuntimeError, match=r"load_quantized: .*experts"):
        adapter.load_quantized(tmp_path, "int4")


def test_files_that_are_missing_truncated_or_no_safetensors(tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path, max_shard_size="100KB")
    files = json.loads((tmp_path / f"{WEIGHTS}.index.json").read_text())["weight_map"]
    for file in set(files.values()):
        path = tmp_path / file
        names = "|".join(re.escape(name) for name in files if files[name] == file)
        whole = path.read_bytes()
        for content, message in ((whole[:-1], f"truncated: .*({names})"), (b"version https", "damaged"), (b"", "")):
            path.write_bytes(content)
            with pytest.raises(RuntimeError, match=f"{file} is {message}"):
                adapter.load_quantized(tmp_path, "int4")
        path.unlink()
        with pytest.raises(RuntimeError, match=f"{file} is missing.*({names})"):
            adapter.load_quantized(tmp_path, "int4")
        path.write_bytes(whole)


def with_weights(**changes):
    config = compressed("W4A16").config
    config["config_groups"]["group_0"]["weights"] |= changes
    return config


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (lambda: {"quant_method": "gptq", "bits": 4}, "quant_method is 'gptq'"),
        (lambda: {"quant_method": "awq"}, "quant_method is 'awq'"),
        (lambda: {"load_in_4bit": True}, "quant_method is 'bitsandbytes'"),
        (lambda: compressed("NVFP4").config, "format 'nvfp4-pack-quantized'"),
        (lambda: compressed("MXFP6A16").config, "format 'mxfp6-pack-quantized'"),
        (lambda: compressed("W3A16").config, "weights of int3"),
        (lambda: compressed("FP8", symmetric=False).config, "asymmetric weights of float8"),
        (lambda: with_weights(actorder="group"), "actorder 'group'"),
        (lambda: with_weights() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (
            lambda: (
                with_weights()
                | {"transform_config": {"config_groups": {"u": {"type": "hadamard", "apply": [{"location": "input"}]}}}}
            ),
            "transform 'hadamard'",
        ),
        (lambda: block_fp8().config, "experts are floats"),
    ],
)
def test_a_scheme_that_cannot_be_kept_is_refused_by_name(scheme, message, tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    makers.edit_config(tmp_path, quantization_config=scheme())
    with pytest.raises(RuntimeError, match=f"load_quantized: .*{message}"):
        adapter.load_quantized(tmp_path)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: compressed("W8A8", ["re:.*w3"]), r"cannot keep two schemes, but .*w1\.weight_packed .* and .*w3"),
        (lambda: compressed("W8A8")._replace(encode=lambda *_: None), r"beside floats, but .*w3\.weight is not"),
    ],
)
def test_gate_and_up_projections_that_differ(other, message, tmp_path):
    gates = compressed("W4A16", ["re:.*w[12]"], group_size=16)
    ups = other()
    maker = makers.mixed(gates, ups)._replace(encode=lambda name, x: (ups if "w3" in name else gates).encode(name, x))
    codes, _ = publish(tiny_model("mixtral"), maker, tmp_path, lambda name, x: ".experts." in name)
    with pytest.raises(RuntimeError, match=message):
        adapter.load_quantized(codes)


def test_codes_are_never_taken_for_floats(tmp_path):
    codes, floats = publish(tiny_model("mixtral"), block_fp8((16, 16)), tmp_path)
    with pytest.raises(RuntimeError, match="quantized already, by 'fp8'"):
        adapter.load_quantized(codes, "int4")
    (codes / "config.json").write_bytes((floats / "config.json").read_bytes())
    with pytest.raises(RuntimeError, match=r"weight has dtype torch\.float8_e4m3fn, but config\.json has no scheme"):
        adapter.load_quantized(codes, "int4")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"name": 3}, TypeError, "name must be a str or a path"),
        ({}, RuntimeError, "the checkpoint holds floats; give a format"),
        ({"group_size": 32}, RuntimeError, "group_size and symmetric need a format"),
        ({"format": "int3"}, RuntimeError, ".*int3"),
        ({"format": "int4", "group_size": 0}, RuntimeError, "group_size must be"),
        ({"format": "int4", "quantization_config": {"quant_method": "fp8"}}, RuntimeError, "it takes no quantization"),
    ],
)
def test_bad_arguments(arguments, error, message, tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    with pytest.raises(error, match=f"load_quantized: {message}"):
        adapter.load_quantized(**{"name": tmp_path} | arguments)


def test_a_model_without_experts_is_refused(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="LlamaForCausalLM has no module that takes an experts_implementation"):
        adapter.load_quantized(tmp_path, "int4")
