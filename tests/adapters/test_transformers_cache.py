"""A `QuantizedCache` acts as transformers' own cache would, if that held the rounded keys and values.

int32 codes are as good as floats, so with them any difference is a fault. Prompts are long enough to reach the codes.
"""

import copy
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import ops
from tests.ops.attention.caches import assert_holds, rounded
from tests.support.optional import needs
from tests.support.process import python

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "eos_token_id": None}
GROUPED = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 32, "initializer_range": 0.2}
WINDOWED = GROUPED | {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": GROUPED,
    "qwen2": GROUPED,
    "mistral": GROUPED | {"sliding_window": 6},
    "gemma3_text": WINDOWED,
    "gemma2": WINDOWED | {"attn_logit_softcapping": 0.5},
    "gpt_oss": WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 1},
    "gpt2": {"initializer_range": 0.2, "scale_attn_by_inverse_layer_idx": True},
}
PROMPT = torch.randint(3, 50, (2, 75), generator=torch.Generator().manual_seed(0))
PADDED = {"attention_mask": (torch.arange(75) >= torch.tensor([[0], [40]])).long()}
STRATEGIES = {
    "greedy": {},
    "one token": {"inputs": PROMPT[:, :1], "max_new_tokens": 52},
    "sampling": {"do_sample": True, **PADDED},
    "beams": {"num_beams": 3, **PADDED},
    "draft tokens": {"prompt_lookup_num_tokens": 3, "inputs": torch.tensor([[*range(50), *range(25)]])},
    "long drafts": {
        "prompt_lookup_num_tokens": 30,
        "inputs": torch.tensor([[*range(50), *range(25)]]),
        "max_new_tokens": 34,
    },
    "a prompt in chunks": {"prefill_chunk_size": 25, **PADDED},
}
FIXED = {"max_cache_len": 140}
growing_and_fixed = pytest.mark.parametrize("size", [{}, FIXED], ids=["growing", "fixed"])

transformers = needs("transformers")
adapter = needs("ops.adapters.transformers")
pytestmark = pytest.mark.usefixtures("without_kernels")


def model_of(name, attention="fanout"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name], pad_token_id=0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def one_layer(*scheme, window=None, **size):
    config = transformers.MistralConfig(num_hidden_layers=1, sliding_window=window)
    return adapter.QuantizedCache(config, *scheme, **size)


def held(cache):
    return [cache.layers[0].keys.clone(), cache.layers[0].values.clone()]


