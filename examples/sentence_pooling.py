"""Mean and max pooling of packed token embeddings, against the usual padded and masked form."""

import argparse
import functools
import random
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import ops

SENTENCES = (
    "The ferry leaves at dawn.",
    "A cold front will bring rain to the coast by the evening, and snow to the hills overnight.",
    "Knead the dough until it is smooth, then leave it somewhere warm for an hour.",
    "Shares fell.",
    "The committee met for six hours on Tuesday but did not agree on where the new bridge should cross the river.",
    "Her second novel is set in a mining town.",
)


def padded_pool(embeddings: Tensor, mask: Tensor, reduce: str) -> Tensor:
    """For `[texts, tokens, features]` and a boolean `[texts, tokens]`."""
    if reduce == "max":
        return embeddings.masked_fill(~mask[..., None], -torch.inf).amax(1)
    return (embeddings * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


@torch.no_grad()
def compare(model: Any, input_ids: Tensor, attention_mask: Tensor) -> dict[str, tuple[float, float, float]]:
    """For each reduction the largest difference, and the seconds of the padded and the packed form."""
    embeddings = model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
    mask = attention_mask.bool()
    # An encoder with variable-length attention gives its tokens packed like this. Neither layout's making is timed.
    packed = embeddings[mask]
    lengths = mask.sum(1)
    results = {}
    for reduce in ("mean", "max"):
        variants: list[Callable[[], Tensor]] = [
            functools.partial(padded_pool, embeddings, mask, reduce),
            functools.partial(ops.segment_reduce, packed, reduce, lengths=lengths),
        ]
        difference = (variants[0]() - variants[1]()).abs().max().item()
        rounds = [[timeit.timeit(variant, number=1) for variant in variants] for _ in range(15)]
        padded_seconds, packed_seconds = map(statistics.median, zip(*rounds, strict=True))
        results[reduce] = (difference, padded_seconds, packed_seconds)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name on the hub, or a folder"
    )
    parser.add_argument("--texts", type=int, default=128)
    arguments = parser.parse_args()
    choose = random.Random(0)
    texts = [" ".join(choose.choices(SENTENCES, k=choose.choice([1, 1, 2, 3, 5, 9]))) for _ in range(arguments.texts)]
    batch = AutoTokenizer.from_pretrained(arguments.model)(texts, padding=True, truncation=True, return_tensors="pt")
    mask = batch["attention_mask"]
    print(f"{len(texts)} texts, {int(mask.sum()):,} tokens; padding makes them {mask.numel():,}")
    for reduce, (difference, padded, packed) in compare(
        AutoModel.from_pretrained(arguments.model), batch["input_ids"], mask
    ).items():
        print(
            f"{reduce:>4}: padded {padded * 1e3:.2f} ms, packed {packed * 1e3:.2f} ms ({padded / packed:.1f}×), "
            f"largest difference {difference:.1e}"
        )


if __name__ == "__main__":
    main()
