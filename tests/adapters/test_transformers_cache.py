"""A `QuantizedCache` acts as transformers' own cache would, if that held the rounded keys and values."""

import copy
import functools
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import ops
from tests.support.optional import needs
from tests.support.process import python

INT8 = {"format": "int8"}
INT4 = {"format": "int4", "group_size": 16, "symmetric": False}
SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "eos_token_id": None}
GROUPED = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 32, "initializer_range": 0.2}
MODELS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 6},
    "gemma3_text": GROUPED | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma2": GROUPED,
    "gpt2": {"initializer_range": 0.2, "scale_attn_by_inverse_layer_idx": True},
}
PROMPT = torch.arange(3, 21).view(2, 9)
PADDED = {"attention_mask": torch.tensor([[1] * 9, [0] * 4 + [1] * 5])}
STRATEGIES = {
    "greedy": {},
    "sampling": {"do_sample": True, **PADDED},
    "beams": {"num_beams": 3, **PADDED},
    "draft tokens": {"prompt_lookup_num_tokens": 3, "inputs": torch.tensor([[*range(50), *range(9)]])},
}

transformers = needs("transformers")
adapter = needs("ops.adapters.transformers")
pytestmark = pytest.mark.usefixtures("without_kernels")


def model_of(name, attention="fanout"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name], pad_token_id=0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def rounding_cache(config, format, group_size=None, symmetric=True):
    def update(own_update, keys, values, *args, **kwargs):
        scheme = {"format": format, "block_shape": (1, 1, 1, group_size or -1), "symmetric": symmetric}
        return own_update(*(ops.dequantize(ops.quantize(x, **scheme)) for x in (keys, values)), *args, **kwargs)

    cache = transformers.DynamicCache(config=config)
    cache.update = functools.partial(update, cache.update)
    return cache


def assert_within_budget(cache, format="int8", group_size=None, symmetric=True):
    """The manual's."""
    scheme = {"format": format, "block_shape": (1, 1, 1, group_size or -1), "symmetric": symmetric}
    (layer,) = cache.layers
    live = sum(ops.QTensor.zeros(states.shape, **scheme).nbytes for states in (layer.keys, layer.values))
    assert live <= cache.nbytes <= min(1.2 * live + 64 * 1024, 3 * live)


def generated(model, cache, **options):
    torch.manual_seed(1)
    options = {"inputs": PROMPT, "max_new_tokens": 20, "return_dict_in_generate": True, "output_logits": True} | options
    output = model.generate(cache=cache, **options)
    return output.sequences, torch.stack(output.logits)


def assert_generates_alike(name, scheme, options, attention="fanout"):
    """Gives the number of times that attention read codes."""
    model = model_of(name, attention)
    plain = model_of(name, attention.replace("fanout", "sdpa"))
    cache = adapter.QuantizedCache(model.config, **scheme)
    floats = rounding_cache(plain.config, **scheme)
    with (
        mock.patch.object(adapter.attention, "quantized_attention", wraps=ops.quantized_attention) as on_codes,
        mock.patch.object(cache, "update", wraps=cache.update) as written,
    ):
        result = generated(model, cache, **options)
    calls = iter(written.call_args_list)
    round_and_store = floats.update

    def update(keys, values, *args, **kwargs):
        """A value between two codes may round either way, so both caches round the very same ones."""
        same = next(calls).args[:2]
        assert_close((keys, values), same, rtol=0, atol=1e-4)
        return round_and_store(*same, *args, **kwargs)

    floats.update = update
    assert_close(result, generated(plain, floats, **options), rtol=0, atol=1e-4)
    return on_codes.call_count


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("name", "scheme"), [("llama", INT8), ("gemma3_text", INT4)], ids=["llama", "gemma3"])
def test_generate(name, scheme, strategy):
    assert assert_generates_alike(name, scheme, STRATEGIES[strategy]) >= 10


@pytest.mark.parametrize("name", ["mistral", "gpt2"])
def test_other_models(name):
    assert assert_generates_alike(name, INT8, STRATEGIES["beams"]) == 2 * 19


def test_on_the_cpus_kernels():
    with ops.use_backend("cpu"):
        assert assert_generates_alike("llama", INT8, STRATEGIES["beams"]) == 2 * 19


def test_another_attention_gets_floats_and_ours_refuses_a_soft_cap():
    assert assert_generates_alike("gemma2", INT8, STRATEGIES["beams"], "eager") == 0
    with pytest.raises(NotImplementedError, match=r"has no soft caps.*Gemma2ForCausalLM"):
        model_of("gemma2")


