"""A masked token does not spoil its block. Once it is unmasked it is right, or in a cache of a fixed size refused."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.support.optional import needs

from .transformers_caches import FIXED, PADDED, PROMPT, held, model_of, one_layer, rows

transformers = needs("transformers")
adapter = needs("ops.adapters.transformers")
pytestmark = pytest.mark.usefixtures("without_kernels")

MASK = PADDED["attention_mask"]
CONFIG = transformers.MistralConfig()
STEPS = st.one_of(
    st.tuples(st.just("update"), st.tuples(st.sampled_from([1, 16, 33, 70]), st.sampled_from([0.0, 0.1, 0.97]))),
    st.tuples(st.just("unmask"), rows),
    st.tuples(st.just("reorder_cache"), st.lists(rows, min_size=4, max_size=4)),
    st.tuples(st.just("batch_select_indices"), st.lists(rows, min_size=1, max_size=4)),
    st.tuples(st.just("crop"), st.sampled_from([1, 17, 40, 64])),
)


def step(cache, states, live):
    """As a model's forward pass does it."""
    adapter.cache.prepare_forward(cache, CONFIG, states.size(3), live)
    return torch.stack(cache.update(*states, 0))


@given(st.sampled_from([None, 40]), st.lists(STEPS, min_size=4, max_size=12))
def test_after_any_steps_each_live_token_is_right(window, steps):
    """Masked keys lie far outside the range of the others."""
    cache = one_layer("int32", window=window)
    tokens = torch.randn(2, 3, 2, 0, 5)
    live = torch.ones(3, 0, dtype=torch.bool)
    for name, argument in [("update", (70, 0.3)), *steps, ("update", (1, 0)), ("unmask", None), ("update", (1, 0))]:
        batch, length = live.shape
        if name == "update":
            count, dead = argument
            is_live = torch.rand(batch, count) >= dead
            states = torch.randn(2, batch, 2, count, 5) + 20 * ~is_live[:, None, :, None]
            tokens = torch.cat([tokens, states], 3)
            live = torch.cat([live, is_live], 1)
            first = max(length - window + 1, 0) if window else 0
            errors = (step(cache, states, live) - tokens[..., first:, :]).abs().amax((0, 2, 4))
            assert (errors[live[:, first:]] < 1e-4).all()
        elif name == "unmask":
            live = live.clone()
            live[... if argument is None else (argument % batch, slice(argument, argument + 9))] = True
        elif name != "crop":
            index = torch.tensor(argument[:batch]) % batch
            getattr(cache, name)(index)
            tokens = tokens[:, index]
            live = live[index]
        elif not window and argument < length:
            cache.crop(-argument)
            tokens = tokens[..., :-argument, :]
            live = live[:, :-argument]
    assert cache.layers[0].storage.masked is None


@pytest.mark.parametrize("dead", [torch.nan, 1e30])
def test_padding_that_ends_inside_a_block_costs_only_its_keys(dead):
    states = torch.randn(2, 2, 1, 75, 8)
    spoiled = states.clone()
    spoiled[0, 1, :, :40] = dead
    caches = [one_layer("int4") for _ in range(3)]
    for cache, tokens, live in zip(caches, (states, spoiled, states), (MASK, MASK, None), strict=True):
        step(cache, tokens, live)
        step(cache, states[..., :9, :], None if live is None else torch.nn.functional.pad(live, (0, 9), value=1))
    assert torch.equal(*(cache.layers[0].keys[:, :, 40:] for cache in caches[:2]))
    assert caches[0].nbytes - caches[2].nbytes == states[0, :, :, 32:40].nbytes


@torch.no_grad()
@pytest.mark.parametrize("mask", [None, torch.ones(2, 81), torch.ones(2, 1, 1, 81, dtype=torch.bool)])
def test_a_model_sees_the_padding_that_it_unmasks(mask):
    model = model_of("llama")
    results = []
    for cache in (adapter.QuantizedCache(model.config, "int32"), transformers.DynamicCache()):
        live = (torch.arange(80) % 50 < torch.tensor([[50], [1]])).long()
        model(PROMPT.repeat(1, 2)[:, :80], attention_mask=live, cache=cache)
        results.append(model(PROMPT[:, :1], attention_mask=mask, cache=cache).logits)
    assert_close(*results, rtol=0, atol=1e-4)


def test_a_fixed_size_refuses_to_unmask_what_it_has_rounded():
    cache = one_layer(**FIXED)
    states = torch.randn(2, 2, 1, 75, 8)
    step(cache, states, MASK)
    cache.reorder_cache(torch.tensor([1, 0]))
    before = held(cache)
    live = torch.nn.functional.pad(MASK, (0, 1), value=1)
    for mask in (None, live):
        with pytest.raises(RuntimeError, match="shows a token that it hid"):
            step(cache, states[..., :1, :], mask)
    assert_close(held(cache), before, rtol=0, atol=0)
    step(cache, states[..., :1, :], live.flip(0) * (torch.arange(76) > 9))  # It hides tokens that are rounded already.
    step(cache, states[..., :1, :], (torch.arange(77) >= torch.tensor([[32], [0]])).long())
    cache.reset()
    step(cache, states, None)
    assert cache.get_seq_length() == 75
