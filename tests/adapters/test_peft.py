"""`add_lora` and `load_lora` against peft's own layers on the float model."""

import copy
import json

import pytest
import torch
from torch.testing import assert_close

import ops
from tests.adapters.test_transformers_experts import LAYOUTS, experts_of, tokens_for_experts, trainable
from tests.adapters.test_transformers_sweep import assert_alike, gradients, mixtures, reference, sweep
from tests.adapters.transformers_models import build, tiny_config
from tests.support.allocations import largest_allocation
from tests.support.optional import needs

peft = needs("peft")
transformers = needs("transformers")
safetensors = needs("safetensors.torch")
adapter = needs("ops.adapters.transformers")
lora = needs("ops.adapters.peft")
pytestmark = [pytest.mark.usefixtures("without_kernels"), pytest.mark.filterwarnings("ignore:.*(rank|alpha)_pattern")]

TOKENS = torch.arange(3, 21).view(2, 9)
WEIGHTS = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]
both = pytest.mark.parametrize("format", [None, "int4"], ids=["floats", "codes"])
load = transformers.AutoModelForCausalLM.from_pretrained


def config_of(**options):
    defaults = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj"], "target_parameters": WEIGHTS}
    return peft.LoraConfig(**defaults | {"init_lora_weights": False} | options)


def pair(model, format):
    """The model with its experts in `format`, and a float model with the same values."""
    floats = copy.deepcopy(model)
    if format is not None:
        adapter.quantize_experts(model, format, group_size=8)
        for ours, theirs in zip(*map(adapter.expert_weights.experts_in, (model, floats)), strict=True):
            for name, codes in adapter.expert_weights.codes_of(ours).items():
                values = ops.dequantize(codes.q, torch.float32)
                getattr(theirs, name).data = values.mT.contiguous() if theirs.is_transposed else values
    return model, floats


def models(format, model_type="mixtral", **changes):
    return pair(build(tiny_config(model_type, **changes), experts_implementation="eager"), format)


def adapted(model, floats, **options):
    """Ours and peft's own, which draw the same numbers."""
    results = []
    for add, each in ((lora.add_lora, model), (peft.get_peft_model, floats)):
        torch.manual_seed(1)
        results.append(add(each, config_of(**options)))
    return results


def outcome(model, forward=None):
    loss = (model if forward is None else forward)(TOKENS, labels=TOKENS, use_cache=False).loss
    model.zero_grad()
    loss.backward()
    return loss, {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


@torch.no_grad()
def assert_same_logits(model, other):
    assert_close(model(TOKENS).logits, other(TOKENS).logits, rtol=1e-4, atol=1e-4)


@both
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_has_pefts_values_and_gradients(layout, format):
    experts = experts_of(layout)
    experts.config._experts_implementation = "eager"
    index, x, gates = tokens_for_experts()
    outcomes = []
    for model in adapted(*pair(torch.nn.ModuleDict({"experts": experts}), format), target_modules=[]):
        result = model.experts(x, index.clamp(max=3), gates)
        outcomes.append((result, *torch.autograd.grad(result.sin().sum(), [x, gates, *trainable(model)])))
    assert len(outcomes[0]) == 7
    assert_close(*outcomes, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", ["gated", "no gate, transposed, with a norm for each"])
def test_decoding_gives_what_training_does_with_dropped_choices(layout, dtype):
    experts = adapter.quantize_experts(experts_of(layout).to(dtype))
    model = lora.add_lora(torch.nn.ModuleDict({"experts": experts}), config_of(target_modules=[]))
    index, x, gates = tokens_for_experts()
    expected = model.experts(x.to(dtype), index, gates)
    with torch.no_grad():
        actual = model.experts(x.to(dtype), index, gates)
    assert_close(actual, expected, rtol=0, atol=8 * torch.finfo(dtype).eps * expected.abs().max().item())
    assert not actual[-1].any()


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gpt_oss", {"target_parameters": [*WEIGHTS, "experts.down_proj_bias"], "use_rslora": True}),
        ("granitemoe", {"target_parameters": ["1.block_sparse_moe.experts.down_proj"], "task_type": "CAUSAL_LM"}),
        ("mixtral", {"rank_pattern": {"gate_up_proj": 5}, "modules_to_save": ["lm_head"]}),
        ("qwen3_moe", {"target_modules": "all-linear", "target_parameters": None}),
        ("qwen2_moe", {"target_modules": ".*_proj", "target_parameters": None}),
    ],
    ids=["a bias", "one weight", "ranks", "all-linear", "a pattern"],
)
def test_the_adapter_is_pefts_own_and_opens_on_both_sides(model_type, options, tmp_path):
    ours, theirs = adapted(*models("int4", model_type), **options)
    assert any("experts" in name for name in outcome(ours)[1])
    assert_close(outcome(ours), outcome(theirs), rtol=1e-3, atol=1e-5)
    ours.save_pretrained(tmp_path / "ours")
    theirs.save_pretrained(tmp_path / "theirs")
    states = [safetensors.load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "theirs")]
    assert_close(*states, rtol=0, atol=0)
    assert "ops." not in (tmp_path / "ours/adapter_config.json").read_text()
    model, floats = models("int4", model_type)
    assert_same_logits(peft.PeftModel.from_pretrained(floats, tmp_path / "ours"), ours)
    assert_same_logits(lora.load_lora(model, tmp_path / "theirs"), theirs)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_mixture_has_pefts_gradients():
    def check(task, model_type):
        with reference():
            model = build(tiny_config(model_type, task), task, experts_implementation="eager")
            gradients(model, task)
        if adapter.expert_weights.experts_in(model):
            ours, theirs = adapted(*pair(model, "int4"), target_modules=[])
            assert_alike(gradients(ours, task), gradients(theirs, task))
            assert_close(*map(peft.get_peft_model_state_dict, (ours, theirs)), rtol=0, atol=0)
            yield "right"

    assert len(sweep(check, mixtures())["right"]) >= 45


