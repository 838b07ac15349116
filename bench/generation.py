"""A pretrained model with a `QuantizedCache`: the time for a token. Run as a module, it measures the quality."""

import functools
import math
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torch.nn.functional import kl_div, nll_loss
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from ops.adapters.transformers import QuantizedCache

from .case import Case, Contest, Options

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_PROMPT_TOKENS = 2000
_WINDOWS = 8
_WINDOW_TOKENS = 1024
_TABLE = f"SmolLM2-135M, a token after {_PROMPT_TOKENS:,}"
_MOST_DIVERGENCE = 0.2
_TIMED = ("int8", "int4, groups of 32, asymmetric")
_SCHEMES: dict[str, dict[str, Any]] = {
    "int8": {"format": "int8"},
    "int8, asymmetric": {"format": "int8", "symmetric": False},
    "int8, groups of 32": {"format": "int8", "group_size": 32},
    "float8_e4m3fn": {"format": "float8_e4m3fn"},
    "float8_e5m2": {"format": "float8_e5m2"},
    "int4": {"format": "int4"},
    "int4, groups of 32, asymmetric": {"format": "int4", "group_size": 32, "symmetric": False},
    "int4, groups of 16, asymmetric": {"format": "int4", "group_size": 16, "symmetric": False},
    "uint2, groups of 16, asymmetric": {"format": "uint2", "group_size": 16, "symmetric": False},
}


@functools.cache
def _model(attention: str, device: torch.device) -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation=attention, dtype=torch.float32).to(device)


@functools.cache
def _text() -> Tensor:
    """The tokens of Python's language reference, which every installation has."""
    text = " ".join(" ".join(topics.values()).split())
    return torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)


def _float_bytes(cache: Any) -> int:
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


class _BeamSearch:
    """It reads the prompt at once. Each call then takes a step as `generate` does."""

    @torch.no_grad()
    def __init__(self, model: Any, new_cache: Callable[[], Any], beams: int) -> None:
        self.model = model
        self.new_cache = new_cache
        self.cache = new_cache()
        prompt = _text()[None, :_PROMPT_TOKENS].to(model.device)
        self.scores, first = self._chances(prompt, self.cache)[0].topk(beams)
        self.tokens = torch.cat([prompt.expand(beams, -1), first[:, None]], 1)
        self.cache.batch_repeat_interleave(beams)

    def _chances(self, tokens: Tensor, cache: Any) -> Tensor:
        return self.model(tokens, cache=cache, logits_to_keep=1).logits[:, -1].log_softmax(1)

    @torch.no_grad()
    def __call__(self) -> "_BeamSearch":
        self.chances = self._chances(self.tokens[:, -1:], self.cache)
        self.scores, choices = (self.scores[:, None] + self.chances).flatten().topk(len(self.scores))
        self.parents, newest = torch.unravel_index(choices, self.chances.shape)
        self.tokens = torch.cat([self.tokens[self.parents], newest[:, None]], 1)
        if len(self.scores) > 1:
            self.cache.reorder_cache(self.parents)
        return self

    @torch.no_grad()
    def check(self) -> None:
        """The last beam's step against reading all of its tokens at once, where some values round to other codes."""
        expected = self._chances(self.tokens[-1:, :-1], self.new_cache())[0]
        divergence = float(kl_div(self.chances[self.parents[-1]], expected, reduction="sum", log_target=True))
        assert divergence < _MOST_DIVERGENCE, f"the predictions diverge by {divergence:.3g}"


def _decoding(options: Options, scheme: str, beams: int) -> Contest:
    ours = _model("fanout", options.device)
    theirs = _model("sdpa", options.device)
    search = _BeamSearch(ours, lambda: QuantizedCache(ours.config, **_SCHEMES[scheme]), beams)
    peer = _BeamSearch(theirs, lambda: DynamicCache(config=theirs.config), beams)
    note = f"{search.cache.nbytes / _float_bytes(peer.cache):.1%} of the bytes, with spare room"
    return Contest(search(), {"DynamicCache": peer()}, _BeamSearch.check, note=note)


def cases(options: Options) -> Iterator[Case]:
    for scheme in _TIMED:
        for beams, label in ((1, "greedy"), (4, "4 beams")):
            build = functools.partial(_decoding, options, scheme, beams)
            headline = f"A token of SmolLM2-135M with an int8 cache, {label}" if scheme == "int8" else None
            yield Case("QuantizedCache", _TABLE, f"{scheme}; {label}", build, headline=headline)


@torch.no_grad()
def _quality(model: Any, windows: Tensor) -> dict[str, tuple[float, float, float]]:
    """For each cache: perplexity, divergence from the float cache's predictions, and the fraction of its bytes."""
    sums = {name: torch.zeros(3, dtype=torch.float64) for name in ("float32", *_SCHEMES)}
    for window in windows.to(model.device):
        floats = DynamicCache(config=model.config)
        exact = model(window[None, :-1], cache=floats).logits[0].log_softmax(1)
        for name in sums:
            chances = exact
            fraction = 1.0
            if name in _SCHEMES:
                cache = QuantizedCache(model.config, **_SCHEMES[name])
                chances = model(window[None, :-1], cache=cache).logits[0].log_softmax(1)
                fraction = cache.nbytes / _float_bytes(floats)
            loss = nll_loss(chances, window[1:])
            divergence = kl_div(chances, exact, reduction="batchmean", log_target=True)
            sums[name] += torch.tensor([float(loss), float(divergence), fraction]) / len(windows)
    return {
        name: (math.exp(loss), float(divergence), float(fraction))
        for name, (loss, divergence, fraction) in sums.items()
    }


def main() -> None:
    windows = _text().unfold(0, _WINDOW_TOKENS + 1, len(_text()) // _WINDOWS)[:_WINDOWS]
    model = _model("fanout", torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    table = Table("cache", "perplexity", "KL divergence", "bytes", title=f"{MODEL}, {windows[:, 1:].numel():,} tokens")
    for name, (perplexity, divergence, fraction) in _quality(model, windows).items():
        table.add_row(name, f"{perplexity:.2f}", f"{divergence:.4f}", f"{fraction:.1%}")
    Console().print(table)


if __name__ == "__main__":
    main()
