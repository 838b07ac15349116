"""A generated token against transformers' caches, the compiled one too. Random weights need no download."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig, StaticCache

from ops.adapters.transformers import QuantizedCache

from .case import Case, Contest, Implementation, Options, is_gpu

_LAYERS = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
_SMALL_LAYERS = {"hidden_size": 256, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
_SPARE_TOKENS = 1024  # More than the samples take.
_MOST_ERROR = {"int8": 0.05, "int4": 0.3}  # Of the logits, by norm.


def _decoder(model: Any, cache: Any, prompt: Tensor, compiles: bool = False) -> Implementation:
    """It reads the prompt at once. Each call then gives the logits after one more token."""
    with torch.no_grad():
        model(prompt, cache=cache, logits_to_keep=1)
    forward = model.forward
    if compiles:  # As `generate` compiles it.
        torch.compiler.reset()
        forward = torch.compile(forward, mode="reduce-overhead", dynamic=False)
    token = prompt[:, :1].clone()

    @torch.no_grad()
    def step() -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return forward(token, cache=cache).logits.float()

    return step


def _token(options: Options, format: str, sizes: dict[str, int], batch: int, tokens: int, compiles: bool) -> Contest:
    config = LlamaConfig(**sizes, vocab_size=1024, max_position_embeddings=tokens + _SPARE_TOKENS)
    with options.device:
        theirs = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()
        prompt = torch.randint(config.vocab_size, (batch, tokens))
    ours = copy.deepcopy(theirs)
    ours.set_attn_implementation("fanout")
    expected = _decoder(theirs, DynamicCache(config=config), prompt)()
    most_error = _MOST_ERROR[format]

    def check(logits: Tensor) -> None:
        error = float((logits - expected).norm() / expected.norm())
        assert error <= most_error, f"the logits have a relative error of {error:.2g}"

    peers = {"DynamicCache": _decoder(theirs, DynamicCache(config=config), prompt)}
    if is_gpu(options.device):
        static = StaticCache(config=config, max_cache_len=tokens + _SPARE_TOKENS)
        peers["compiled StaticCache"] = _decoder(theirs, static, prompt, compiles=True)
    cache = QuantizedCache(ours.config, format, max_cache_len=tokens + _SPARE_TOKENS if compiles else None)
    return Contest(_decoder(ours, cache, prompt, compiles), peers, check)


def cases(options: Options) -> Iterator[Case]:
    sizes = _SMALL_LAYERS | {"num_hidden_layers": 1} if options.quick else _LAYERS | {"num_hidden_layers": 4}
    tokens = 64 if options.quick else 8192
    model = "a small layer" if options.quick else "four layers of Llama-3-8B's size"
    table = f"A token through {model}, after {options.scale} × {tokens:,}, bfloat16"
    for compiles in (False, True) if is_gpu(options.device) else (False,):
        for format in _MOST_ERROR:
            build = functools.partial(_token, options, format, sizes, options.scale, tokens, compiles)
            headline = table if format == "int8" and not compiles else None
            yield Case("QuantizedCache", table, format + ", compiled" * compiles, build, headline=headline)
