"""`experts_implementation="fanout"` against transformers' eager loop, and `quantize_experts`."""

import copy
import importlib
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import ops
from tests.adapters.transformers_models import tiny_model
from tests.ops.experts.test_routes import sorts_in
from tests.support.optional import needs

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "initializer_range": 0.2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "eos_token_id": None}
EXPERTS = {"intermediate_size": 24, "moe_intermediate_size": 24, "num_experts": 4, "num_experts_per_tok": 2}
EXPERTS |= {"num_local_experts": 4}
MODELS = ["mixtral", "qwen3_moe", "olmoe", "gpt_oss"]
LAYOUTS = {  # One module for each way in which transformers declares them.
    "gated": ("mixtral", "MixtralExperts", "MixtralConfig"),
    "transposed": ("aria", "AriaExperts", "AriaTextConfig"),
    "interleaved, with bias": ("gpt_oss", "GptOssExperts", "GptOssConfig"),
    "no gate": ("nemotron_h", "NemotronHExperts", "NemotronHConfig"),
    "a norm": ("muse_spark", "MuseSparkExperts", "MuseSparkTextConfig"),
    "no gate, transposed, with a norm for each": ("ergo", "ErgoExperts", "ErgoConfig"),
}
TOKENS = torch.arange(3, 21).view(2, 9)

transformers = needs("transformers")
adapter = needs("ops.adapters.transformers")
pytestmark = pytest.mark.usefixtures("without_kernels")


def model_of(name, implementation="fanout"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, **EXPERTS)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    for key, parameter in model.named_parameters():
        if key.endswith("_proj_bias"):  # They start as zeros.
            torch.nn.init.normal_(parameter)
    return model


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def loss_and_gradients(model, forward=None):
    loss = (model if forward is None else forward)(TOKENS, labels=TOKENS, use_cache=False).loss
    return loss, torch.autograd.grad(loss, trainable(model))


def experts_of(layout):
    folder, name, config_name = LAYOUTS[layout]
    source = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    config = getattr(source, config_name)()
    counts = {"moe_num_experts": 4, "n_routed_experts": 4, "hidden_size": 32, "moe_hidden_size": 32}
    for key, value in (EXPERTS | counts).items():
        setattr(config, key, value)
    experts = getattr(source, name)(config)
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return experts


def run(experts, implementation, index, x, gates):
    experts.config._experts_implementation = implementation
    if implementation == "eager":  # Not every loop takes the id of no expert.
        result = experts(x, index.clamp(max=3), gates * (index < 4))
    else:
        result = experts(x, index, gates)
    return result, *torch.autograd.grad(result.sin().sum(), [x, gates, *trainable(experts)])


def tokens_for_experts():
    """Expert 2 gets no token. The id 4 drops a choice, and the last token has no other."""
    index = torch.tensor([[0, 1], [3, 0], [1, 4], [3, 1], [4, 4]])
    return index, torch.randn(5, 32, requires_grad=True), torch.rand(5, 2, requires_grad=True)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_losses_and_gradients_are_those_of_the_eager_loop(name, compiled, fresh_compiler):
    model = model_of(name)
    forward = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    assert_close(loss_and_gradients(model, forward), loss_and_gradients(model_of(name, "eager")))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_under_inductor_with_the_cpu_kernels(name, fresh_compiler):
    model = model_of(name)
    with ops.use_backend("cpu"):
        actual = loss_and_gradients(model, torch.compile(model, fullgraph=True))
    assert_close(actual, loss_and_gradients(model_of(name, "eager")))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_with_an_idle_expert_and_a_dropped_token(layout):
    experts = experts_of(layout)
    (index, x, gates) = tokens_for_experts()
    actual = run(experts, "fanout", index, x, gates)
    assert_close(actual, run(experts, "eager", index, x, gates), rtol=1e-4, atol=1e-4)
    assert not any(tensor[-1].any() for tensor in actual[:3])
    assert not any(grad[2].any() for grad in actual[3:] if grad.ndim > 1)


def test_a_layer_sorts_once():
    assert sorts_in(lambda: run(experts_of("gated"), "fanout", *tokens_for_experts())) == 1


@pytest.mark.parametrize("layout", ["gated", "interleaved, with bias"])
def test_mixed_dtypes_give_the_dtype_of_the_hidden_states(layout):
    experts = experts_of(layout)
    (index, x, gates) = tokens_for_experts()
    expected = run(experts, "fanout", index, x, gates)[0]
    with torch.autocast("cpu", torch.bfloat16):
        results = [experts(x, index, gates)]
    results += [experts.bfloat16()(x, index, gates), adapter.quantize_experts(experts)(x, index, gates)]
    assert_close(results, [expected] * 3, rtol=0, atol=0.03 * expected.abs().max().item())


# What a layer saves