def test_with_a_float_cache_our_attention_is_sdpa():
    assert_close(*(generated(model_of("llama", name), None, **PADDED) for name in ("fanout", "sdpa")), rtol=0, atol=0)


def test_a_cache_is_continued_copied_and_reset():
    model = model_of("gemma3_text")
    cache = adapter.QuantizedCache(model.config)
    full, _ = generated(model, cache)
    cache.reset()
    assert (cache.get_seq_length(), cache.nbytes) == (0, 0)
    start, _ = generated(model, cache, max_new_tokens=4)
    for each in (copy.deepcopy(cache), cache):
        assert torch.equal(generated(model, each, inputs=start, max_new_tokens=16)[0], full)


def test_a_prompt_from_inference_mode_goes_on_in_beams_and_a_copy_under_another_attention():
    model = model_of("llama")
    caches = [adapter.QuantizedCache(model.config), rounding_cache(model.config, "int8")]
    with torch.inference_mode():
        for cache in caches:
            model(PROMPT.repeat_interleave(2, 0)[:, :-1], cache=cache)
    copied = copy.deepcopy(caches[0])
    expected = generated(model, caches[1], num_beams=2, max_new_tokens=2)[0]
    assert torch.equal(generated(model, caches[0], num_beams=2, max_new_tokens=2)[0], expected)
    model.set_attn_implementation("eager")
    assert torch.equal(generated(model, copied, num_beams=2, max_new_tokens=2)[0], expected)


def test_it_iterates_and_offloads_as_a_float_cache():
    config = transformers.MistralConfig(num_hidden_layers=1, sliding_window=6)
    states = torch.randn(2, 1, 1, 9, 8)
    caches = [adapter.QuantizedCache(config), rounding_cache(config, "int8")]
    for cache in caches:
        cache.update(*states, 0)
        cache.layers[0].offload()
        cache.layers[0].prefetch()
    assert_close(*map(list, caches), rtol=0, atol=0)


rows = st.integers(0, 100)
STEPS = st.one_of(
    st.tuples(st.just("update"), st.integers(1, 20)),
    st.tuples(st.just("reorder_cache"), st.lists(rows, min_size=12, max_size=12)),
    st.tuples(st.just("batch_select_indices"), st.lists(rows, min_size=1, max_size=4)),
    st.tuples(st.just("batch_repeat_interleave"), st.just(2)),
    st.tuples(st.just("crop"), st.integers(-5, -1)),
)


@given(st.sampled_from([None, 6]), st.lists(STEPS, max_size=14))
def test_any_steps_leave_the_same_tokens(window, steps):
    config = transformers.MistralConfig(num_hidden_layers=1, sliding_window=window)
    caches = [adapter.QuantizedCache(config, **INT4), rounding_cache(config, **INT4)]
    batch = 3
    for name, argument in [("update", 6), *steps, ("update", 1)]:
        if name == "update":
            states = torch.randn(2, batch, 2, argument, 18)
            assert_close(*(cache.update(*states, 0) for cache in caches), rtol=0, atol=0)
            continue
        if (name == "crop" and (window or caches[0].get_seq_length() <= 5)) or ("repeat" in name and batch > 6):
            continue
        if isinstance(argument, list):
            argument = torch.tensor(argument[:batch]) % batch
        for cache in caches:
            getattr(cache, name)(argument)
        batch = len(caches[1].layers[0].keys)
        assert_within_budget(caches[0], **INT4)


def test_storage_grows_in_steps_and_beams_move_in_place():
    cache = adapter.QuantizedCache(transformers.LlamaConfig(num_hidden_layers=1))
    storages = []
    cache.update(*torch.randn(2, 2, 1, 500, 64), 0)
    for tokens in range(501, 700):
        cache.update(*torch.randn(2, 2, 1, 1, 64), 0)
        cache.reorder_cache(torch.tensor([1, 0]))
        storages.append(cache.layers[0].stored[0].data)
        assert cache.nbytes < 0.3 * (2 * 2 * tokens * 64 * 4)
    assert len({data.data_ptr() for data in storages}) == 4


@pytest.mark.parametrize("tokens", [1, 4, 30])
def test_many_short_sequences_stay_in_proportion(tokens):
    cache = adapter.QuantizedCache(transformers.LlamaConfig(num_hidden_layers=1))
    states = torch.randn(4096, 1, tokens, 64)
    cache.update(states, states, 0)
    cache.reorder_cache(torch.randint(4096, (4096,)))
    assert_within_budget(cache)
    assert len(pickle.dumps(cache)) < 0.32 * 2 * states.nbytes  # With all that it keeps beside the codes.