def assert_within_budget(cache, bits=8):
    """The manual's, for symmetric values in default groups."""
    batch, heads, tokens, features = cache.layers[0].keys.shape
    groups = -(-features // 32) if bits < 8 else 1
    codes = (tokens + 64 * cache.layers[0].is_sliding) * (2 * features * bits / 8 + features / 4 + 4 * groups)
    floats = min(tokens, 64) * 2 * features * 4
    assert cache.nbytes <= batch * heads * (1.125 * codes + floats) + 128 * 1024


def generated(model, cache, **options):
    torch.manual_seed(1)
    options = {"inputs": PROMPT, "max_new_tokens": 10, "return_dict_in_generate": True, "output_logits": True} | options
    output = model.generate(cache=cache, **options)
    return output.sequences, torch.stack(output.logits)


def counting():
    return mock.patch.object(adapter.attention, "cache_attention", wraps=adapter.attention.cache_attention)


def assert_generates_alike(name, options, attention="fanout", **size):
    """Gives the number of times that attention read codes."""
    model = model_of(name, attention)
    with counting() as on_codes:
        result = generated(model, adapter.QuantizedCache(model.config, "int32", **size), **options)
    assert_close(result, generated(model_of(name, "eager"), None, **options), rtol=0, atol=1e-4)
    return on_codes.call_count


@torch.no_grad()
def forced(model, cache, tokens, prompt, mask=None):
    """The log-probabilities after the first `prompt` tokens, and after each further one."""
    ends = range(prompt, tokens.size(1) + 1)
    steps = [(tokens[:, start:end], mask if mask is None else mask[:, :end]) for start, end in zip((0, *ends), ends)]  # noqa: B905
    logits = [model(new, attention_mask=seen, cache=cache).logits[:, -1] for new, seen in steps]
    return torch.stack(logits).log_softmax(2)


def divergence(actual, expected):
    return float((expected.exp() * (expected - actual)).sum(-1).mean())


@growing_and_fixed
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_generate(strategy, size):
    assert assert_generates_alike("gemma3_text", STRATEGIES[strategy], **size) >= 4


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2", "gemma2", "gpt_oss"])
def test_other_models(name):
    assert assert_generates_alike(name, STRATEGIES["beams"]) == 2 * 9


@growing_and_fixed
def test_another_attention_gets_floats(size):
    assert assert_generates_alike("gemma2", STRATEGIES["beams"], "eager", **size) == 0


@pytest.mark.parametrize(("format", "most"), [("int8", 1e-4), ("int4", 0.03)])
@pytest.mark.parametrize("prompt", [1, 60])
def test_a_large_key_channel_does_no_harm_on_the_cpus_kernels(format, most, prompt):
    model = model_of("qwen2")
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.data[15] = 100  # A channel that hardly rotates.
    expected = forced(model, transformers.DynamicCache(), PROMPT, prompt)[-15:]
    with ops.use_backend("cpu"):
        actual = forced(model, adapter.QuantizedCache(model.config, format), PROMPT, prompt)[-15:]
    assert 0 < divergence(actual, expected) < most


@growing_and_fixed
@torch.no_grad()
def test_a_prompt_attends_to_its_own_exact_keys(size):
    model = model_of("gemma3_text")
    for tokens in (PROMPT, PROMPT[:, :9]):
        actual = model(tokens, cache=adapter.QuantizedCache(model.config, "uint2", **size)).logits
        assert_close(actual, model(tokens).logits, rtol=0, atol=1e-4)


@growing_and_fixed
@pytest.mark.parametrize("prompt", [42, 70])
def test_padding_has_no_say_in_the_codes(prompt, size):
    model = model_of("llama")
    mask = PADDED["attention_mask"]
    results = [
        forced(model, adapter.QuantizedCache(model.config, "int4", **size), tokens, prompt, mask)
        for tokens in (PROMPT, PROMPT * mask)
    ]
    assert torch.equal(*results)


@growing_and_fixed
@torch.no_grad()
def test_a_layer_that_is_called_by_itself_attends_from_the_codes(size):
    model = model_of("llama").model
    states = torch.randn(1, 61, 32)
    rotation = model.rotary_emb(states, torch.arange(61)[None])
    cache = adapter.QuantizedCache(model.config, "int32", **size)
    with counting() as on_codes:
        for part in (slice(60), slice(60, 61)):
            actual = model.layers[0](states[:, part], position_embeddings=[x[:, part] for x in rotation], cache=cache)
    assert on_codes.call_count == 1
    assert_close(actual, model.layers[0](states, position_embeddings=rotation)[:, 60:], rtol=0, atol=1e-4)


def test_with_a_float_cache_our_attention_is_sdpa():
    assert_close(*(generated(model_of("llama", name), None, **PADDED) for name in ("fanout", "sdpa")), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_soft_caps_and_sinks_have_the_eager_gradients(name, monkeypatch):
    def gradients(attention, **inputs):
        model = model_of(name, attention)
        logits = model(PROMPT, **inputs).logits
        return torch.autograd.grad(logits[:, 45:].sin().mean(), [*model.parameters()])

    monkeypatch.setattr(adapter.attention, "_SCORED_QUERIES", 32)
    for inputs in ({}, PADDED):
        assert_close(gradients("fanout", **inputs), gradients("eager", **inputs), rtol=1e-4, atol=1e-5)


@growing_and_fixed
def test_a_cache_is_continued_copied_and_reset(size):
    model = model_of("gemma3_text")
    cache = adapter.QuantizedCache(model.config, **size)
    full = generated(model, cache)
    cache.reset()
    assert cache.get_seq_length() == 0
    assert size or cache.nbytes == 0
    start, _ = generated(model, cache, max_new_tokens=4)
    for each in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache):
        assert_close(generated(model, each, inputs=start, max_new_tokens=6), (full[0], full[1][4:]), rtol=0, atol=0)


@growing_and_fixed
def test_a_prompt_from_inference_mode_goes_on_in_beams_and_a_copy_under_another_attention(size):
    model = model_of("llama")
    cache = adapter.QuantizedCache(model.config, "int32", **size)
    with torch.inference_mode():
        model(PROMPT[:, :-1], cache=cache)
        cache.batch_repeat_interleave(2)
    copied = copy.deepcopy(cache)
    expected = generated(model, None, num_beams=2, max_new_tokens=2)
    assert_close(generated(model, cache, num_beams=2, max_new_tokens=2), expected, rtol=0, atol=1e-4)
    model.set_attn_implementation("eager")
    assert_close(generated(model, copied, num_beams=2, max_new_tokens=2), expected, rtol=0, atol=1e-4)


@growing_and_fixed
def test_a_copy_from_inference_mode_goes_on_outside_it(size):
    model = model_of("llama")
    cache = adapter.QuantizedCache(model.config, "int32", **size)
    with torch.inference_mode():
        generated(
            model, cache, inputs=PROMPT[:, :-1], attention_mask=PADDED["attention_mask"][:, :-1], max_new_tokens=1
        )
        copies = [copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))]
    options = {"max_new_tokens": 2, **PADDED}
    for each in copies:
        assert_close(generated(model, each, **options), generated(model, None, **options), rtol=0, atol=1e-4)


