"""A `QuantizedCache` acts as transformers' own cache would, if that held the rounded keys and values.

int32 codes are as good as floats, so with them any difference is a fault. Prompts are long enough to reach the codes.
"""

import pytest
import torch
from torch.testing import assert_close

import ops
from tests.support.optional import needs

from .transformers_caches import PADDED, PROMPT, counting, generated, growing_and_fixed, model_of

transformers = needs("transformers")
adapter = needs("ops.adapters.transformers")
pytestmark = pytest.mark.usefixtures("without_kernels")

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


@torch.no_grad()
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_another_model_goes_on_with_the_cache(attention):
    model = model_of("llama")
    cache = adapter.QuantizedCache(model.config, "int32")
    model(PROMPT[:, :70], cache=cache)
    actual = model_of("llama", attention)(PROMPT[:, 70:], cache=cache).logits
    assert_close(actual, model(PROMPT).logits[:, 70:], rtol=0, atol=1e-4)
