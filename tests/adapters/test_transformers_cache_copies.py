"""Copies of a `QuantizedCache` go on by themselves, and the keys that it hands out are read-only."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from tests.support.optional import needs

from .transformers_caches import (
    PADDED,
    PROMPT,
    generated,
    growing_and_fixed,
    model_of,
)

transformers = needs("transformers")
adapter = needs("ops.adapters.transformers")
pytestmark = pytest.mark.usefixtures("without_kernels")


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