@both
def test_no_step_builds_a_whole_change(format):
    ours, theirs = adapted(*models(format, num_local_experts=32))
    smallest_weight = 32 * 64 * 32 * 4
    assert largest_allocation(outcome, ours) < smallest_weight / 2
    assert largest_allocation(outcome, theirs) >= smallest_weight


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing(use_reentrant, tmp_path):
    models("int4")[0].save_pretrained(tmp_path)
    model = lora.add_lora(load(tmp_path), config_of()).train()
    expected = outcome(model)
    model.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_close(outcome(model), expected)


def test_it_compiles(fresh_compiler):
    model = lora.add_lora(models("int4")[0], config_of(target_modules=[]))
    assert_close(outcome(model, torch.compile(model, backend="aot_eager", fullgraph=True)), outcome(model))


@pytest.mark.parametrize("how", ["bfloat16", "autocast"])
def test_float32_factors_in_a_16_bit_layer(how):
    experts = adapter.quantize_experts(experts_of("interleaved, with bias"))
    model = lora.add_lora(torch.nn.ModuleDict({"experts": experts}), config_of(target_modules=[]))
    index, x, gates = tokens_for_experts()
    expected = torch.autograd.grad(model.experts(x, index, gates).sum(), trainable(model))
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        result = model.experts(x if how == "autocast" else x.bfloat16(), index, gates)
    for grad, wanted in zip(torch.autograd.grad(result.sum(), trainable(model)), expected, strict=True):
        assert_close(grad, wanted, rtol=0, atol=0.05 * wanted.abs().max().item())


def test_trainer_trains_saves_and_resumes(tmp_path):
    models("int4")[0].save_pretrained(tmp_path / "base")

    def train(**options):
        model = lora.add_lora(load(tmp_path / "base"), config_of(init_lora_weights=True, task_type="CAUSAL_LM"))
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, learning_rate=0.02, activation_checkpointing=True, use_cpu=True
        )
        rows = [{"input_ids": row, "labels": row} for row in TOKENS]
        transformers.Trainer(model, arguments, train_dataset=rows).train(**options)
        return model.eval()

    model = train()
    assert outcome(model)[0] < load(tmp_path / "base")(TOKENS, labels=TOKENS).loss - 0.5
    assert_same_logits(train(resume_from_checkpoint=str(tmp_path / "checkpoint-2")), model)
    assert_same_logits(lora.load_lora(load(tmp_path / "base"), tmp_path / "checkpoint-4"), model)