@pytest.mark.parametrize("window", [None, 16])
def test_cropping_frees_the_capacity(window):
    cache = adapter.QuantizedCache(transformers.MistralConfig(num_hidden_layers=1, sliding_window=window))
    cache.activate_past_recording()
    keys, _ = cache.update(*torch.randn(2, 1, 1, 20_000, 64), 0)
    cache.crop(-19_990)
    assert_within_budget(cache)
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


def test_beam_indices_are_read_once_for_all_layers():
    reads = []

    class Watched(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("tolist", "item", "cpu", "numpy", "__bool__", "__int__", "__index__"):
                reads.append(function.__name__)
            return function(*args, **kwargs or {})

    cache = adapter.QuantizedCache(transformers.LlamaConfig(num_hidden_layers=3))
    for layer in range(3):
        cache.update(*torch.randn(2, 2, 1, 5, 8), layer)
    with Watched():
        cache.reorder_cache(torch.tensor([1, 1]))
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
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_shallow_copy_of_each_layer_is_independent(name):
    model = model_of(name)
    cache = adapter.QuantizedCache(model.config)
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
    for _ in range(2):  # Floats, and then codes.
        loss = model(PROMPT, labels=PROMPT, cache=cache).loss
        with pytest.raises(RuntimeError, match="no gradient can reach them"):
            torch.autograd.grad(loss, model.model.layers[0].self_attn.v_proj.weight)


def test_a_trained_prefix_gets_that_error_and_the_last_queries_their_gradient():
    model = model_of("llama").requires_grad_(False)
    weight = model.model.layers[-1].self_attn.q_proj.weight.requires_grad_()
    caches = [adapter.QuantizedCache(model.config), rounding_cache(model.config, "int8")]
    assert_close(*(torch.autograd.grad(model(PROMPT, labels=PROMPT, cache=each).loss, weight) for each in caches))
    for layer in range(2):
        caches[0].update(*torch.randn(2, 2, 1, 3, 32, requires_grad=True), layer)
    with pytest.raises(RuntimeError, match="no gradient can reach them"):
        model(PROMPT, labels=PROMPT, cache=caches[0]).loss.backward()


@torch.no_grad()
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_another_model_goes_on_with_the_cache(attention):
    model = model_of("llama")
    cache = adapter.QuantizedCache(model.config, "int32")
    model(PROMPT[:, :5], cache=cache)
    actual = model_of("llama", attention)(PROMPT[:, 5:], cache=cache).logits
    assert_close(actual, model(PROMPT).logits[:, 5:], rtol=0, atol=1e-4)


def test_a_compiled_model_takes_the_cache(fresh_compiler):
    model = model_of("llama")
    expected = generated(model, adapter.QuantizedCache(model.config), max_new_tokens=2)
    model.forward = torch.compile(model.forward, backend="eager")
    assert_close(generated(model, adapter.QuantizedCache(model.config), max_new_tokens=2), expected)


def test_bad_input_leaves_the_cache_as_it_was():
    config = transformers.LlamaConfig(num_hidden_layers=1)
    for arguments in (("int3",), ("int8", 0), ("float8_e5m2", None, False)):
        with pytest.raises(RuntimeError, match="QuantizedCache"):
            adapter.QuantizedCache(config, *arguments)
    cache = adapter.QuantizedCache(config)
    states = torch.randn(2, 1, 5, 8)
    before = cache.update(states, states, 0)
    with pytest.raises(RuntimeError, match="x has shape"):
        cache.update(states, states[..., 1:], 0)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        cache.reorder_cache(torch.tensor([1, 2]))
    assert_close((cache.layers[0].keys, cache.layers[0].values), before, rtol=0, atol=0)


def test_a_missing_extra_is_named():
    done = python("-c", "import sys; sys.modules['transformers'] = None; import ops.adapters.transformers", check=False)
    assert "install the extra `fanout-ops[transformers]`" in done.stderr.splitlines()[-1]


def test_an_old_transformers_is_named():
    old = "import transformers; transformers.__version__ = '5.17.0'; import ops.adapters.transformers"
    assert "needs transformers 5.27 or later, found 5.17.0" in python("-c", old, check=False).stderr.splitlines()[-1]