def test_it_iterates_and_offloads_as_a_float_cache():
    config = transformers.MistralConfig(num_hidden_layers=1, sliding_window=6)
    states = torch.randn(2, 1, 1, 9, 8)
    caches = [adapter.QuantizedCache(config), transformers.DynamicCache(config=config)]
    for cache in caches:
        cache.update(*states, 0)
        cache.layers[0].offload()
        cache.layers[0].prefetch()
    assert_close(*map(list, caches), rtol=0, atol=0)


rows = st.integers(0, 100)
STEPS = st.one_of(
    st.tuples(st.just("update"), st.sampled_from([1, 2, 15, 16, 17, 33, 70])),
    st.tuples(st.just("reorder_cache"), st.lists(rows, min_size=12, max_size=12)),
    st.tuples(st.just("batch_select_indices"), st.lists(rows, min_size=1, max_size=4)),
    st.tuples(st.just("batch_repeat_interleave"), st.just(2)),
    st.tuples(st.just("crop"), st.sampled_from([0, 1, 5, 17, 18, 40, 64])),
)


@given(st.sampled_from([None, 6, 70]), st.sampled_from([None, 1100]), st.lists(STEPS, min_size=5, max_size=14))
def test_any_steps_leave_the_same_tokens(window, size, steps):
    cache = one_layer("int32", window=window, max_cache_len=size)
    cache.activate_past_recording()
    tokens = torch.randn(2, 3, 2, 0, 5)
    kept = 0  # A crop has slid the window, so that no later one can go below this length.
    for name, argument in [("update", 40), *steps, ("update", 1)]:
        _, batch, _, length, _ = tokens.shape
        if name == "update":
            states = torch.randn(2, batch, 2, argument, 5)
            tokens = torch.cat([tokens, states], 3)
            first = max(length - window + 1, 0) if window else 0
            seen = torch.stack(cache.update(*states, 0))
            assert_close(seen[..., first : length + argument, :] if size else seen, tokens[..., first:, :])
        elif name == "crop":
            if length - argument >= kept:
                cache.crop(-argument)
                tokens = tokens[..., : length - argument, :]
                kept = length - argument if window else 0
        elif name != "batch_repeat_interleave":
            index = torch.tensor(argument[:batch]) % batch
            getattr(cache, name)(index)
            tokens = tokens[:, index]
        elif batch <= 6:
            cache.batch_repeat_interleave(2)
            tokens = tokens.repeat_interleave(2, 1)


