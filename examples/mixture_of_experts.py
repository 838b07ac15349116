"""Trains a small transformers mixture of experts from the same weights with each `experts_implementation`.

It prints the losses and the time of a step, and then the loss and the size of the experts once they are quantized.
"""

import argparse
import copy
import inspect
import statistics
import time

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from ops.adapters.transformers import quantize_experts  # The import registers "fanout".

IMPLEMENTATIONS = ("fanout", "grouped_mm", "eager")
LENGTH = 64
SIZES = {"vocab_size": 256, "hidden_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def make_model(implementation: str, experts: int) -> nn.Module:
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_moe", num_experts=experts, num_experts_per_tok=4, **SIZES, **HEADS)
    return AutoModelForCausalLM.from_config(config, experts_implementation=implementation)


def make_batches(count: int, sequences: int) -> Tensor:
    """Stretches of Python's own `argparse.py`, with a token for each byte."""
    windows = torch.tensor(list(inspect.getsource(argparse).encode())).unfold(0, LENGTH, 1)
    return windows[torch.randint(len(windows), (count, sequences), generator=torch.Generator().manual_seed(0))]


def train(model: nn.Module, batches: Tensor) -> tuple[list[float], float]:
    """The loss of each step, and the median seconds that a step took."""
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    losses = []
    seconds = []
    for tokens in batches:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds)


@torch.no_grad()
def print_quantized(model: nn.Module, tokens: Tensor) -> None:
    int8 = quantize_experts(copy.deepcopy(model))
    int4 = quantize_experts(copy.deepcopy(model), "int4", group_size=32)
    print(f"\n{'experts':>8} {'loss':>11} {'MB':>11}")
    for name, variant in {"float32": model, "int8": int8, "int4": int4}.items():
        size = sum(tensor.nbytes for key, tensor in variant.state_dict().items() if ".experts." in key)
        print(f"{name:>8} {variant(tokens, labels=tokens).loss:11.5f} {size / 1e6:11.2f}")


def compare(experts: int, steps: int, sequences: int, device: str) -> dict[str, list[float]]:
    batches = make_batches(steps + 1, sequences).to(device)
    models = {name: make_model(name, experts).to(device) for name in IMPLEMENTATIONS}
    runs = {name: train(model, batches[:-1]) for name, model in models.items()}
    print(f"{'step':>8}", *(f"{name:>11}" for name in runs))
    for step in sorted({0, *range(steps - 1, 0, -max(steps // 5, 1))}):
        print(f"{step + 1:8}", *(f"{losses[step]:11.5f}" for losses, _ in runs.values()))
    print(f"{'ms':>8}", *(f"{seconds * 1e3:11.1f}" for _, seconds in runs.values()))
    print_quantized(models["fanout"], batches[-1])
    return {name: losses for name, (losses, _) in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=32, help="of which each token takes 4")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--sequences", type=int, default=16, help=f"of {LENGTH} tokens, in a batch")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if arguments.experts < 4 or arguments.steps < 1 or arguments.sequences < 1:
        parser.error("--experts must be at least 4, and --steps and --sequences at least 1")
    compare(arguments.experts, arguments.steps, arguments.sequences, arguments.device)


if __name__ == "__main__":
    main()
