"""A `QuantizedCache` of a fixed size on the CUDA path: a decoding step fits a CUDA graph."""

import contextlib

import pytest
import torch
from torch.testing import assert_close

from bench.stalls import prompts_of, tiny_decoder
from tests.support.allocations import largest_allocation
from tests.support.compiled import outside_interpreter
from tests.support.driver import stand_in
from tests.support.settings import default_settings

pytestmark = pytest.mark.usefixtures("with_transformers")

LAYERS = 2
GEMMA2 = {"num_hidden_layers": LAYERS, "sliding_window": 40, "initializer_range": 0.1}


def decoder(model, prompts, size, compiler):
    """It reads the prompts at once. Gives the cache, a step whose inputs keep their shapes, and the graphs of that."""
    from ops.adapters.transformers import QuantizedCache

    cache = QuantizedCache(model.config, "int4", max_cache_len=size)
    mask = torch.nn.functional.pad(prompts != 0, (0, size - prompts.size(1)), value=True)
    model(prompts, attention_mask=mask, cache=cache)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(compiler)(graph, inputs)

    torch.compiler.reset()
    forward = torch.compile(model, backend=backend, fullgraph=True) if compiler else model
    return cache, lambda token: forward(token, attention_mask=mask, cache=cache).logits, graphs


def addresses(cache):
    return [part.data_ptr() for layer in cache.layers for part in (*layer.storage.buffers, layer.position)]


@pytest.mark.parametrize(
    "compiler", ["eager", *(pytest.param(each, marks=pytest.mark.slow) for each in (None, "inductor"))]
)
@outside_interpreter
@torch.no_grad()
def test_a_step_has_one_graph_no_sync_and_no_copy_of_the_cache(compiler):
    """The steps complete two blocks, and the window slides through its ring."""
    model = tiny_decoder("gemma2", **GEMMA2)
    token = torch.ones(2, 1, dtype=torch.int64)
    with stand_in() as device, default_settings():
        cache, step, graphs = decoder(model, prompts_of(140, 101), 4096, compiler)
        step(token)
        before = (addresses(cache), device.compilations, device.syncs)
        launches = device.launches
        with device.capturing():
            for _ in range(40):
                step(token)
        assert (addresses(cache), device.compilations, device.syncs) == before
        assert device.launches - launches == 40 * LAYERS * 3  # A write, the splits of attention, and their combination.
        assert largest_allocation(step, token) < cache.layers[1].storage.buffers.key_codes.nbytes
    assert len(graphs) == bool(compiler)
    assert cache.get_seq_length() == 140 + 42


@outside_interpreter
@torch.no_grad()
def test_compiled_steps_give_the_values_of_the_cpu():
    model = tiny_decoder("gemma2", **GEMMA2, num_attention_heads=2, num_key_value_heads=1, head_dim=32)
    prompts = prompts_of(78, 60)
    results = []
    for context, compiler in ((contextlib.nullcontext(), None), (stand_in(execute=True), "eager")):
        with context, default_settings():
            _, step, _ = decoder(model, prompts, 96, compiler)
            results.append([step(prompts[:, -1:].contiguous()) for _ in range(3)])
    assert_close(*results, rtol=0, atol=1e-3)


@outside_interpreter
def test_generate_finds_a_full_cache_without_asking_the_device():
    from ops.adapters.transformers import QuantizedCache

    model = tiny_decoder()
    prompts = prompts_of(9, 5)
    cache = QuantizedCache(model.config, max_cache_len=11)
    with stand_in() as device, pytest.raises(RuntimeError, match="the cache is full"):
        model.generate(prompts, attention_mask=prompts != 0, cache=cache, min_new_tokens=6, max_new_tokens=6)
    assert (device.syncs, cache.get_seq_length()) == (0, 11)