@growing_and_fixed
def test_a_crop_of_up_to_17_tokens_leaves_no_trace(size):
    states = torch.randn(2, 1, 2, 100, 40)
    for length in (47, 64, 79):
        cache = one_layer("int4", **size)
        cache.update(*states[..., :length, :], 0)
        cache.update(*torch.randn(2, 1, 2, 17, 40) * 100, 0)
        cache.crop(-17)
        cache.update(*states[..., length:, :], 0)
        assert_holds(held(cache), *rounded(*states, "int4"))


def test_deep_crops_to_a_prompt_do_not_add_up_errors():
    cache = one_layer("int4")
    cache.update(*torch.randn(2, 2, 1, 75, 8), 0)
    after_crops = []
    for _ in range(4):
        for count in (100, 70):  # In between there is a deep crop to another place.
            cache.update(*torch.randn(2, 2, 1, 150, 8) * 2, 0)
            cache.crop(-count)
        cache.crop(75 - cache.get_seq_length())
        after_crops.append(held(cache))
    assert_close(after_crops[-1], after_crops[0], rtol=0, atol=0)


@growing_and_fixed
def test_a_crop_beyond_a_window_changes_no_layer(size):
    config = transformers.AutoConfig.for_model("gemma3_text", **SIZES, **WINDOWED)
    config.layer_types.reverse()
    cache = adapter.QuantizedCache(config, **({"max_cache_len": 400} if size else {}))
    for layer in range(2):
        cache.update(*torch.randn(2, 1, 1, 300, 8), layer)
    with pytest.raises(RuntimeError, match="the sliding window has moved on"):
        cache.crop(-200)
    assert [cache.get_seq_length(layer) for layer in range(2)] == [300, 300]


def test_a_crop_that_another_kind_of_layer_refuses_changes_no_layer():
    cache = adapter.QuantizedCache(transformers.JambaConfig(num_hidden_layers=2, attn_layer_offset=0))
    cache.update(*torch.randn(2, 1, 1, 60, 8), 0)
    cache.update_conv_state(torch.randn(1, 8, 4), 1)
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-3)
    assert cache.layers[0].get_seq_length() == 60


@pytest.mark.parametrize(("format", "most"), [("int8", 0.34), ("int4", 0.215)])
def test_storage_grows_in_steps_and_beams_move_in_place(format, most):
    cache = one_layer(format)
    storages = []
    cache.update(*torch.randn(2, 2, 3, 2000, 64), 0)
    for tokens in range(2010, 2300, 10):
        assert cache.nbytes < most * (2 * 2 * 3 * (tokens - 10) * 64 * 4)
        cache.update(*torch.randn(2, 2, 3, 10, 64), 0)
        cache.reorder_cache(torch.tensor([1, 0]))
        storages.append(cache.layers[0].storage.buffers.key_codes)
    assert len({data.data_ptr() for data in storages}) == 3


def test_a_sliding_window_moves_no_memory():
    cache = one_layer(window=100)
    cache.update(*torch.randn(2, 1, 1, 1000, 64), 0)
    buffers = cache.layers[0].storage.buffers
    for _ in range(20):
        cache.update(*torch.randn(2, 1, 1, 10, 64), 0)
    assert cache.layers[0].storage.buffers is buffers
    assert buffers.key_codes.size(2) == 4


@pytest.mark.parametrize("tokens", [1, 4, 30])
def test_many_short_sequences_take_no_more_than_floats(tokens):
    cache = one_layer()
    states = torch.randn(1024, 1, tokens, 64)
    cache.update(states, states, 0)
    cache.reorder_cache(torch.randint(1024, (1024,)))
    assert cache.nbytes == 2 * states.nbytes
    assert len(pickle.dumps(cache)) < 1.05 * cache.nbytes  # With all that it keeps beside the tokens.


