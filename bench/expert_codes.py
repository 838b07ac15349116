"""Decoding through experts in the formats that are published, against the same in bfloat16."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

import ops

from .case import Case, Contest, Options
from .mixtures import SERVED, SERVED_K, Serving, run_by_run

SCHEMES: dict[str, dict[str, Any]] = {
    "int8 per channel": {"format": "int8", "block_shape": (1, 1, -1)},
    "int4 in groups of 32": {"format": "int4", "block_shape": (1, 1, 32), "scale_dtype": torch.bfloat16},
    "uint4 in groups of 128": {
        "format": "uint4",
        "block_shape": (1, 1, 128),
        "scale_dtype": torch.bfloat16,
        "symmetric": False,
    },
    "MXFP4": {"format": "float4_e2m1fn", "block_shape": (1, 1, 32), "scale_dtype": torch.float8_e8m0fnu},
    "block FP8": {"format": "float8_e4m3fn", "block_shape": (1, 128, 128)},
}
BATCHES = (2, 4, 16, 64)


def _served(tokens: int, scheme: str, device: torch.device) -> Contest:
    serving = Serving(tokens, torch.bfloat16, device)
    q = ops.quantize(serving.weight, **SCHEMES[scheme])
    serving.weight = ops.dequantize(q, torch.bfloat16)
    functions = {"ours in bfloat16": ops.switch_linear, "F.linear in bfloat16": run_by_run}
    peers = {name: serving.call(function, serving.weight) for name, function in functions.items()}
    return Contest(serving.call(ops.switch_linear, q), peers, serving.check)


def cases(options: Options) -> Iterator[Case]:
    table = "Quantized weights, top-{} of {} experts, {} × {}".format(SERVED_K, *SERVED)
    rows = [*itertools.product(SCHEMES, [1]), *itertools.product(["int4 in groups of 32"], BATCHES)]
    for scheme, tokens in [*rows, ("int8 per channel", 64)][: 2 if options.quick else None]:
        name = f"{scheme}, {tokens} token{'s' * (tokens > 1)}"
        yield Case("switch_linear", table, name, functools.partial(_served, tokens, scheme, options.device))
