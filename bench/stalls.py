"""What stalls a user's steps on a GPU, with default settings: compilations, and defaults that are far from the best.

It needs no GPU and times nothing. Compilations are counted over the stand-in driver, and times are the H100 model's.
"""

import argparse
import importlib.metadata
import os
from typing import Any

import torch

import autotune
import ops
from tests.support.driver import stand_in
from tests.support.settings import default_settings

from . import tables

MIXTRAL = {"up": (28672, 4096), "down": (4096, 14336)}  # A projection's outputs and inputs.
_SAMPLED_BLOCKS = 32


def gat_compilations(target: str = "cuda:90", degree: int = 10) -> int:
    """Of the training steps of a 2-layer GAT, on graphs of 3,000 to 9,000 nodes."""
    from torch_geometric.nn import GAT

    from ops.adapters.pyg import accelerate

    model = accelerate(GAT(64, 64, 2, out_channels=8, heads=8))
    with stand_in(target) as device, default_settings():
        for nodes in (3000, 4096, 4097, 5200, 7001, 9000):
            model(torch.randn(nodes, 64), torch.randint(nodes, (2, degree * nodes))).sum().backward()
    return int(device.compilations)


def late_compilations(model: Any, prompts: torch.Tensor, tokens: int, target: str = "cuda:90", **options: Any) -> int:
    """Those after the third of so many generated tokens. A prompt's zeros are padding; `options` go to the cache."""
    from ops.adapters.transformers import QuantizedCache

    counts: list[int] = []

    def count(so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        counts.append(device.compilations)
        return scores

    with stand_in(target) as device, default_settings():
        cache = QuantizedCache(model.config, **options)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(prompts, attention_mask=prompts != 0, cache=cache, logits_processor=[count], **lengths)
    return counts[-1] - counts[2]


def tiny_decoder(model_type: str = "llama", attention: str = "fanout", **options: Any) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    import ops.adapters.transformers  # noqa: F401

    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 64}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 72}
    config = AutoConfig.for_model(model_type, pad_token_id=0, **sizes | heads | options)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def prompts_of(*lengths: int) -> torch.Tensor:
    """Padded with zeros on the left."""
    is_token = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return torch.randint(3, 64, is_token.shape) * is_token


def token_through_experts(format: str, group_size: int, projection: str) -> list[float]:
    """The modelled µs of one token through two of Mixtral's experts: with the default, and with each candidate."""
    from tests.support.ptx import cost

    outputs, inputs = MIXTRAL[projection]
    weight = ops.QTensor.zeros((8, outputs, inputs), format=format, block_shape=(1, 1, group_size))
    index = torch.tensor([[2, 5]])
    routing = ops.route(index, 8)  # Now, as a sample of its blocks would leave it unfinished.
    x = torch.ones((1, inputs) if projection == "up" else (1, 2, inputs), dtype=torch.bfloat16)
    gates = None if projection == "up" else torch.ones(1, 2, dtype=torch.bfloat16)
    with stand_in("cuda:90", execute=True, sample=_SAMPLED_BLOCKS) as device, default_settings():
        os.environ["FANOUT_TUNE"] = "cached"  # What a call gets until it is tuned.
        ops.switch_linear(index, x, weight, gates=gates, route=routing)
        kernel = autotune.kernels()["switch_linear.triton"]
        for config in kernel.candidates:
            with kernel.forced(config):
                ops.switch_linear(index, x, weight, gates=gates, route=routing)
    return [cost(launch).time for launch in device.executed]


def _compilations() -> list[tables.Record]:
    counts = {"Training a 2-layer GAT, on graphs of 3,000 to 9,000 nodes": gat_compilations()}
    for label, lengths in (("a prompt of 401", [401]), ("a padded batch of 4", [401, 37, 256, 400])):
        late = late_compilations(tiny_decoder(), prompts_of(*lengths), 200)
        counts[f"After the third of 200 generated tokens, {label}"] = late
    return [{"Work": work, "Compilations": str(count)} for work, count in counts.items()]


def _default_and_best(format: str, group_size: int, projection: str) -> tables.Record:
    default, *candidates = token_through_experts(format, group_size, projection)
    return {
        "Weights": format if group_size < 0 else f"{format} in groups of {group_size}",
        "Projection": projection,
        "Default": f"{default:.0f} µs",
        "Best candidate": f"{min(candidates):.0f} µs",
    }


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, parents=[tables.OPTIONS]).parse_args()
    times = [_default_and_best(*scheme, each) for scheme in (("int8", -1), ("int4", 128)) for each in MIXTRAL]
    figures = {
        f"For sm_90, with Triton {importlib.metadata.version('triton')} and default settings:": _compilations(),
        "One token through two of Mixtral's experts (H100 model, not a measurement):": times,
    }
    tables.report(figures, arguments.json)


if __name__ == "__main__":
    main()