@pytest.mark.parametrize("window", [None, 16])
def test_cropping_frees_the_capacity(window):
    cache = one_layer(window=window)
    cache.activate_past_recording()
    cache.update(*torch.randn(2, 1, 1, 20_000, 64), 0)
    assert_within_budget(cache)
    keys = cache.layers[0].keys
    cache.crop(-19_990)
    assert cache.nbytes <= 3 * (10 * 128 * 4)
    assert torch.equal(cache.layers[0].keys, keys[:, :, :10])


@given(st.lists(st.lists(st.integers(0, 4), min_size=5, max_size=5), max_size=8))
def test_beams_know_exactly_their_common_prefix(steps):
    prefixes = adapter.beams.Prefixes.unrelated(5)
    texts = [[row] for row in range(5)]
    for parents in steps:
        length = len(texts[0])
        shared = int(np.equal(texts, np.array(texts)[parents]).all(0).cumprod().sum())
        assert prefixes.shared_with(np.array(parents), length) == shared
        prefixes = prefixes.selected(np.array(parents), length)
        texts = [[*texts[parent], row] for row, parent in enumerate(parents)]


@growing_and_fixed
def test_beam_indices_are_read_once_for_all_layers(size):
    reads = []

    class Watched(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("tolist", "item", "cpu", "numpy", "__bool__", "__int__", "__index__"):
                reads.append(function.__name__)
            return function(*args, **kwargs or {})

    cache = adapter.QuantizedCache(transformers.LlamaConfig(num_hidden_layers=3), **size)
    for layer in range(3):
        cache.update(*torch.randn(2, 2, 1, 50, 8), layer)
    with Watched():
        cache.reorder_cache(torch.tensor([1, 1]))
        cache.crop(0)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([3, 0]))
    assert reads == ["tolist"]


