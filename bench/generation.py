"""A pretrained model with a `QuantizedCache`: the time for a token. Run as a module, it measures the quality."""

import argparse
import copy
import functools
import math
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div, nll_loss
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, StaticCache

from autotune import devices
from ops.adapters.transformers import QuantizedCache

from . import tables
from .case import Case, Contest, Options

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_TABLE = "A token of SmolLM2-135M"
_HEADLINE_TOKENS = 2000
_ROWS = ((64, 1), (_HEADLINE_TOKENS, 1), (_HEADLINE_TOKENS, 4), (8000, 1))  # The prompt's tokens, and the beams.
_DECODED_TOKENS = 64  # After so many a cache is cropped to the prompt.
_MOST_DIVERGENCE = {"int8": 0.005, "int4": 0.2}  # Of one token.
_OUTLIER_LAYERS = 10
_OUTLIER = 200
_SCHEMES: dict[str, dict[str, Any]] = {
    "int8": {"format": "int8"},
    "float8_e4m3fn": {"format": "float8_e4m3fn"},
    "float8_e5m2": {"format": "float8_e5m2"},
    "int4": {"format": "int4"},
    "int4, asymmetric": {"format": "int4", "symmetric": False},
    "uint2": {"format": "uint2"},
    "uint2, asymmetric": {"format": "uint2", "symmetric": False},
}


def _load(name: str, attention: str, device: torch.device) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, attn_implementation=attention, dtype=torch.float32).to(device)


_model = functools.cache(functools.partial(_load, MODEL))


@functools.cache
def _text_tokens(name: str = MODEL) -> Tensor:
    """The tokens of Python's language reference, which every installation has."""
    text = " ".join(" ".join(topics.values()).split())
    return torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)


