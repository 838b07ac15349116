"""With default settings, a user's steps do not stall for compiling, tuning or a config that is far from their own."""

import os
from unittest import mock

import pytest
import torch

import autotune
import ops
from autotune import store, tuning
from autotune.entries import Entry
from autotune.settings import cache_dir
from bench import stalls
from tests.support.compiled import outside_interpreter
from tests.support.driver import stand_in
from tests.support.optional import needs
from tests.support.settings import default_settings


@pytest.fixture
def with_pyg():
    """Here, as a skip cannot come back from the process that runs the test."""
    needs("torch_geometric")


@pytest.mark.usefixtures("with_pyg")
@pytest.mark.parametrize("degree", [10, pytest.param(40, marks=pytest.mark.slow)])
@outside_interpreter
def test_a_gat_on_graphs_of_drifting_size(degree):
    assert stalls.gat_compilations(degree=degree) <= 18


GENERATIONS = {
    "one prompt": ({}, [41], {}),
    "a padded batch": ({}, [41, 7, 32, 40], {}),
    "rows of 20 bytes": ({"head_dim": 40}, [41, 7], {"format": "int4", "group_size": 8, "symmetric": False}),
    "attention that takes floats": ({"attention": "sdpa"}, [41, 7], {}),
    "a window that begins to slide": ({"model_type": "mistral", "sliding_window": 48}, [30], {}),
}


@pytest.mark.usefixtures("with_transformers")
@pytest.mark.parametrize("name", GENERATIONS)
@outside_interpreter
def test_nothing_compiles_after_the_third_token(name):
    model, lengths, scheme = GENERATIONS[name]
    assert stalls.late_compilations(stalls.tiny_decoder(**model), stalls.prompts_of(*lengths), 90, **scheme) == 0


@pytest.mark.slow
@pytest.mark.parametrize("projection", stalls.MIXTRAL)
@pytest.mark.parametrize(("format", "group_size"), [("int8", -1), ("int4", 128)])
@outside_interpreter
def test_the_default_for_one_token_is_near_the_best_in_the_model(format, group_size, projection):
    default, *candidates = stalls.token_through_experts(format, group_size, projection)
    assert default <= 1.1 * min(candidates)


def untouched(*shape, dtype=torch.bfloat16):
    """It takes no memory, as nothing reads it without `execute`."""
    return torch.empty(shape, dtype=dtype)


@outside_interpreter
def test_auto_tunes_only_what_keeps_the_device_busy():
    def keep_default(key, launch, candidates, args):
        return Entry(key, dict(candidates[0]), 1, 1)

    with stand_in(), default_settings(), mock.patch.object(tuning, "tune", keep_default):
        for rows, tuned in ((1 << 20, 0), (1 << 22, 1), (1 << 24, 1), (1 << 25, 2)):
            ops.segment_reduce(untouched(rows, 64), "sum", lengths=torch.full((rows >> 12,), 1 << 12))
            assert len(store.files(cache_dir())) == tuned, rows


@outside_interpreter
def test_tuning_takes_the_path_of_a_gpu():
    with stand_in() as device, default_settings():
        os.environ["FANOUT_TUNE"] = "online"
        ops.route(torch.zeros(9, dtype=torch.int64), 3)
        (entry,) = map(store.read, store.files(cache_dir()))
    assert (entry.key.device, entry.dropped) == (device.name(), {})
    assert set(device.reads) >= {"synchronize", "equal"}


@outside_interpreter
def test_a_prompts_tiles_are_not_lent_to_a_long_batch():
    def rows_of_tile(tokens):
        with stand_in() as device:
            ops.switch_linear(torch.zeros(tokens, 2, dtype=torch.int64), untouched(tokens, 64), untouched(8, 64, 64))
        (source,) = [kernel.src for kernel in device.kernels if kernel.name == "multiply_rows"]
        return source.constants[source.fn.arg_names.index("BLOCK_M"),]

    def low_tiles_win(key, launch, candidates, args):
        is_product = key.kernel == "switch_linear.triton"
        return Entry(key, dict(autotune.kernels()[key.kernel].candidates[-1] if is_product else candidates[0]), 1, 2)

    with default_settings(), mock.patch.object(tuning, "tune", low_tiles_win):
        assert [rows_of_tile(tokens) for tokens in (1, 512)] == [16, 128]
        with mock.patch.dict(os.environ, FANOUT_TUNE="online"):
            rows_of_tile(128)
        assert [rows_of_tile(tokens) for tokens in (128, 512, 513, 32_768)] == [16, 16, 128, 128]


@pytest.mark.usefixtures("with_transformers")
@outside_interpreter
def test_beams_read_their_parents_once_a_step_and_greedy_tokens_read_nothing():
    from ops.adapters.transformers import QuantizedCache

    model = stalls.tiny_decoder(num_hidden_layers=3)
    prompts = stalls.prompts_of(9, 5)
    for beams, most in ((1, 0), (3, 6)):
        with stand_in() as device:
            options = {"num_beams": beams, "min_new_tokens": 6, "max_new_tokens": 6}
            model.generate(prompts, attention_mask=prompts != 0, cache=QuantizedCache(model.config), **options)
        assert device.syncs <= most, device.reads
