"""`quantize_cache`: one call, after which each `generate()` has a quantized cache."""

import copy
import warnings
from unittest import mock

import pytest
import torch

from tests.adapters.transformers_models import build, tiny_config, tiny_model
from tests.support.optional import needs

from .transformers_caches import PROMPT, counting

transformers = needs("transformers")
adapter = needs("ops.adapters.transformers")
pytestmark = pytest.mark.usefixtures("without_kernels")

OPTIONS = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True}


def cache_of(model, **options):
    return model.generate(PROMPT, **OPTIONS, **options).cache


@pytest.mark.parametrize(("model_type", "task"), [("llama", "causal"), ("gemma2", "causal"), ("bart", "seq2seq")])
def test_each_generation_attends_from_a_new_cache(model_type, task):
    model = tiny_model(model_type, task)
    expected = model.generate(PROMPT, **OPTIONS).sequences
    with warnings.catch_warnings(action="error"):
        assert adapter.quantize_cache(model, "int32") is model
    for each in (model, model, copy.deepcopy(model)):
        with counting() as on_codes:
            output = each.generate(PROMPT, **OPTIONS)
        assert isinstance(output.cache, adapter.QuantizedCache)
        assert on_codes.call_count >= 4
        assert torch.equal(output.sequences, expected)


def test_a_call_gets_what_it_asks_for():
    model = adapter.quantize_cache(adapter.quantize_cache(tiny_model("llama")), "int4", group_size=8, symmetric=False)
    assert cache_of(model).layers[0].scheme == ("int4", 8, False)
    own = transformers.DynamicCache()
    assert cache_of(model, cache=own) is own
    assert cache_of(model, use_cache=False) is None
    fixed = cache_of(model, cache_implementation="static")
    assert (type(fixed), fixed.is_compileable) == (adapter.QuantizedCache, True)
    assert fixed.get_seq_length() == fixed.get_max_length() == 77
    trained = adapter.quantize_cache(build(tiny_config("llama", use_cache=False)))
    assert isinstance(cache_of(trained), adapter.QuantizedCache)
    assert type(cache_of(build(model.config))) is transformers.DynamicCache


def test_an_offloaded_cache_is_left_to_transformers():
    model = adapter.quantize_cache(tiny_model("llama"))
    with mock.patch.object(model, "_prepare_static_cache", return_value=transformers.DynamicCache()) as prepare:
        assert cache_of(model, cache_implementation="offloaded_static") is prepare.return_value


def test_a_shorter_call_with_a_fixed_size_does_not_compile_again(fresh_compiler):
    model = adapter.quantize_cache(tiny_model("llama"))
    backend = mock.Mock(side_effect=lambda graph, inputs: graph)
    options = transformers.CompileConfig(fullgraph=True, backend=lambda *args: backend(*args), mode=None)
    options._compile_all_devices = True
    for prompt in (PROMPT, PROMPT[:, :60]):
        model.generate(prompt, **OPTIONS, cache_implementation="static", compile_config=options)
    assert backend.call_count == 1


def test_a_quantized_assistant_drafts_for_a_quantized_model():
    model, assistant = (tiny_model(name) for name in ("gemma3_text", "gemma2"))
    expected = model.generate(PROMPT[:1], max_new_tokens=8)
    assistant.generation_config.assistant_confidence_threshold = 0
    wrapper = adapter.quantize_cache(torch.nn.ModuleList([model, assistant]), "int32")
    assert torch.equal(wrapper[0].generate(PROMPT[:1], max_new_tokens=8, assistant_model=assistant), expected)
    assert model.config._attn_implementation == assistant.config._attn_implementation == "fanout"


def test_it_reaches_a_pipeline_and_not_the_saved_files(tmp_path):
    model = build(tiny_config("llama", vocab_size=259))
    model.save_pretrained(tmp_path / "before")
    adapter.quantize_cache(model).save_pretrained(tmp_path / "after")
    files = [{path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("before", "after")]
    assert files[0] == files[1]
    pipeline = transformers.pipeline("text-generation", model, tokenizer=transformers.ByT5Tokenizer(extra_ids=0))
    with counting() as on_codes:
        pipeline("A text of more than forty-eight bytes, which reaches the codes", max_new_tokens=2, min_new_tokens=2)
    assert on_codes.call_count == 2


@pytest.mark.parametrize(("model_type", "task"), [("bloom", "causal"), ("longt5", "seq2seq")])
def test_a_model_that_keeps_its_attention_says_so(model_type, task):
    with pytest.warns(UserWarning, match='keeps "eager". A QuantizedCache saves it memory'):
        model = adapter.quantize_cache(tiny_model(model_type, task))
    assert isinstance(cache_of(model), adapter.QuantizedCache)


def test_a_model_that_would_gain_nothing_gets_a_notice():
    model = tiny_model("falcon_h1")
    with pytest.warns(UserWarning, match="QuantizedCache has no effect on falcon_h1: none of its layers"):
        adapter.QuantizedCache(model.config)
    with pytest.warns(UserWarning, match="quantize_cache has no effect on falcon_h1: none of its layers"):
        adapter.quantize_cache(model)
    assert model.config._attn_implementation == "sdpa"
    with pytest.warns(UserWarning, match="no effect on BertForMaskedLM: it does not generate"):
        adapter.quantize_cache(tiny_model("bert", "masked"))


def test_a_refusal_changes_nothing():
    model = tiny_model("llama")
    with pytest.raises(RuntimeError, match="quantize_cache: unknown format"):
        adapter.quantize_cache(model, "int3")
    assert (model.config._attn_implementation, type(cache_of(model))) == ("sdpa", transformers.DynamicCache)
    with pytest.raises(TypeError, match="a model of transformers"):
        adapter.quantize_cache(model.config)
    with pytest.raises(NotImplementedError, match="rwkv takes no cache"):
        adapter.quantize_cache(tiny_model("rwkv"))