def passages_of(parser: argparse.ArgumentParser, name: str, count: int, *parts: int) -> Tensor:
    """Evenly spaced in that text. Each has the tokens of all `parts`, and the one that follows them."""
    text = _text_tokens(name)
    length = sum(parts) + 1
    if min(count, *parts) < 1 or count * length > len(text):
        parser.error(f"the sizes must be at least 1, and the passages must fit into {len(text):,} tokens")
    return text.unfold(0, length, len(text) // count)[:count]


def _float_bytes(cache: Any) -> int:
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


def _chances(model: Any, tokens: Tensor, cache: Any) -> Tensor:
    return model(tokens, cache=cache, logits_to_keep=1).logits[:, -1].log_softmax(1)


@functools.lru_cache(maxsize=1)
@torch.no_grad()
def _prompt(tokens: int, device: torch.device) -> tuple[DynamicCache, Tensor]:
    """Its keys and values, and what follows it. It attends to its own floats, so these are the same for all caches."""
    model = _model("sdpa", device)
    cache = DynamicCache(config=model.config)
    return cache, _chances(model, _text_tokens()[None, :tokens].to(device), cache)[0]


def _filled(cache: Any, floats: DynamicCache) -> Any:
    for index, layer in enumerate(floats.layers):
        cache.update(layer.keys, layer.values, index)
    return cache


class _BeamSearch:
    """Each call takes a step as `generate` does."""

    @torch.no_grad()
    def __init__(self, model: Any, cache: Any, tokens: int, beams: int, most_divergence: float) -> None:
        self.model = model
        self.most_divergence = most_divergence
        self.prompt, self.first_chances = _prompt(tokens, model.device)
        self.cache = _filled(cache, self.prompt)
        if beams > 1:
            self.cache.batch_repeat_interleave(beams)
        self._start(beams)

    def _start(self, beams: int) -> None:
        self.scores, first = self.first_chances.topk(beams)
        self.tokens = first[:, None]

    @torch.no_grad()
    def __call__(self) -> "_BeamSearch":
        if self.tokens.size(1) > _DECODED_TOKENS:
            self.cache.crop(-_DECODED_TOKENS)
            self._start(len(self.scores))
        self.chances = _chances(self.model, self.tokens[:, -1:], self.cache)
        self.scores, choices = (self.scores[:, None] + self.chances).flatten().topk(len(self.scores))
        self.parents, newest = torch.unravel_index(choices, self.chances.shape)
        self.tokens = torch.cat([self.tokens[self.parents], newest[:, None]], 1)
        if len(self.scores) > 1:
            self.cache.reorder_cache(self.parents)
        return self

    @torch.no_grad()
    def check(self) -> None:
        """The last beam's step against that of a float cache, which reads all of its new tokens at once."""
        expected = _chances(self.model, self.tokens[-1:, :-1], copy.deepcopy(self.prompt))[0]
        divergence = float(kl_div(self.chances[self.parents[-1]], expected, reduction="sum", log_target=True))
        assert divergence < self.most_divergence, f"the predictions diverge by {divergence:.3g}"


def _decoding(options: Options, format: str, tokens: int, beams: int) -> Contest:
    ours = _model("fanout", options.device)
    theirs = _model("sdpa", options.device)
    search = functools.partial(_BeamSearch, tokens=tokens, beams=beams, most_divergence=_MOST_DIVERGENCE[format])
    own = search(ours, QuantizedCache(ours.config, format))
    peers = {"DynamicCache": search(theirs, DynamicCache(config=theirs.config))}
    if beams == 1:
        peers["StaticCache"] = search(theirs, StaticCache(theirs.config, tokens + _DECODED_TOKENS))
    note = f"{own.cache.nbytes / _float_bytes(peers['DynamicCache'].cache):.1%} of the bytes, with spare room"
    return Contest(own, peers, _BeamSearch.check, note=note)


def cases(options: Options) -> Iterator[Case]:
    for tokens, beams in _ROWS:
        label = "greedy" if beams == 1 else f"{beams} beams"
        for format in _MOST_DIVERGENCE:
            is_headline = format == "int8" and tokens == _HEADLINE_TOKENS
            headline = f"A token of SmolLM2-135M with an int8 cache, {label}" if is_headline else None
            build = functools.partial(_decoding, options, format, tokens, beams)
            yield Case("QuantizedCache", _TABLE, f"{format}; after {tokens:,}; {label}", build, headline=headline)


@torch.no_grad()
def _add_outliers(model: Any) -> None:
    """Makes a pair of key channels large, as Qwen's are, and the queries' as small. The float model stays the same."""
    for layer in model.model.layers[:_OUTLIER_LAYERS]:
        attention = layer.self_attn
        half = attention.head_dim // 2  # The two channels that rotate into each other lie so far apart.
        attention.k_proj.weight[half - 1 :: half] *= _OUTLIER
        attention.q_proj.weight[half - 1 :: half] /= _OUTLIER


@torch.no_grad()
def _quality(
    model: Any, passages: Tensor, prompt: int, schemes: list[str]
) -> Iterator[tuple[str, float, float, float]]:
    """Each cache's name, perplexity, divergence from the float cache's predictions, and fraction of its bytes.

    A prompt attends to exact keys, so only the tokens after it count, which go through the model one at a time.
    """
    floats = DynamicCache(config=model.config)
    _chances(model, passages[:, :prompt], floats)
    caches = {name: _filled(QuantizedCache(model.config, **_SCHEMES[name]), floats) for name in schemes}
    tokens = passages[:, prompt:-1]
    targets = passages[:, prompt + 1 :].flatten()
    exact = model(tokens, cache=floats).logits.log_softmax(2).flatten(0, 1)
    yield "float32", math.exp(nll_loss(exact, targets)), 0, 1
    for name, cache in caches.items():
        chances = torch.stack([_chances(model, token, cache) for token in tokens.split(1, 1)], 1).flatten(0, 1)
        divergence = float(kl_div(chances, exact, reduction="batchmean", log_target=True))
        yield name, math.exp(nll_loss(chances, targets)), divergence, cache.nbytes / _float_bytes(floats)


def main() -> None:
    description = "Measures how far each cache moves a model's predictions."
    parser = argparse.ArgumentParser(description=description, parents=[tables.OPTIONS])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--passages", type=int, default=4)
    parser.add_argument("--prompt", type=int, default=448, help="its number of tokens")
    parser.add_argument("--tokens", type=int, default=64, help="how many are predicted after the prompt")
    parser.add_argument("--schemes", nargs="+", choices=_SCHEMES, default=list(_SCHEMES))
    parser.add_argument("--outliers", action="store_true", help=f"multiply two key channels by {_OUTLIER}")
    arguments = parser.parse_args()
    passages = passages_of(parser, arguments.model, arguments.passages, arguments.prompt, arguments.tokens)
    model = _load(arguments.model, "fanout", torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    if arguments.outliers:
        _add_outliers(model)
    passages = passages.to(model.device)
    setting = f"{len(passages)} × {arguments.tokens} after {arguments.prompt}{', outliers' * arguments.outliers}"
    records = [
        {
            "Tokens": setting,
            "Cache": name,
            "Perplexity": f"{perplexity:.2f}",
            "Divergence": f"{divergence:.6f}",
            "Bytes": f"{fraction:.1%}",
        }
        for name, perplexity, divergence, fraction in _quality(model, passages, arguments.prompt, arguments.schemes)
    ]
    tables.report({f"{arguments.model}, on {devices.name(model.device)}:": records}, arguments.json)


if __name__ == "__main__":
    main()