@both
def test_several_adapters_are_added_switched_and_removed(format, tmp_path):
    ours, theirs = adapted(*models(format))
    theirs.add_adapter("second", config_of(r=2))
    theirs.save_pretrained(tmp_path)
    ours.load_adapter(tmp_path / "second", "second")
    for active in (["second"], ["default", "second"]):
        for each in (ours, theirs):
            each.base_model.set_adapter(active)
        assert_same_logits(ours, theirs)
    assert_same_logits(copy.deepcopy(ours), theirs)
    with ours.disable_adapter():
        assert_same_logits(ours, models(format)[0])
    for each in (ours, theirs):
        each.delete_adapter("default")
    assert_same_logits(ours, theirs)
    base = ours.unload()
    assert_close(base.state_dict(), models(format)[0].state_dict(), rtol=0, atol=0)
    assert_same_logits(base, models(format)[0])


def test_floats_merge_and_take_another_implementation():
    ours, theirs = adapted(*models(None))
    ours.set_experts_implementation("eager")
    assert_same_logits(ours, theirs)
    ours.set_experts_implementation("fanout")
    ours.merge_adapter()
    assert_same_logits(ours, theirs)
    ours.unmerge_adapter()
    assert_same_logits(ours, theirs)
    assert_same_logits(ours.merge_and_unload(), theirs)


def test_codes_refuse_to_merge_with_nothing_changed():
    ours, theirs = adapted(*models("int4"))
    for merge in (ours.merge_adapter, ours.merge_and_unload, ours.base_model.model.model.layers[0].mlp.experts.merge):
        with pytest.raises(RuntimeError, match="merge it into the float model"):
            merge()
    assert_close(outcome(ours), outcome(theirs), rtol=1e-3, atol=1e-5)


def test_experts_are_quantized_under_their_adapter():
    ours = lora.add_lora(models(None)[0], config_of())
    adapter.quantize_experts(ours, "int4", group_size=8)
    expected = lora.add_lora(models("int4")[0], config_of())
    expected.load_state_dict(ours.state_dict())
    assert_same_logits(ours, expected)
    theirs = peft.get_peft_model(models(None)[0], config_of())
    with pytest.raises(RuntimeError, match="add_lora"):
        adapter.quantize_experts(theirs)


def load_offloaded(folder):
    device_map = dict.fromkeys(("model.rotary_emb", "model.layers.0", "model.norm"), "cpu")
    device_map |= dict.fromkeys(("model.embed_tokens", "model.layers.1", "lm_head"), "disk")
    return load(folder / "base", device_map=device_map, offload_folder=folder / "offloaded")


@both
def test_on_a_model_that_is_offloaded(format, tmp_path):
    model, floats = models(format)
    model.save_pretrained(tmp_path / "base")
    checkpoint = (tmp_path / "base/model.safetensors").read_bytes()
    theirs = peft.get_peft_model(floats, config_of())
    theirs.save_pretrained(tmp_path / "adapter")
    offloaded = load_offloaded(tmp_path)
    ours = lora.load_lora(offloaded, tmp_path / "adapter", is_trainable=True)
    assert_close(outcome(ours), outcome(theirs), rtol=1e-3, atol=1e-5)
    assert all(weight.is_meta != weight.requires_grad for weight in offloaded.model.layers[1].parameters())
    assert (tmp_path / "base/model.safetensors").read_bytes() == checkpoint


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"r": 2}, TypeError, "add_lora: config must be a LoraConfig"),
        (peft.AdaLoraConfig(total_step=9), TypeError, "add_lora: config must be a LoraConfig"),
        (config_of(modules_to_save=["mlp"]), RuntimeError, "modules_to_save would copy weights that are quantized"),
        (config_of(layer_replication=[(0, 2), (1, 2)]), RuntimeError, "layer_replication would copy"),
        (
            config_of(target_modules="all-linear", target_parameters=None, init_lora_weights="pissa"),
            RuntimeError,
            "init_lora_weights must be",
        ),
    ],
    ids=["a dict", "AdaLoRA", "modules_to_save", "layer_replication", "PiSSA"],
)
def test_bad_configs_change_nothing(config, error, message):
    model, floats = models("int4")
    names = list(model.state_dict())
    with pytest.raises(error, match=message):
        lora.add_lora(model, config)
    assert list(model.state_dict()) == names
    assert_same_logits(model, floats)


