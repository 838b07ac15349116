"""A `QuantizedCache` under `torch.compile`."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.optional import needs

from .transformers_caches import FIXED, PADDED, PROMPT, generated, model_of

transformers = needs("transformers")
adapter = needs("ops.adapters.transformers")
pytestmark = pytest.mark.usefixtures("without_kernels")


def test_a_compiled_model_takes_the_cache(fresh_compiler):
    model = model_of("llama")
    expected = generated(model, adapter.QuantizedCache(model.config), max_new_tokens=2)
    model.forward = torch.compile(model.forward, backend="eager")
    assert_close(generated(model, adapter.QuantizedCache(model.config), max_new_tokens=2), expected)


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_with_a_fixed_size_a_step_compiles_once(name, fresh_compiler):
    """Through a new block, a window that slides, and a second generation."""
    model = model_of(name)
    model.set_experts_implementation("batched_mm")
    expected = generated(model, adapter.QuantizedCache(model.config, "int32"), **PADDED)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    options = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    options._compile_all_devices = True
    cache = adapter.QuantizedCache(model.config, "int32", **FIXED)
    for _ in range(2):
        cache.reset()
        assert_close(generated(model, cache, **PADDED, compile_config=options), expected, rtol=0, atol=1e-4)
    assert len(graphs) == 1


def test_a_step_compiles_with_gradients_enabled_and_only_its_backward_raises(fresh_compiler):
    model = model_of("llama")
    cache = adapter.QuantizedCache(model.config, "int32", **FIXED)
    model(PROMPT[:, :-1], cache=cache)
    logits = torch.compile(model, backend="aot_eager", fullgraph=True)(PROMPT[:, -1:], cache=cache).logits
    assert_close(logits, model(PROMPT).logits[:, -1:], rtol=0, atol=1e-4)
    with pytest.raises(RuntimeError, match="no gradient can reach them"):
        logits.sum().backward()
