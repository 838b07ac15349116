"""What becomes of a `QuantizedCache`'s tokens and memory as it grows, slides, is cropped and is reordered."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.ops.attention.caches import assert_holds, rounded
from tests.support.optional import needs

from .transformers_caches import SIZES, WINDOWED, growing_and_fixed, held, one_layer, rows

transformers = needs("transformers")
adapter = needs("ops.adapters.transformers")
pytestmark = pytest.mark.usefixtures("without_kernels")

STEPS = st.one_of(
    st.tuples(st.just("update"), st.sampled_from([1, 2, 15, 16, 17, 33, 70])),
    st.tuples(st.just("reorder_cache"), st.lists(rows, min_size=12, max_size=12)),
    st.tuples(st.just("batch_select_indices"), st.lists(rows, min_size=1, max_size=4)),
    st.tuples(st.just("batch_repeat_interleave"), st.just(2)),
    st.tuples(st.just("crop"), st.sampled_from([0, 1, 5, 17, 18, 40, 64])),
)


def assert_within_budget(cache, bits=8):
    """The manual's, for symmetric values in default groups."""
    batch, heads, tokens, features = cache.layers[0].keys.shape
    groups = -(-features // 32) if bits < 8 else 1
    codes = (tokens + 64 * cache.layers[0].is_sliding) * (2 * features * bits / 8 + features / 4 + 4 * groups)
    floats = min(tokens, 64) * 2 * features * 4
    assert cache.nbytes <= batch * heads * (1.125 * codes + floats) + 128 * 1024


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


def test_values_that_are_wider_than_the_keys_are_read_whole():
    cache = one_layer("int32")
    values = torch.randn(1, 1, 60, 16) * 1e6
    cache.update(torch.randn(1, 1, 60, 8).half(), values, 0)
    assert_close(held(cache)[1], values, rtol=0, atol=1)