def options_of_peft():
    """A value for each field of `LoraConfig` that changes the layers, and that no test above sets."""
    configs = peft.tuners.lora.config
    inits = ("gaussian", "eva", "olora", "pissa", "pissa_niter_2", "corda", "orthogonal", "mica", "nora", "lora_ga")
    yield from ({"init_lora_weights": init, "r": 4} for init in inits)
    yield from ({"bias": bias} for bias in ("all", "lora_only"))
    yield from ({flag: True} for flag in ("fan_in_fan_out", "use_dora", "use_qalora", "lora_bias"))
    yield {"lora_dropout": 0.1}
    yield {"exclude_modules": ["model.layers.0.self_attn.q_proj"]}
    yield {"layers_to_transform": [1], "layers_pattern": "layers"}
    yield {"alpha_pattern": {"down_proj": 9}}
    yield {"trainable_token_indices": [3, 4]}
    yield {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    yield {"alora_invocation_tokens": [5, 6], "task_type": "CAUSAL_LM"}
    yield {"velora_config": configs.VeloraConfig()}
    yield {"monteclora_config": configs.MontecloraConfig()}
    yield {"kasa_config": configs.KasaConfig()}
    yield {"use_bdlora": configs.BdLoraConfig(target_modules_bd_a=["q_proj"], nblocks=1, match_strict=False)}
    yield {"arrow_config": configs.ArrowConfig()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("targets", [WEIGHTS, None], ids=["on the experts", "beside them"])
@pytest.mark.parametrize("is_offloaded", [False, True], ids=["in memory", "offloaded"])
def test_every_option_is_pefts_or_is_refused_by_name(is_offloaded, targets, tmp_path):
    def outcome_with(add, model, options):
        torch.manual_seed(1)
        return outcome(add(model, config_of(target_parameters=targets, **copy.deepcopy(options))))

    codes, floats = models("int4", "gpt_oss")
    codes.save_pretrained(tmp_path / "base")
    right = 0
    for options in options_of_peft():
        name = next(iter(options))
        if targets is None and (name == "arrow_config" or options[name] == "corda"):  # They need a step of their own.
            continue
        model = load_offloaded(tmp_path) if is_offloaded else copy.deepcopy(codes)
        try:
            actual = outcome_with(lora.add_lora, model, options)
        except (RuntimeError, ValueError) as error:
            assert name in str(error)  # noqa: PT017
            assert_same_logits(model, floats)
        else:
            expected = outcome_with(peft.get_peft_model, copy.deepcopy(floats), options)
            assert_close(actual, expected, rtol=1e-3, atol=1e-5, msg=lambda text: f"{options}: {text}")  # noqa: B023
            right += 1
    assert right >= 5


@pytest.mark.filterwarnings("ignore:.*no parameter was matched")
@pytest.mark.parametrize("weights", [WEIGHTS, WEIGHTS[2:]], ids=["both weights", "one"])
def test_no_other_loader_drops_the_experts_part_of_an_adapter(weights, tmp_path):
    models("int4")[0].save_pretrained(tmp_path / "base")
    folder = str(tmp_path / "adapter")
    lora.add_lora(load(tmp_path / "base"), config_of(target_parameters=weights)).save_pretrained(folder)
    for open_it in (
        lambda: peft.PeftModel.from_pretrained(load(tmp_path / "base"), folder),
        lambda: peft.AutoPeftModelForCausalLM.from_pretrained(folder),
        lambda: load(tmp_path / "base").load_adapter(folder),
        lambda: load(folder),
    ):
        with pytest.raises(RuntimeError, match=r"use ops\.adapters\.peft\.load_lora"):
            open_it()


def test_an_adapter_beside_the_experts_needs_no_load_lora(tmp_path):
    ours, theirs = adapted(*models("int4"), target_parameters=None)
    ours.save_pretrained(tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(models("int4")[0], tmp_path), theirs)
    model = models("int4")[0]
    model.load_adapter(str(tmp_path))
    assert_same_logits(model, theirs)


def test_pefts_preparation_for_quantized_models(tmp_path):
    models(None)[0].bfloat16().save_pretrained(tmp_path)
    model = adapter.load_quantized(tmp_path, "int4")
    expected = lora.add_lora(copy.deepcopy(model).to(torch.float32), config_of())
    model = lora.add_lora(peft.prepare_model_for_kbit_training(model), config_of())
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(expected))
    assert_close(outcome(model), outcome(expected))


def test_an_adapter_that_lacks_a_tensor_is_an_error(tmp_path):
    lora.add_lora(models("int4")[0], config_of()).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["peft_type"] == "LORA"
    tensors = safetensors.load_file(tmp_path / "adapter_model.safetensors")
    del tensors["base_model.model.model.layers.1.mlp.experts.lora_B.weight"]
    safetensors.save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(RuntimeError, match=r"layers\.1\.mlp\.experts\.lora_B"):
        lora.load_lora(models("int4")[0], tmp_path)
