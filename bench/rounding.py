"""How far quantized experts move a pretrained model's predictions, against ggml's q4_0, and the peak of loading them.

It is not timed, and has a command of its own: `python -m bench.rounding`.
"""

import argparse
import json
import math
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torch.nn.functional import kl_div, nll_loss
from torch.nn.utils.parametrize import register_parametrization
from transformers import AutoModelForCausalLM

import ops
from ops.adapters.transformers import load_quantized
from ops.adapters.transformers.expert_weights import codes_of, experts_in, weight_names

from .generation import text_tokens
from .results import machine

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

_SCHEMES: dict[str, dict[str, Any]] = {
    "int4": {"format": "int4"},
    "int4, group_size=128": {"format": "int4", "group_size": 128},
    "uint4, symmetric=False": {"format": "uint4", "symmetric": False},
    "float4_e2m1fn": {"format": "float4_e2m1fn"},
    "int8": {"format": "int8"},
}
_GGML_BLOCK = 32
_GGML_BITS = 4 + 16 / _GGML_BLOCK


def q4_0(weight: Tensor) -> Tensor:
    """The values of ggml's codes: a block's extreme value becomes -8, under a scale that is stored in float16."""
    blocks = weight.float().unflatten(-1, (-1, _GGML_BLOCK))
    scale = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    codes = (blocks * scale.reciprocal().where(scale != 0, 0)).add_(8.5).floor_().clamp_(max=15)
    return codes.sub_(8).mul_(scale.half()).flatten(-2)


class _Applied(torch.nn.Module):
    """Makes a float32 weight of `[experts, out, in]` as it is used, so that the model stays in its stored dtype."""

    def __init__(self, is_transposed: bool) -> None:
        super().__init__()
        self.is_transposed = is_transposed
        self.rule: Callable[[Tensor], Tensor] = Tensor.float

    def forward(self, weight: Tensor) -> Tensor:
        return torch.stack([self.rule(each.mT).mT if self.is_transposed else self.rule(each) for each in weight])


def _chances(model: Any, passages: Tensor) -> Tensor:
    return model(passages[:, :-1], use_cache=False).logits.flatten(0, 1).log_softmax(1)


def _floats_and_ggml(name: str, passages: Tensor) -> tuple[Tensor, Tensor]:
    """By transformers' own experts."""
    model = AutoModelForCausalLM.from_pretrained(name, experts_implementation="grouped_mm")
    for parameter in model.parameters():
        if parameter.ndim < 3:
            parameter.data = parameter.data.float()
    rules = []
    for experts in experts_in(model):
        for weight in weight_names(experts):
            rules.append(_Applied(experts.is_transposed))
            register_parametrization(experts, weight, rules[-1], unsafe=True)
    exact = _chances(model, passages)
    for each in rules:
        each.rule = q4_0
    return exact, _chances(model, passages)


def _peak() -> int:
    """The most bytes that this process has had resident."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _memory(model: Any, rise: int) -> dict[str, int]:
    layer = sum(math.prod(codes.q.shape) for codes in codes_of(experts_in(model)[0]).values()) * model.dtype.itemsize
    return {"peak": rise, "result": model.get_memory_footprint(), "one layer's experts as floats": layer}


def _bits(model: Any) -> float:
    weights = [module.q for module in model.modules() if isinstance(module, ops.QBuffer)]
    return 8 * sum(q.nbytes for q in weights) / sum(math.prod(q.shape) for q in weights)


@torch.no_grad()
def measure(name: str, schemes: list[str], passages: Tensor) -> dict[str, Any]:
    """All arithmetic is float32. The peak is that of the first scheme, whose loading must be the first of the process."""
    memory: dict[str, int] = {}
    outcomes = {}
    for scheme in schemes:
        before = _peak()
        model = load_quantized(name, **_SCHEMES[scheme])
        memory = memory or _memory(model, _peak() - before)
        outcomes[scheme] = (_bits(model), _chances(model.to(torch.float32), passages))
        del model
    exact, ggml = _floats_and_ggml(name, passages)
    rows = []
    for scheme, (bits, chances) in ({"floats": (None, exact), "ggml's q4_0": (_GGML_BITS, ggml)} | outcomes).items():
        divergences = kl_div(chances, exact, reduction="none", log_target=True).sum(1)
        row = {"scheme": scheme, "bits": bits, "divergence": float(divergences.mean())}
        row["by passage"] = divergences.view(len(passages), -1).mean(1).tolist()
        rows.append(row | {"perplexity": math.exp(nll_loss(chances, passages[:, 1:].flatten()))})
    return {"bytes of loading": {"scheme": schemes[0], **memory}, "rows": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128, help="how many are predicted in each passage")
    parser.add_argument("--schemes", nargs="+", choices=_SCHEMES, default=list(_SCHEMES))
    parser.add_argument("--json", type=Path, help="where to write the results")
    arguments = parser.parse_args()
    text = text_tokens(arguments.model)
    length = arguments.tokens + 1
    if min(arguments.passages, arguments.tokens) < 1 or arguments.passages * length > len(text):
        parser.error(f"the sizes must be at least 1, and the passages must fit into {len(text):,} tokens")
    passages = text.unfold(0, length, len(text) // arguments.passages)[: arguments.passages]
    results = {"machine": machine(torch.device("cpu")), "model": arguments.model}
    results |= {"passages": len(passages), "tokens": arguments.tokens}
    results |= measure(arguments.model, arguments.schemes, passages)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    table = Table("experts", "bits a weight", "KL divergence", "perplexity", title=arguments.model)
    for row in results["rows"]:
        bits = f"{row['bits']:.2f}" if row["bits"] else ""
        table.add_row(row["scheme"], bits, f"{row['divergence']:.4f}", f"{row['perplexity']:.2f}")
    Console().print(table, results["bytes of loading"])


if __name__ == "__main__":
    main()
