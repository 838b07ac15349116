"""No save, load, cast or interruption of a model with quantized experts ends in other weights without an error."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import ops
from tests.adapters.transformers_models import build, tiny_config
from tests.support.optional import needs
from tests.support.process import python

transformers = needs("transformers")
safetensors = needs("safetensors.torch")
adapter = needs("ops.adapters.transformers")
pytestmark = pytest.mark.usefixtures("without_kernels")

TOKENS = torch.arange(3, 21).view(2, 9)
RELEASED = Path(__file__).parents[1] / "released/v2/quantized-experts"
load = transformers.AutoModelForCausalLM.from_pretrained


def mixtral():
    return build(tiny_config("mixtral", num_hidden_layers=3))


def assert_same(model, other):
    assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)
    assert_close(model(TOKENS).logits, other(TOKENS).logits)


def assert_survives_saving(model, folder, **options):
    model.save_pretrained(folder, **options)
    loaded, report = load(folder, output_loading_info=True)
    assert not any(report.values())
    assert not any(part.requires_grad for name, part in loaded.named_parameters() if "quantized" in name)
    assert_same(loaded, model)
    return loaded


@pytest.mark.parametrize("name", ["mixtral_int4", "gpt_oss_uint4"])
def test_what_the_release_saved_gives_the_same_logits(name, tmp_path):
    """`logits.safetensors` has what that release computed from each folder."""
    model, report = load(RELEASED / name, output_loading_info=True)
    assert not any(report.values())
    assert_close(model(TOKENS).logits, safetensors.load_file(RELEASED / "logits.safetensors")[name])
    assert_survives_saving(model, tmp_path)


def test_a_process_without_the_adapter_raises(tmp_path):
    model = adapter.quantize_experts(mixtral())
    model.save_pretrained(tmp_path)
    for name, each in {"quantized": model, "loaded": load(tmp_path)}.items():  # As other savers do, with no stubs.
        each.config.save_pretrained(tmp_path / name)
        safetensors.save_file(each.state_dict(), tmp_path / name / "model.safetensors")
        assert_same(load(tmp_path / name), model)
    program = """
import sys, transformers
ways = [{}, {"ignore_mismatched_sizes": True}, {"subfolder": "quantized"}, {"subfolder": "loaded"}]
for options in (*ways, {"experts_implementation": "eager"}):
    try:
        transformers.MixtralForCausalLM.from_pretrained(sys.argv[1], **options)
    except (ValueError, RuntimeError) as error:
        print(type(error).__name__, "fanout" in str(error))
