"""`ops.compat`'s commonest calls, narrow sums and means, against what torch_scatter runs for them: `scatter_add_`."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import ops

from .case import Case, Contest, Implementation, Options
from .segment_data import skewed_ids

_TABLE = "Scatters by an unsorted index, forward + backward"
_INPUTS = 4  # They take turns, each with another length.
_SIZES = ((800, 32), (800, 400), (20_000, 2_000), (1_000_000, 1_000), (1_000_000, 100_000), (500_000, 500_000))
_FEATURES = (1, 3, 8)
_REPEATED = (200_000, 15_000, 64)

_Input = tuple[Tensor, Tensor, Tensor]


def _input(rows: int, segments: int, features: int, device: torch.device) -> _Input:
    index = skewed_ids(rows, segments).to(device)
    trailing = (features,) if features > 1 else ()
    src = torch.randn(rows, *trailing, device=device, requires_grad=True)
    return src, index, torch.randn(segments, *trailing, device=device)


def _scatter_add(src: Tensor, index: Tensor, segments: int, reduce: str) -> Tensor:
    ids = index if src.ndim == 1 else index[:, None].expand_as(src)
    output = src.new_zeros(segments, *src.shape[1:]).scatter_add_(0, ids, src)
    if reduce == "sum":
        return output
    counts = src.new_zeros(segments).scatter_add_(0, index, src.new_ones(len(index))).clamp_(min=1)
    return output / (counts if src.ndim == 1 else counts[:, None])


def _ours(src: Tensor, index: Tensor, segments: int, reduce: str) -> Tensor:
    return ops.compat.scatter(src, index, 0, dim_size=segments, reduce=reduce)


def _steps(function: Callable[..., Tensor], inputs: list[_Input]) -> Implementation:
    def run() -> list[Tensor]:
        results = []
        for src, index, grad in inputs:
            output = function(src, index, len(grad))
            results += [output, *torch.autograd.grad(output, src, grad)]
        return results

    return run


def _against(peer: Implementation, ours: Implementation, name: str) -> Contest:
    right = peer()

    def check(results: list[Tensor]) -> None:
        for result, expected in zip(results, right, strict=True):
            torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-3 * float(expected.detach().abs().max()))

    return Contest(ours, {name: peer}, check)


def _narrow(options: Options, rows: int, segments: int, features: int, reduce: str) -> Contest:
    if options.quick and rows > 20_000:
        rows //= 10
        segments //= 10
    inputs = [_input(rows + turn, segments + turn, features, options.device) for turn in range(_INPUTS)]
    peer, ours = (_steps(functools.partial(each, reduce=reduce), inputs) for each in (_scatter_add, _ours))
    return _against(peer, ours, "scatter_add_")


def _repeated(options: Options, reduce: str) -> Contest:
    rows, segments, features = _REPEATED
    divisor = 10 if options.quick else 1
    src, index, grad = _input(rows // divisor, segments // divisor, features, options.device)
    ours = functools.partial(_ours, reduce=reduce)
    copies = index[:, None].repeat(1, features)
    return _against(_steps(ours, [(src, index, grad)]), _steps(ours, [(src, copies, grad)]), "ours with the vector")


def cases(options: Options) -> Iterator[Case]:
    for reduce, (rows, segments), features in itertools.product(("sum", "mean"), _SIZES, _FEATURES):
        build = functools.partial(_narrow, options, rows, segments, features, reduce)
        group = "under 1,000 rows" if rows < 1000 else "large"
        yield Case("scatter", _TABLE, f"{reduce}, [{rows:,} x {features}] into {segments:,}", build, group)
    for reduce in ("sum", "max"):
        build = functools.partial(_repeated, options, reduce)
        yield Case("scatter", _TABLE, f"{reduce}, an index that repeats a vector {_REPEATED[2]} times", build)
