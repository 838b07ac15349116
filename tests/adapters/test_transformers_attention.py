"""`attn_implementation="fanout"`: which models it takes, and that it works wherever `"sdpa"` does."""

import contextlib
import copy
import importlib
import warnings

import pytest
import torch
from torch.testing import assert_close

from tests.adapters.transformers_models import build, tiny_config, tiny_model
from tests.support.optional import needs

transformers = needs("transformers")
adapter = needs("ops.adapters.transformers")
pytestmark = pytest.mark.usefixtures("without_kernels")

TOKENS = torch.arange(3, 21).view(2, 9)
NEW_MODELS = """
from transformers import LlamaForCausalLM

class Undeclared(LlamaForCausalLM):
    _supports_sdpa = False

class Branching(LlamaForCausalLM):
    def forward(self, tokens):
        return super().forward(tokens if self.config._attn_implementation in ("eager", "sdpa") else tokens.flip(1))
"""


def fanout_and_sdpa(model_type, task="causal"):
    return [tiny_model(model_type, task, attn_implementation=name) for name in ("fanout", "sdpa")]


def test_a_served_model_gets_no_notice():
    with warnings.catch_warnings(action="error"):
        model = tiny_model("mixtral", attn_implementation="fanout", experts_implementation="fanout")
    assert model.config._attn_implementation == "fanout"


def test_a_model_with_attention_of_its_own_keeps_it_and_says_so():
    with pytest.warns(UserWarning, match='BloomForCausalLM does not attend through .* runs "eager"'):
        model = tiny_model("bloom", attn_implementation="fanout")
    other_ending = torch.cat([TOKENS[:, :-1], TOKENS[:, :1]], 1)
    assert torch.equal(model(TOKENS).logits[:, 0], model(other_ending).logits[:, 0])


def test_a_name_written_into_the_config_is_checked_at_the_call():
    model = tiny_model("bloom")
    model.config._attn_implementation = "fanout"
    with pytest.raises(NotImplementedError, match="does not serve bloom"):
        model(TOKENS)


def test_a_refused_switch_changes_nothing():
    model = tiny_model("longt5", "seq2seq")
    with pytest.raises(NotImplementedError, match='LongT5ForConditionalGeneration does not declare support for "sdpa"'):
        model.set_attn_implementation("fanout")
    assert model.config._attn_implementation == "eager"


def test_models_that_come_later(tmp_path, monkeypatch):
    (tmp_path / "new_models.py").write_text(NEW_MODELS)
    monkeypatch.syspath_prepend(tmp_path)
    models = importlib.import_module("new_models")
    with pytest.raises(NotImplementedError, match="Undeclared does not declare"):
        models.Undeclared(tiny_config("llama", attn_implementation="fanout"))
    with pytest.warns(UserWarning, match='Branching has code of its own for the name "sdpa"'):
        model = models.Branching(tiny_config("llama", attn_implementation="fanout"))
    assert torch.equal(model(TOKENS).logits, transformers.LlamaForCausalLM.forward(model, TOKENS).logits)


@pytest.mark.parametrize("model_type", ["gemma4_text", "gemma4_unified_text", "gemma3n_text"])
def test_layers_that_share_keys_and_drop_queries(model_type):
    ours, plain = fanout_and_sdpa(model_type)
    for tokens in (TOKENS, TOKENS[:, :5]):  # Longer and shorter than the window.
        assert_close(ours(tokens, logits_to_keep=3).logits, plain(tokens, logits_to_keep=3).logits)
    prompt = TOKENS[:1].repeat(1, 2)
    expected = plain.generate(prompt, max_new_tokens=6)
    for options in (
        {"prompt_lookup_num_tokens": 3},
        {"prompt_lookup_num_tokens": 3, "cache": adapter.QuantizedCache(ours.config, "int32")},
        {"cache_implementation": "static"},
    ):
        assert torch.equal(ours.generate(prompt, max_new_tokens=6, **options), expected)


