"""How far quantized experts move a pretrained model's predictions, against ggml's q4_0, and the peak of loading them.

It is not timed, and has a command of its own: `python -m bench.rounding`.
"""

import argparse
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div, nll_loss
from torch.nn.utils.parametrize import register_parametrization
from transformers import AutoModelForCausalLM

import ops
from autotune import devices
from ops.adapters.transformers import load_quantized
from ops.adapters.transformers.expert_weights import codes_of, experts_in, weight_names

from . import heap, tables
from .generation import passages_of
from .granite import MODEL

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
    """Makes a float32 weight as it is used, so that the model stays in its stored dtype."""

    def __init__(self, is_transposed: bool) -> None:
        super().__init__()
        self.is_transposed = is_transposed
        self.rule: Callable[[Tensor], Tensor] = Tensor.float

    def forward(self, weight: Tensor) -> Tensor:
        result = torch.empty(weight.shape)
        for values, stored in zip(result, weight, strict=True):
            values.copy_(self.rule(stored.mT).mT if self.is_transposed else self.rule(stored))
        return result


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


def _memory(scheme: str, model: Any, rise: int) -> tables.Record:
    layer = sum(math.prod(codes.q.shape) for codes in codes_of(experts_in(model)[0]).values()) * model.dtype.itemsize
    sizes = {"Peak": rise, "The result": model.get_memory_footprint(), "One layer's experts as floats": layer}
    return {"Experts": scheme} | {heading: f"{size / 1e6:,.0f} MB" for heading, size in sizes.items()}


def _bits(model: Any) -> float:
    weights = [module.q for module in model.modules() if isinstance(module, ops.QBuffer)]
    return 8 * sum(q.nbytes for q in weights) / sum(math.prod(q.shape) for q in weights)


@torch.no_grad()
def _measure(name: str, schemes: list[str], passages: Tensor) -> tables.Tables:
    """All arithmetic is float32. Only the first loading of a process can show its peak."""
    memory: tables.Record = {}
    outcomes = {}
    for scheme in schemes:
        before = heap.resident()
        model = load_quantized(name, **_SCHEMES[scheme])
        memory = memory or _memory(scheme, model, heap.resident("VmHWM") - before)
        outcomes[scheme] = (_bits(model), _chances(model.to(torch.float32), passages))
        del model
    exact, ggml = _floats_and_ggml(name, passages)
    records = []
    for scheme, (bits, chances) in ({"Floats": (0, exact), "ggml's q4_0": (_GGML_BITS, ggml)} | outcomes).items():
        divergences = kl_div(chances, exact, reduction="none", log_target=True).sum(1)
        records.append(
            {
                "Experts": scheme,
                "Bits a weight": f"{bits:.2f}" if bits else "",
                "Perplexity": f"{math.exp(nll_loss(chances, passages[:, 1:].flatten())):.2f}",
                "Divergence": f"{divergences.mean():.4f}" if bits else "",
                "Its median": f"{divergences.median():.4f}" if bits else "",
            }
        )
    setting = f"{len(passages)} × {passages.size(1) - 1} tokens, on {devices.name(passages.device)}"
    return {f"{name}, {setting}:": records, "What `load_quantized` adds to the resident memory:": [memory]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, parents=[tables.OPTIONS])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--passages", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=512, help="how many are predicted in each passage")
    parser.add_argument("--schemes", nargs="+", choices=_SCHEMES, default=["int4", "float4_e2m1fn", "int8"])
    arguments = parser.parse_args()
    passages = passages_of(parser, arguments.model, arguments.passages, arguments.tokens)
    tables.report(_measure(arguments.model, arguments.schemes, passages), arguments.json)


if __name__ == "__main__":
    main()
