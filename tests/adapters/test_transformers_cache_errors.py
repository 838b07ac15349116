"""What a `QuantizedCache` refuses, and that a refusal leaves it as it was."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.optional import needs
from tests.support.process import python

from .transformers_caches import PADDED, PROMPT, generated, growing_and_fixed, held, model_of, one_layer

transformers = needs("transformers")
adapter = needs("ops.adapters.transformers")
pytestmark = pytest.mark.usefixtures("without_kernels")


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
