"""A pretrained mixture of experts: the time for a token, against the same checkpoint as transformers loads it."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from ops.adapters.transformers import load_quantized

from .case import Case, Contest, Options

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

_TABLE = "A token of Granite 3.1 1B-A400M, in bfloat16"
_PROMPT = "A mixture of experts is a neural network in which"
_CONTINUATION = (
    " a router sends each token to a few of many small layers. Most of the weights are therefore idle at any step,"
    " and a large model costs about as much to run as a small one, provided that it fits into memory."
)
_MOST_DIVERGENCE = {None: 0.02, "int8": 0.03, "int4": 0.3}  # Of the first token.


class _Decoding:
    """Each call reads the next token of one text, so that it takes other experts than the last."""

    @torch.no_grad()
    def __init__(self, model: Any) -> None:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = model
        self.cache = DynamicCache(config=model.config)
        self.tokens = tokenizer(_CONTINUATION, return_tensors="pt").input_ids.to(model.device).split(1, 1)
        self.position = 0
        model(tokenizer(_PROMPT, return_tensors="pt").input_ids.to(model.device), cache=self.cache, logits_to_keep=1)

    @torch.no_grad()
    def __call__(self) -> Tensor:
        if self.position == len(self.tokens):
            self.cache.crop(-self.position)
            self.position = 0
        self.position += 1
        return self.model(self.tokens[self.position - 1], cache=self.cache).logits[0, -1].float().log_softmax(0)


@functools.cache
def _default(device: torch.device) -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL).to(device)


def _token(format: str | None, device: torch.device) -> Contest:
    theirs = _default(device)
    if format is None:
        ours = AutoModelForCausalLM.from_pretrained(MODEL, experts_implementation="fanout").to(device)
    else:
        ours = load_quantized(MODEL, format).to(device)
    expected = _Decoding(theirs)()

    def check(chances: Tensor) -> None:
        divergence = float(kl_div(chances, expected, reduction="sum", log_target=True))
        assert divergence < _MOST_DIVERGENCE[format], f"the predictions diverge by {divergence:.3g}"

    note = "{:.2f} GB of weights, against {:.2f}".format(
        *(each.get_memory_footprint() / 1e9 for each in (ours, theirs))
    )
    return Contest(_Decoding(ours), {"transformers' default": _Decoding(theirs)}, check, note=note)


def cases(options: Options) -> Iterator[Case]:
    for format in _MOST_DIVERGENCE:
        build = functools.partial(_token, format, options.device)
        yield Case("load_quantized", _TABLE, f"{format or 'bfloat16'} experts", build)
