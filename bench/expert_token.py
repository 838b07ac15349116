"""One token through quantized experts, for the H100 model. Only the chosen experts are there, as it knows no L2."""

import functools
import itertools
from collections.abc import Iterator

import torch

import ops

from .case import Case, Contest, Options
from .expert_codes import SCHEMES
from .mixtures import agrees_with

# The experts that a token takes, and their out and in features.
PROJECTIONS = {"Mixtral's down projection": (2, 4096, 14336), "Qwen3-30B-A3B's up projection": (8, 1536, 2048)}


def _token(shape: tuple[int, int, int], scheme: str, device: torch.device) -> Contest:
    count, out_features, in_features = shape
    q = ops.quantize(torch.randn(shape, device=device), **SCHEMES[scheme])
    x = torch.randn(1, in_features, device=device, dtype=torch.bfloat16)
    index = torch.arange(count, device=device)[None]
    routing = ops.route(index, count)  # A layer sorts once for both of its projections.
    return Contest(
        lambda: [ops.switch_linear(index, x, q, route=routing)],
        {},
        agrees_with([ops.dequantize(q, torch.float32) @ x[0].float()]),
        read_bytes=q.nbytes + x.nbytes,
        written_bytes=count * out_features * x.itemsize,
    )


def cases(options: Options) -> Iterator[Case]:
    for (projection, shape), scheme in itertools.product(PROJECTIONS.items(), SCHEMES):
        table = "One token through {}, top-{}, {} × {}".format(projection, *shape)
        yield Case("switch_linear", table, scheme, functools.partial(_token, shape, scheme, options.device))
