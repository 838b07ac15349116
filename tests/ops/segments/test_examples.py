"""The examples, on small inputs and a tiny model with random weights."""

import importlib

import pytest
import torch

from tests.support.optional import needs


def test_graph_network_trains_to_the_same_losses_in_less_memory(capsys):
    needs("torch_geometric"), needs("pandas")
    results = importlib.import_module("examples.graph_network").compare("GraphSAGE", steps=3, flights=20_000)
    (theirs, _, their_peak) = results["PyG"]
    (ours, _, our_peak) = results["accelerate"]
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert ours[-1] < ours[0]
    assert 0 < our_peak < their_peak
    assert capsys.readouterr().out.count("SAGEConv  fused") == 2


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
