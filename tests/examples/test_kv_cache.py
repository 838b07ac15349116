"""The KV-cache example, on a tiny random GPT-2."""

import re

import pytest
import torch

transformers = pytest.importorskip("transformers")

from examples import kv_cache  # noqa: E402

PROMPT = torch.arange(3, 12)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 32, "n_embd": 128, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, initializer_range=0.1, bos_token_id=None, eos_token_id=None)
    return transformers.GPT2LMHeadModel(config).eval()


def test_the_search_is_that_of_transformers(model):
    expected = model.generate(PROMPT[None], num_beams=3, max_new_tokens=8, do_sample=False, pad_token_id=0)
    assert torch.equal(kv_cache.beam_search(model, PROMPT, kv_cache.new_cache(None), 3, 8), expected[0, len(PROMPT) :])


@pytest.mark.parametrize("scheme", kv_cache.SCHEMES.values(), ids=list(kv_cache.SCHEMES))
def test_a_quantized_cache_acts_as_a_float_cache_of_its_values(model, scheme):
    class RoundedLayer(kv_cache.DynamicLayer):
        def update(self, keys, values, *args, **kwargs):
            rounded = (kv_cache.ops.dequantize(kv_cache.ops.quantize(x, **scheme)) for x in (keys, values))
            return super().update(*rounded)

    rounded, quantized = transformers.Cache(layer_class_to_replicate=RoundedLayer), kv_cache.new_cache(scheme)
    assert torch.equal(*(kv_cache.beam_search(model, PROMPT, cache, 3, 8) for cache in (rounded, quantized)))
    assert torch.equal(kv_cache.ops.dequantize(quantized.layers[1].stored[0]), rounded.layers[1].keys)


@pytest.mark.parametrize("scheme", kv_cache.SCHEMES.values(), ids=list(kv_cache.SCHEMES))
def test_crop_select_and_reset(model, scheme):
    cache = kv_cache.new_cache(scheme)
    kv_cache.beam_search(model, PROMPT, cache, 3, 4)
    before = kv_cache.ops.dequantize(cache.layers[1].stored[0])
    cache.crop(-5)
    cache.batch_select_indices(torch.tensor([True, False, True]))
    assert cache.get_seq_length() == before.shape[2] - 5
    assert torch.equal(kv_cache.ops.dequantize(cache.layers[1].stored[0]), before[::2, :, :-5])
    cache.reset()
    assert cache.get_seq_length() == 0


def test_the_report(model, capsys):
    kv_cache.report(model, PROMPT, lambda tokens: str(tokens.tolist()), beams=3, steps=4)
    printed = capsys.readouterr().out
    assert re.findall(r"(\d+)% saved", printed) == ["73", "84"]
    assert re.findall(r"(?:expand|reorder): \S+ ms, (\d+) values changed", printed) == ["0"] * 4