WRITES = {
    "an index": lambda layer: layer.keys.__setitem__((..., 0, slice(None)), 0),
    "in place": lambda layer: layer.values.mul_(2),
    "through views": lambda layer: layer.keys[0].transpose(0, 1).unbind()[1].zero_(),
    "through data": lambda layer: layer.keys.data.copy_(torch.ones(8)),
    "as data": lambda layer: setattr(layer.keys, "data", torch.ones(1, 1, 5, 8)),
    "as out": lambda layer: torch.neg(torch.ones(1, 1, 5, 8), out=layer.keys),
    "through numpy": lambda layer: layer.keys.cpu().numpy().fill(0),
    "an assignment": lambda layer: setattr(layer, "keys", torch.ones(1, 1, 5, 8)),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_the_dequantized_keys_is_an_error(write, inference):
    cache = adapter.QuantizedCache(transformers.LlamaConfig(num_hidden_layers=1))
    with torch.inference_mode(inference):
        keys, _ = cache.update(*torch.randn(2, 1, 1, 5, 8), 0)
        with pytest.raises((RuntimeError, AttributeError, ValueError), match="read-only"):
            WRITES[write](cache.layers[0])
        for own in (cache.layers[0].keys.clone(), copy.deepcopy(cache.layers[0].keys), cache.layers[0].keys * 1):
            assert torch.equal(own.neg_(), -keys)


@torch.no_grad()
def test_keys_that_are_first_read_after_the_cache_has_changed_are_an_error():
    model = model_of("llama")
    cache = adapter.QuantizedCache(model.config)
    model(PROMPT, cache=cache)
    states = torch.randn(2, 2, 1, 16, 32)
    for change in (lambda: cache.update(*states, 0), lambda: cache.reorder_cache(torch.tensor([1, 0]))):
        kept = cache.update(*states, 0)[0].clone()
        late, _ = cache.update(*states, 0)
        change()
        assert torch.equal(kept[:, :, -16:], states[0])
        with pytest.raises(RuntimeError, match="the cache has changed since"):
            late.clone()
    late, _ = cache.update(*states, 0)
    cache.crop(-3)  # As before Gemma 4's assistant reads them.
    assert torch.equal(late[:, :, -16:], states[0])


def test_values_that_are_wider_than_the_keys_are_read_whole():
    cache = one_layer("int32")
    values = torch.randn(1, 1, 60, 16) * 1e6
    cache.update(torch.randn(1, 1, 60, 8).half(), values, 0)
    assert_close(held(cache)[1], values, rtol=0, atol=1)


@torch.no_grad()
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_shallow_copy_of_each_layer_is_independent(name):
    model = model_of(name)
    cache = adapter.QuantizedCache(model.config, "int32")
    model(PROMPT, cache=cache)
    expected = model(PROMPT[:, :2], cache=copy.deepcopy(cache)).logits
    fork = copy.copy(cache)
    fork.layers = [copy.copy(layer) for layer in cache.layers]
    first = model(PROMPT[:, :1], cache=cache).logits
    fork.reorder_cache(torch.tensor([1, 0]))
    model(PROMPT[:, 5:], cache=fork)
    assert_close(torch.cat([first, model(PROMPT[:, 1:2], cache=cache).logits], 1), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("attention", ["fanout", "eager"])
def test_a_backward_that_needs_the_keys_gradient_is_an_error(attention):
    model = model_of("llama", attention)
    cache = adapter.QuantizedCache(model.config)
    for tokens in (PROMPT, PROMPT[:, :3]):  # Floats, and then codes.
        loss = model(tokens, labels=tokens, cache=cache).loss
        with pytest.raises(RuntimeError, match="no gradient can reach them"):
            torch.autograd.grad(loss, model.model.layers[0].self_attn.v_proj.weight)


def test_a_trained_prefix_gets_that_error_and_the_last_queries_their_gradient():
    model = model_of("llama").requires_grad_(False)
    weight = model.model.layers[-1].self_attn.q_proj.weight.requires_grad_()
    caches = [adapter.QuantizedCache(model.config, "int32"), transformers.DynamicCache()]
    for tokens in (PROMPT, PROMPT[:, :3]):
        assert_close(*(torch.autograd.grad(model(tokens, labels=tokens, cache=each).loss, weight) for each in caches))
    for layer in range(2):
        caches[0].update(*torch.randn(2, 2, 1, 3, 32, requires_grad=True), layer)
    with pytest.raises(RuntimeError, match="no gradient can reach them"):
        model(PROMPT, labels=PROMPT, cache=caches[0]).loss.backward()


def test_a_step_compiles_with_gradients_enabled_and_only_its_backward_raises(fresh_compiler):
    model = model_of("llama")
    cache = adapter.QuantizedCache(model.config, "int32", **FIXED)
    model(PROMPT[:, :-1], cache=cache)
    logits = torch.compile(model, backend="aot_eager", fullgraph=True)(PROMPT[:, -1:], cache=cache).logits
    assert_close(logits, model(PROMPT).logits[:, -1:], rtol=0, atol=1e-4)
    with pytest.raises(RuntimeError, match="no gradient can reach them"):
        logits.sum().backward()


@torch.no_grad()
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_another_model_goes_on_with_the_cache(attention):
    model = model_of("llama")
    cache = adapter.QuantizedCache(model.config, "int32")
    model(PROMPT[:, :70], cache=cache)
    actual = model_of("llama", attention)(PROMPT[:, 70:], cache=cache).logits
    assert_close(actual, model(PROMPT).logits[:, 70:], rtol=0, atol=1e-4)


def test_a_compiled_model_takes_the_cache(fresh_compiler):
    model = model_of("llama")
    expected = generated(model, adapter.QuantizedCache(model.config), max_new_tokens=2)
    model.forward = torch.compile(model.forward, backend="eager")
    assert_close(generated(model, adapter.QuantizedCache(model.config), max_new_tokens=2), expected)


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_with_a_fixed_size_a_step_compiles_once(name, fresh_compiler):
    """Through a new block, a window that slides, and a second generation."""
    model = model_of(name)
    model.set_experts_implementation("batched_mm")
    expected = generated(model, adapter.QuantizedCache(model.config, "int32"), **PADDED)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    options = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    options._compile_all_devices = True
    cache = adapter.QuantizedCache(model.config, "int32", **FIXED)
    for _ in range(2):
        cache.reset()
        assert_close(generated(model, cache, **PADDED, compile_config=options), expected, rtol=0, atol=1e-4)
    assert len(graphs) == 1


@torch.no_grad()
@pytest.mark.parametrize("compiles", [False, True])
def test_a_full_cache_is_an_error_that_leaves_it_as_it_was(compiles, fresh_compiler):
    model = model_of("llama")
    cache = adapter.QuantizedCache(model.config, max_cache_len=76)
    with pytest.raises(RuntimeError, match="the cache is full: 0 tokens and 150 more exceed max_cache_len=76"):
        model(PROMPT.repeat(1, 2), cache=cache)
    model(PROMPT, cache=cache)
    step = torch.compile(model, backend="eager", fullgraph=True) if compiles else model
    expected = step(PROMPT[:, :1], cache=cache).logits
    before = held(cache)
    with pytest.raises(RuntimeError, match="the cache is full: 76 tokens and 1 more"):
        step(PROMPT[:, :1], cache=cache)
    assert_close(held(cache), before, rtol=0, atol=0)
    cache.crop(-1)
    assert torch.equal(step(PROMPT[:, :1], cache=cache).logits, expected)
    with pytest.raises(RuntimeError, match="the cache is full"):
        generated(model, adapter.QuantizedCache(model.config, max_cache_len=76), **PADDED)


@growing_and_fixed
def test_bad_input_leaves_the_cache_as_it_was(size):
    for arguments in (("int3",), ("int8", 0), ("float8_e5m2", None, False)):
        with pytest.raises(RuntimeError, match="QuantizedCache"):
            one_layer(*arguments)
    with pytest.raises(RuntimeError, match="max_cache_len must be at least 1"):
        one_layer(max_cache_len=0)
    with pytest.raises(TypeError, match="max_cache_len must be an int"):
        one_layer(max_cache_len=8.0)
    cache = one_layer(**size)
    states = torch.randn(2, 1, 79, 8)
    with pytest.raises(RuntimeError, match="values has shape"):
        cache.update(states[:1], states, 0)
    cache.update(states, states, 0)
    before = [held(cache), cache.nbytes, int(cache.get_seq_length())]
    for count in (1, 30):
        new = states[:, :, :count]
        for keys, values in ((new, new[..., 1:]), (new[:1], new[:1]), (new[0], new[0]), (new, new.long()), (new, None)):
            with pytest.raises((RuntimeError, TypeError), match=r"(keys|values) (has|must be)"):
                cache.update(keys, values, 0)
    with pytest.raises(IndexError, match="out of range"):
        cache.reorder_cache(torch.tensor([1, 2]))
    with pytest.raises(ValueError, match="expected minus the number"):
        cache.crop(3)
    assert_close([held(cache), cache.nbytes, int(cache.get_seq_length())], before, rtol=0, atol=0)


def test_a_missing_extra_is_named():
    done = python("-c", "import sys; sys.modules['transformers'] = None; import ops.adapters.transformers", check=False)
    assert "install the extra `fanout-ops[transformers]`" in done.stderr.splitlines()[-1]


def test_an_old_transformers_is_named():
    old = "import transformers; transformers.__version__ = '5.17.0'; import ops.adapters.transformers"
    assert "needs transformers 5.27 or later, found 5.17.0" in python("-c", old, check=False).stderr.splitlines()[-1]