"""
    assert python("-c", program, tmp_path).stdout.splitlines() == [*["ValueError True"] * 4, "RuntimeError False"]


@pytest.mark.parametrize("options", [{"max_shard_size": "20KB"}, {"save_original_format": False}], ids=str)
def test_ways_to_save(options, tmp_path):
    model = adapter.quantize_experts(mixtral(), "uint4", group_size=16, symmetric=False)
    settings = model.config.to_dict()
    assert_survives_saving(model, tmp_path, **options)
    assert model.config.to_dict() == settings | {"architectures": ["MixtralForCausalLM"]}


@pytest.mark.parametrize("group_size", [1, 24, 1000])
def test_unusual_groups_and_a_model_without_its_head(group_size, tmp_path):
    model = adapter.quantize_experts(mixtral(), group_size=group_size, symmetric=False)
    assert_survives_saving(model, tmp_path)
    base, report = transformers.AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert report["unexpected_keys"] == {"lm_head.weight"}
    assert_close(base.state_dict(), model.model.state_dict(), rtol=0, atol=0)


def test_a_loaded_model_saves_the_state_that_it_is_given(tmp_path):
    loaded = assert_survives_saving(adapter.quantize_experts(mixtral()), tmp_path / "first")
    other = mixtral()
    other.model.layers[0].mlp.experts.down_proj.data *= 2
    loaded.save_pretrained(tmp_path / "second", state_dict=adapter.quantize_experts(other).state_dict())
    assert_same(load(tmp_path / "second"), other)


@pytest.mark.parametrize("weight", [1, 4, 6])
def test_an_interrupted_call_leaves_a_whole_model_and_resumes(weight, tmp_path):
    def quantize(*args, **kwargs):
        if interrupted.call_count == weight:
            raise KeyboardInterrupt
        return ops.quantize(*args, **kwargs)

    model = mixtral()
    with (
        mock.patch.object(adapter.rounding, "quantize", wraps=quantize) as interrupted,
        pytest.raises(KeyboardInterrupt),
    ):
        adapter.quantize_experts(model)
    for each in (assert_survives_saving(model, tmp_path), model):
        assert_same(adapter.quantize_experts(each), adapter.quantize_experts(mixtral()))


def test_experts_in_two_schemes_and_in_floats(tmp_path):
    model = mixtral()
    adapter.quantize_experts(model.model.layers[1], "int4", group_size=16)
    adapter.quantize_experts(model.model.layers[2], "float8_e4m3fn")
    with pytest.raises(RuntimeError, match="quantized already"):
        adapter.quantize_experts(model)
    assert_survives_saving(assert_survives_saving(model, tmp_path / "first"), tmp_path / "second")


def test_two_models_of_one_config_object(tmp_path):
    model = mixtral()
    other = type(model)(model.config).eval()
    adapter.quantize_experts(model.model.layers)
    assert_survives_saving(other, tmp_path / "floats")
    assert "fanout" not in (tmp_path / "floats" / "config.json").read_text()
    adapter.quantize_experts(other, "int4")
    assert_survives_saving(model, tmp_path / "int8")
    assert_survives_saving(other, tmp_path / "int4")


def test_a_part_of_a_model_is_saved_alone(tmp_path):
    model = adapter.quantize_experts(transformers.Qwen3_5MoeModel(tiny_config("qwen3_5_moe")))
    model.language_model.save_pretrained(tmp_path)
    loaded = type(model.language_model).from_pretrained(tmp_path)
    assert_close(loaded.state_dict(), model.language_model.state_dict(), rtol=0, atol=0)


def test_experts_whose_floats_were_tied(tmp_path):
    model = transformers.AutoModelForImageTextToText.from_config(tiny_config("diffusion_gemma"))
    assert any(name.endswith("experts.down_proj") for name in model.all_tied_weights_keys)
    adapter.quantize_experts(model).save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("damage", ["missing", "cut"])
@pytest.mark.parametrize("part", ["data", "scale", "zero_point", "layout"])
def test_a_damaged_file_is_an_error_that_names_the_tensor(part, damage, tmp_path):
    adapter.quantize_experts(mixtral(), "uint8", symmetric=False).save_pretrained(tmp_path)
    tensors = safetensors.load_file(tmp_path / "model.safetensors")
    name = f"model.layers.1.block_sparse_moe.experts.quantized_down_proj.{part}"
    tensor = tensors.pop(name)
    if damage == "cut":
        tensors[name] = tensor[:1]
    safetensors.save_file({key: each.clone() for key, each in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(RuntimeError, match=f"layers.1.mlp.experts.quantized_down_proj.{part}"):
        load(tmp_path, ignore_mismatched_sizes=True)


@pytest.mark.parametrize("options", [{}, {"device_map": {"": "disk"}, "offload_buffers": True}], ids=str)
def test_a_config_of_another_scheme_is_an_error(options, tmp_path):
    """As a save leaves it that was interrupted in a folder with older weights."""
    adapter.quantize_experts(mixtral(), "uint8").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["symmetric"] = False
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(RuntimeError, match="in the scheme of their config"):
        load(tmp_path, **options)


def test_a_config_of_floats_is_an_error(tmp_path):
    model = adapter.quantize_experts(mixtral())
    model.save_pretrained(tmp_path)
    ways = [(tmp_path, {"ignore_mismatched_sizes": True}), (None, {"state_dict": model.state_dict()})]
    for folder, options in (*ways, (RELEASED / "mixtral_int4", {"ignore_mismatched_sizes": True})):
        with pytest.raises(RuntimeError, match="the config expects floats"):
            type(model).from_pretrained(folder, config=mixtral().config, **options)
    assert len(load(tmp_path, num_hidden_layers=2).model.layers) == 2  # Codes that are left over do no harm.


def test_float64_scales_are_not_rounded(tmp_path):
    assert_survives_saving(adapter.quantize_experts(mixtral().double()), tmp_path)


def test_casts_keep_the_scales(tmp_path):
    model = mixtral()
    model.model.layers[0].mlp.experts.down_proj.data *= 1e-5
    codes = {key: each.clone() for key, each in adapter.quantize_experts(model).state_dict().items() if "quant" in key}
    model.half().save_pretrained(tmp_path)
    for each in (model, load(tmp_path), load(tmp_path, dtype=torch.bfloat16)):
        assert_close({key: each.state_dict()[key] for key in codes}, codes, rtol=0, atol=0)


def test_float_weights_are_not_passed_over():
    with pytest.raises(RuntimeError, match="gate_up_proj is floats, but these experts are quantized"):
        adapter.quantize_experts(mixtral()).load_state_dict(mixtral().state_dict(), strict=False)


def offload(experts):
    experts.to("meta")


def parametrize(experts):
    torch.nn.utils.parametrize.register_parametrization(experts, "down_proj", torch.nn.Identity())


@pytest.mark.parametrize("change", [offload, parametrize])
def test_weights_that_are_not_at_hand_are_refused_with_nothing_changed(change):
    model = mixtral()
    change(model.model.layers[-1].mlp.experts)
    names = list(model.state_dict())
    with pytest.raises(RuntimeError, match=f"{change.__name__}e?d"):
        adapter.quantize_experts(model)
    assert list(model.state_dict()) == names
    assert not hasattr(model.config, "quantization_config")


def test_a_model_on_meta_is_a_frame_for_a_state():
    model = adapter.quantize_experts(mixtral())
    frame = adapter.quantize_experts(mixtral().to("meta"))
    frame.load_state_dict(model.state_dict(), assign=True)
    assert_close(frame.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_any_blocks_and_dtypes_that_a_layer_is_given_are_saved(tmp_path):
    model = mixtral()
    for layer in model.model.layers:
        experts = layer.mlp.experts
        up = ops.quantize(experts.gate_up_proj, "float8_e4m3fn", block_shape=(1, 16, 16), scale_dtype=torch.bfloat16)
        down = ops.quantize(experts.down_proj.detach(), "uint4", block_shape=(1, -1, 8), symmetric=False)
        down = ops.QTensor(down.data, down.scale, down.zero_point.half(), down.format, down.block_shape)
        adapter.expert_weights.store_codes(experts, {"gate_up_proj": up, "down_proj": down})
    assert_survives_saving(model, tmp_path)


# Offloading


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_device_map_offloads_the_codes(offload_buffers, tmp_path):
    needs("accelerate")
    model = adapter.quantize_experts(mixtral(), "uint4", group_size=16, symmetric=False)
    model.save_pretrained(tmp_path / "first")
    in_memory = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head")
    device_map = dict.fromkeys(in_memory, "cpu") | {"model.layers.1": "disk", "model.layers.2": "disk"}
    loaded = load(tmp_path / "first", device_map=device_map, offload_buffers=offload_buffers)
    gradients = []
    for each in (loaded, model):
        gradients.append(torch.autograd.grad(each(TOKENS, labels=TOKENS).loss, each.model.embed_tokens.weight))
    assert_close(*gradients, rtol=0, atol=0)
    assert torch.equal(*(each.generate(TOKENS, max_new_tokens=3) for each in (loaded, model)))
    offloaded = loaded.model.layers[1:].state_dict()
    assert all(part.is_meta for name, part in offloaded.items() if not name.endswith("layout"))
    with pytest.warns(UserWarning, match="offloaded modules"):
        loaded.save_pretrained(tmp_path / "second")
    assert_same(load(tmp_path / "second"), model)


def test_a_budget_counts_the_bytes_of_the_codes(tmp_path):
    needs("accelerate")
    model = adapter.quantize_experts(build(tiny_config("mixtral", num_hidden_layers=6)), "int4", group_size=32)
    model.save_pretrained(tmp_path)
    budget = sum(part.nbytes for part in model.state_dict().values()) * 3 // 4
    loaded = load(tmp_path, device_map="auto", max_memory={"cpu": budget})
    assert budget / 2 < sum(part.nbytes for part in loaded.state_dict().values() if not part.is_meta) <= budget
    assert_close(loaded(TOKENS).logits, model(TOKENS).logits, rtol=0, atol=0)


def test_accelerate_offloads_a_model_that_was_quantized_in_memory():
    model = adapter.quantize_experts(mixtral(), "float8_e4m3fn")
    expected = model(TOKENS).logits
    needs("accelerate").cpu_offload(model, execution_device="cpu")
    assert_close(model(TOKENS).logits, expected, rtol=0, atol=0)
    assert all(part.is_meta for part in model.parameters())