def saved_bytes(experts, index, x, gates, forward=None):
    """Of all storages that autograd keeps, but for the weights'."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = (experts if forward is None else forward)(x, index, gates)
    result.sum().backward()
    weights = {weight.data_ptr() for weight in experts.parameters()}
    return sum(size for address, size in storages.items() if address not in weights)


@pytest.mark.parametrize("how", ["eager", "quantized", "compiled"])
@pytest.mark.parametrize("layout", ["gated", "transposed", "interleaved, with bias", "no gate"])
def test_a_layer_saves_its_input_and_its_preactivation(layout, how, fresh_compiler):
    experts = experts_of(layout)
    experts.config._experts_implementation = "fanout"
    preactivation = 2 * 24 if experts.has_gate else 24
    if how == "quantized":
        adapter.quantize_experts(experts)
    forward = (
        torch.compile(experts, backend="aot_eager_decomp_partition", fullgraph=True) if how == "compiled" else None
    )
    index, x, gates = tokens_for_experts()
    routing = 3 * index.nbytes + gates.nbytes + 5 * 8
    assert saved_bytes(experts, index, x, gates, forward) == x.nbytes + index.numel() * preactivation * 4 + routing


def with_hook(act_fn):
    act_fn.register_forward_hook(lambda module, args, result: result * torch.rand(()))
    return act_fn


@pytest.mark.parametrize(
    "act_fn",
    [torch.nn.PReLU, torch.nn.RReLU, torch.nn.Dropout, lambda: with_hook(torch.nn.SiLU())],
    ids=["trainable", "random", "unknown", "hooked"],
)
def test_an_activation_that_may_not_repeat_itself_runs_once(act_fn):
    experts = experts_of("gated")
    experts.act_fn = act_fn()
    index, x, gates = tokens_for_experts()
    outcomes = []
    for is_pure in (adapter.experts._is_pure, lambda experts: False):
        torch.manual_seed(0)
        with mock.patch.object(adapter.experts, "_is_pure", is_pure):
            outcomes.append(run(experts, "fanout", index, x, gates))
    assert_close(*outcomes, rtol=0, atol=0)


# Quantized experts


@pytest.mark.parametrize("layout", LAYOUTS)
def test_quantized_experts_act_as_their_rounded_weights(layout):
    experts = experts_of(layout)
    given = tokens_for_experts()
    quantized = adapter.quantize_experts(copy.deepcopy(experts), "uint4", group_size=16, symmetric=False)
    for name in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj"):
        weight = getattr(experts, name).detach()
        weight = weight.mT if experts.is_transposed else weight
        weight.copy_(ops.dequantize(ops.quantize(weight, "uint4", block_shape=(1, 1, 16), symmetric=False)))
    assert_close(run(quantized, "fanout", *given)[:3], run(experts, "eager", *given)[:3], rtol=1e-4, atol=1e-4)
    assert all(tensor.ndim < 3 for tensor in trainable(quantized))


@pytest.mark.parametrize(
    ("name", "dtype", "scheme"),
    [
        ("mixtral", torch.float32, {}),
        ("qwen3_moe", torch.bfloat16, {"format": "int4", "group_size": 16}),
        ("olmoe", torch.float32, {"format": "float8_e4m3fn"}),
        ("gpt_oss", torch.bfloat16, {"format": "uint2", "group_size": 8, "symmetric": False}),
    ],
    ids=str,
)
def test_a_loaded_model_is_quantized_saved_and_loaded(name, dtype, scheme, tmp_path):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model_of(name, "eager").save_pretrained(tmp_path / "floats")
    model = adapter.quantize_experts(load(tmp_path / "floats", dtype=dtype), **scheme)
    model.save_pretrained(tmp_path / "codes")
    loaded, report = load(tmp_path / "codes", output_loading_info=True)
    assert not any(report.values())
    loaded.save_pretrained(tmp_path / "again")
    for each in (loaded, load(tmp_path / "again")):
        assert_close(each.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert_close(each(TOKENS).logits, model(TOKENS).logits, rtol=0, atol=0)
    assert torch.equal(*(each.generate(TOKENS, max_new_tokens=3) for each in (loaded, model)))


def test_a_quantized_model_compiles_and_trains_its_other_parameters(fresh_compiler):
    model = adapter.quantize_experts(model_of("gpt_oss"), "int4", group_size=8)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_close(loss_and_gradients(model, compiled), loss_and_gradients(model))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": "mixtral"}, TypeError, "model must be a Module"),
        ({"model": torch.nn.Linear(2, 2)}, RuntimeError, "Linear has no module that takes an experts_implementation"),
        ({"format": "int3"}, RuntimeError, ".*int3"),
        ({"group_size": 0}, RuntimeError, "group_size must be at least 1"),
        ({"group_size": 1.5}, TypeError, "group_size must be"),
        ({"format": "float8_e5m2", "symmetric": False}, RuntimeError, ".*symmetric"),
    ],
)
def test_bad_arguments_change_nothing(arguments, error, message):
    experts = experts_of("gated")
    with pytest.raises(error, match=f"quantize_experts: {message}"):
        adapter.quantize_experts(**{"model": experts} | arguments)
    assert list(experts.state_dict()) == ["gate_up_proj", "down_proj"]


def test_codes_are_not_quantized_again_nor_given_to_another_implementation():
    model = adapter.quantize_experts(model_of("mixtral"))
    with pytest.raises(RuntimeError, match="quantized already"):
        adapter.quantize_experts(model)
    model.set_experts_implementation("eager")
    with pytest.raises(RuntimeError, match='need experts_implementation="fanout"'):
        model(TOKENS)


def test_a_model_whose_experts_take_no_implementation_gets_a_notice():
    with pytest.warns(UserWarning, match="has no effect on llama4_text"):
        tiny_model("llama4_text", experts_implementation="fanout")
    with pytest.warns(UserWarning, match="has no effect on llama4_text"):
        tiny_model("llama4_text").set_experts_implementation("fanout")


def test_a_layout_that_transformers_adds_later_is_refused(monkeypatch):
    monkeypatch.setitem(adapter.experts._UNKNOWN_FLAGS, "has_shared_gate", False)
    experts = experts_of("gated")
    experts.has_shared_gate = True
    with pytest.raises(NotImplementedError, match="does not know `has_shared_gate`, which MixtralExperts declares"):
        run(experts, "fanout", *tokens_for_experts())


def test_on_the_meta_device_with_mixed_dtypes():
    experts = experts_of("gated").to("meta", torch.bfloat16)
    experts.config._experts_implementation = "fanout"
    index, x, gates = (each.to("meta") for each in tokens_for_experts())
    assert experts(x, index, gates).shape == x.shape
