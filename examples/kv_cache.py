"""Beam search over a KV cache that stays quantized, in int8 and in int4.

The cache is expanded to the beams once and reordered after every token. Both copy codes, so no value changes. The usual
way dequantizes, copies floats and quantizes again.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.cache_utils import Cache, DynamicLayer

import ops

PROMPT = (
    "The lighthouse stood on a rock two miles from the shore. For forty years the same keeper had climbed its stairs "
    "every evening, trimmed the lamp and written the weather in a book. Ships passed in the night, and none of their "
    "crews knew his name. Then, one morning in November, a small boat came out from the town, and"
)

# The cache is [batch, heads, tokens, features]. No block spans tokens, so appending one changes no other.
SCHEMES: dict[str, dict[str, Any]] = {
    "int8": {"format": "int8", "block_shape": (1, 1, 1, -1)},
    "int4": {"format": "int4", "block_shape": (1, 1, 1, 32), "symmetric": False},
}


class QuantizedLayer(DynamicLayer):
    """One layer's keys and values as `QTensor`s. Attention gets them dequantized, one layer at a time."""

    def __init__(self, scheme: dict[str, Any]) -> None:
        super().__init__()
        self.scheme = scheme
        self.stored: list[ops.QTensor] = []

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        new = [ops.quantize(keys, **self.scheme), ops.quantize(values, **self.scheme)]
        self.stored = (
            [ops.quantized_cat(pair, 2) for pair in zip(self.stored, new, strict=True)] if self.stored else new
        )
        return tuple(ops.dequantize(q, keys.dtype) for q in self.stored)

    def get_seq_length(self) -> int:
        return self.stored[0].shape[2] if self.stored else 0

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.stored = [ops.quantized_repeat_interleave(q, repeats, 0) for q in self.stored]

    def reorder_cache(self, beams: torch.Tensor) -> None:
        self.stored = [ops.quantized_index_select(q, 0, beams) for q in self.stored]

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.stored = [
            ops.quantized_index_select(q, 0, torch.arange(q.shape[0], device=q.device)[indices]) for q in self.stored
        ]

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)  # It refuses a positive number.
        kept = torch.arange(max(self.get_seq_length() + tokens_to_remove, 0))
        self.stored = [ops.quantized_index_select(q, 2, kept.to(q.device)) for q in self.stored]

    def reset(self) -> None:
        self.stored = []


def new_cache(scheme: dict[str, Any] | None) -> Cache:
    return Cache(layer_class_to_replicate=functools.partial(QuantizedLayer, scheme) if scheme else DynamicLayer)


def cache_bytes(cache: Cache) -> int:
    if not isinstance(cache.layers[0], QuantizedLayer):
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    parts = [part for layer in cache.layers for q in layer.stored for part in (q.data, q.scale, q.zero_point)]
    return sum(part.nbytes for part in parts if part is not None)


@torch.inference_mode()
def beam_search(model: Any, prompt: torch.Tensor, cache: Cache, beams: int, steps: int) -> torch.Tensor:
    """The likeliest `steps` tokens after `prompt`, which the model reads once for all beams."""
    tokens, scores, newest = prompt.new_empty(1, 0), torch.zeros(1, device=prompt.device), prompt[None]
    for step in range(steps):
        logits = model(newest, cache, use_cache=True, logits_to_keep=1).logits[:, -1]
        scores, choices = (scores[:, None] + logits.log_softmax(-1)).flatten().topk(beams)
        parents, newest = choices // logits.size(1), choices[:, None] % logits.size(1)
        tokens = torch.cat([tokens[parents], newest], 1)
        if step == 0:
            cache.batch_repeat_interleave(beams)
        else:
            cache.reorder_cache(parents)
    return tokens[0]


def _milliseconds(device: torch.device, *functions: Callable[[], Any]) -> list[float]:
    """The median time of each function, taken in turns after one round to warm up."""
    samples: list[list[float]] = [[] for _ in functions]
    for _ in range(10):
        for times, function in zip(samples, functions, strict=True):
            start = time.perf_counter()
            function()
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            times.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(times[1:]) for times in samples]


def compare(
    name: str, stored: list[ops.QTensor], scheme: dict[str, Any], exact: Callable[..., Any], plain: Callable[..., Any]
) -> None:
    """Prints the time of a copy of the whole cache in both ways, and how many of its values each of them changes."""

    def ours() -> list[ops.QTensor]:
        return [exact(q) for q in stored]

    def usual() -> list[ops.QTensor]:
        return [ops.quantize(plain(ops.dequantize(q)), **scheme) for q in stored]

    def changed(copies: list[ops.QTensor]) -> int:
        pairs = zip(copies, stored, strict=True)
        return sum(int((ops.dequantize(copy) != plain(ops.dequantize(q))).sum()) for copy, q in pairs)

    fast, slow = _milliseconds(stored[0].device, ours, usual)
    print(
        f"  {name}: {fast:.2f} ms, {changed(ours())} values changed; "
        f"dequantize, copy and requantize: {slow:.2f} ms ({slow / fast:.1f}×), {changed(usual())} values changed"
    )


@torch.inference_mode()
def report(model: Any, prompt: torch.Tensor, decode: Callable[[torch.Tensor], str], beams: int, steps: int) -> None:
    cache = new_cache(None)
    print(f"float32: {decode(beam_search(model, prompt, cache, beams, steps))!r}")
    float_bytes = cache_bytes(cache)
    print(f"  cache: {float_bytes / 2**20:.2f} MiB for {beams} beams of {cache.get_seq_length()} tokens")
    order = torch.arange(beams, device=prompt.device).flip(0)
    for name, scheme in SCHEMES.items():
        cache = new_cache(scheme)
        print(f"{name}: {decode(beam_search(model, prompt, cache, beams, steps))!r}")
        print(f"  cache: {cache_bytes(cache) / 2**20:.2f} MiB, {1 - cache_bytes(cache) / float_bytes:.0%} saved")
        stored = [q for layer in cache.layers for q in layer.stored]
        compare(
            "expand",
            [ops.quantized_index_select(q, 0, order[-1:]) for q in stored],
            scheme,
            lambda q: ops.quantized_repeat_interleave(q, beams, 0),
            lambda values: values.repeat_interleave(beams, 0),
        )
        compare(
            "reorder",
            stored,
            scheme,
            lambda q: ops.quantized_index_select(q, 0, order),
            lambda values: values.index_select(0, order),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--beams", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=24, help="how many to generate")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if arguments.beams < 1 or arguments.tokens < 1 or not arguments.prompt:
        parser.error("--beams and --tokens must be at least 1, and --prompt must not be empty")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(arguments.device).eval()
    prompt = torch.tensor(tokenizer(arguments.prompt).input_ids, device=arguments.device)
    if len(prompt) + arguments.tokens > (most := model.config.max_position_embeddings):
        parser.error(f"the prompt's {len(prompt)} tokens and --tokens exceed the model's {most} positions")
    report(model, prompt, tokenizer.decode, arguments.beams, arguments.tokens)


if __name__ == "__main__":
    main()
