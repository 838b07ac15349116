"""Tiny models, a prompt that is long enough to reach the codes, and caches for them."""

from unittest import mock

import pytest
import torch
from hypothesis import strategies as st

from tests.support.optional import needs

transformers = needs("transformers")
adapter = needs("ops.adapters.transformers")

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
FIXED = {"max_cache_len": 140}
growing_and_fixed = pytest.mark.parametrize("size", [{}, FIXED], ids=["growing", "fixed"])
rows = st.integers(0, 100)


def model_of(name, attention="fanout"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name], pad_token_id=0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def one_layer(*scheme, window=None, **size):
    config = transformers.MistralConfig(num_hidden_layers=1, sliding_window=window)
    return adapter.QuantizedCache(config, *scheme, **size)


def held(cache):
    return [cache.layers[0].keys.clone(), cache.layers[0].values.clone()]


def generated(model, cache, **options):
    torch.manual_seed(1)
    options = {"inputs": PROMPT, "max_new_tokens": 10, "return_dict_in_generate": True, "output_logits": True} | options
    output = model.generate(cache=cache, **options)
    return output.sequences, torch.stack(output.logits)


def counting():
    return mock.patch.object(adapter.attention, "cache_attention", wraps=adapter.attention.cache_attention)