def test_generate_batch():
    def texts(model):
        results = model.generate_batch(
            [[3, 4, 5, 6, 7], [8, 9]],
            generation_config=transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1),
            continuous_batching_config=transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32),
            progress_bar=False,
        )
        return [result.generated_tokens for result in results.values()]

    ours, plain = fanout_and_sdpa("llama")
    expected = texts(plain)
    assert [len(text) for text in expected] == [4, 4]
    assert texts(ours) == expected
    assert ours.config._attn_implementation == "fanout"


def test_it_compiles_as_one_graph(fresh_compiler):
    ours, plain = fanout_and_sdpa("llama")
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    assert_close(compiled(TOKENS, use_cache=False).logits, plain(TOKENS).logits)


def test_a_checkpoint_that_says_use_cache_false():
    model = build(tiny_config("llama", use_cache=False), attn_implementation="fanout")
    actual = model.generate(TOKENS, max_new_tokens=6, cache=adapter.QuantizedCache(model.config, "int32"))
    assert torch.equal(actual, model.generate(TOKENS, max_new_tokens=6))


def test_the_cache_of_an_encoder_decoder_is_reset_copied_and_nested():
    model = tiny_model("bart", "seq2seq", attn_implementation="fanout")

    def logits(tokens, cache):
        options = {"max_new_tokens": 4, "num_beams": 2, "return_dict_in_generate": True, "output_logits": True}
        return model.generate(tokens, cache=cache, **options).logits

    cache = adapter.QuantizedCache(model.config, "int32")
    logits(TOKENS[:1, :4], cache)
    assert isinstance(cache, adapter.QuantizedCache)
    assert cache.nbytes > cache.self_attention_cache.nbytes > 0
    cache.batch_repeat_interleave(2)
    cache.reset()
    nested = transformers.EncoderDecoderCache(copy.deepcopy(cache), transformers.DynamicCache())
    for each in (copy.deepcopy(cache), nested, cache):
        assert_close(logits(TOKENS, each), logits(TOKENS, None), rtol=0, atol=1e-4)
    decoder = tiny_config("bart", is_encoder_decoder=False)
    with pytest.raises(RuntimeError, match="made for a decoder alone"):
        logits(TOKENS, adapter.QuantizedCache(decoder))


@pytest.mark.parametrize(("model_type", "changes"), [("gpt2", {"add_cross_attention": True}), ("whisper", {})])
def test_a_decoder_that_is_given_an_encoders_states(model_type, changes):
    model = build(tiny_config(model_type, **changes), attn_implementation="fanout")
    states = torch.randn(2, 7, 64)
    inputs = {"encoder_hidden_states": states} if changes else {"encoder_outputs": (states,)}
    first = model(TOKENS[:, :5], **inputs, cache=adapter.QuantizedCache(model.config, "int32"))
    actual = model(TOKENS[:, 5:], **inputs, cache=first.cache).logits
    assert_close(actual, model(TOKENS, **inputs).logits[:, 5:], rtol=0, atol=1e-4)


@contextlib.contextmanager
def downloading():
    try:
        yield
    except OSError as error:
        pytest.skip(f"the model does not download: {error}")


@pytest.mark.slow
def test_mpnet_embeds_a_padded_sentence_as_it_does_alone():
    name = "sentence-transformers/all-mpnet-base-v2"
    with downloading(), pytest.warns(UserWarning, match='runs "eager"'):
        model = transformers.AutoModel.from_pretrained(name, attn_implementation="fanout")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sentences = ["A short one.", "This sentence is a good deal longer, so that the first one gets padding."]
    alone = model(**tokenizer(sentences[:1], return_tensors="pt")).last_hidden_state
    padded = model(**tokenizer(sentences, padding=True, return_tensors="pt")).last_hidden_state
    assert_close(padded[:1, : alone.size(1)], alone, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_flan_t5_translates_the_whole_sentence():
    name = "google/flan-t5-small"
    with downloading():
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, attn_implementation="fanout")
    text = "translate English to German: The house is wonderful and the garden is very large."
    prompt = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=30)
    assert expected.size(1) > 10
    assert torch.equal(
        model.generate(**prompt, max_new_tokens=30, cache=adapter.QuantizedCache(model.config)), expected
    )
