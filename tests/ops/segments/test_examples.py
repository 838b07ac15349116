"""The examples, on small inputs and a tiny model with random weights."""

import importlib

import pytest
import torch

from tests.support.optional import needs


def test_graph_network_trains_to_the_same_losses_on_our_kernels(monkeypatch):
    monkeypatch.setattr(needs("torch_geometric").typing, "WITH_TORCH_SCATTER", False)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = importlib.import_module("examples.graph_network").train(graphs=4, width=20, steps=3)
    (theirs, _), (ours, _) = results["ATen"], results["replace_aten"]
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert ours[-1] < ours[0]
    # In each step: a reduction in each of two layers, and the softmax's two and the sum in the pooling.
    assert sum(event.name == "fanout::segment_reduce" for event in profile.events()) == 3 * 5


def test_sentence_pooling_agrees_with_the_padded_form():
    transformers = needs("transformers")
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=20, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    mask = (torch.arange(9) < torch.tensor([[9], [1], [4]])).long()
    results = importlib.import_module("examples.sentence_pooling").compare(
        transformers.BertModel(config).eval(), torch.randint(50, mask.shape), mask
    )
    assert results["max"][0] == 0
    assert results["mean"][0] < 1e-6
