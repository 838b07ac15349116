"""What a small call costs when its length differs from that of the call before, as graph batches and caches do."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import ops

from .case import Case, Contest, Options
from .measure import ATEN

_SHAPES = 1024  # More than any cache of shapes would hold.
_FEATURES = 16


def _contest(
    inputs: Sequence[tuple[Any, ...]], ours: Callable[..., Any], name: str, peer: Callable[..., Any]
) -> Contest:
    """Each implementation goes round the inputs. Its first result, which is checked, is for the first."""
    expected = peer(*inputs[0])
    own_turn, other_turn = (itertools.starmap(each, itertools.cycle(inputs)).__next__ for each in (ours, peer))

    def check(result: Any) -> None:
        torch.testing.assert_close((result.data, result.scale) if isinstance(result, ops.QTensor) else result, expected)

    return Contest(own_turn, {name: other_turn}, check)


def segment_inputs(reduce: str, device: torch.device) -> list[tuple[Tensor, ...]]:
    """`(grad, output, data, lengths)` for 32 to 95 rows in 4 to 19 segments, each pair of sizes once."""
    inputs: list[tuple[Tensor, ...]] = []
    for number in range(_SHAPES):
        rows, segments = 32 + number % 64, 4 + number // 64
        lengths = torch.bincount(torch.arange(rows) * 7 % 97 % segments, minlength=segments).to(device)
        data, grad = torch.randn(rows, _FEATURES, device=device), torch.rand(segments, _FEATURES, device=device)
        inputs.append((grad, torch.segment_reduce(data, reduce, lengths=lengths), data, lengths))
    return inputs


def _segments(stage: str, reduce: str, device: torch.device) -> Contest:
    def call(forward: Callable[..., Tensor], backward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        if stage == "segment_reduce_backward":
            return lambda grad, output, data, lengths: backward(grad, output, data, reduce, lengths=lengths)
        if stage == "segment_reduce":
            return lambda grad, output, data, lengths: forward(data, reduce, lengths=lengths)
        return lambda grad, _, data, lengths: torch.autograd.grad(forward(data, reduce, lengths=lengths), data, grad)[0]

    inputs = segment_inputs(reduce, device)
    for _, _, data, _ in inputs:
        data.requires_grad_(stage == "both, through autograd")
    aten = call(torch.segment_reduce, torch.ops.aten._segment_reduce_backward)
    return _contest(inputs, call(ops.segment_reduce, ops.segment_reduce_backward), ATEN, aten)


def _repeat(device: torch.device) -> Contest:
    """One token of 8 heads, with 64 to 1,087 features."""
    tokens = [torch.randn(1, 8, 1, 64 + number, device=device) for number in range(_SHAPES)]
    inputs = [(ops.quantize(token, block_shape=(1, 1, 1, -1)),) for token in tokens]
    plain = lambda q: (q.data.repeat(1, 4, 1, 1), q.scale.repeat(1, 4, 1, 1))  # noqa: E731
    return _contest(inputs, lambda q: ops.quantized_repeat(q, 1, 4, 1, 1), "repeat of codes and scales", plain)


def cases(options: Options) -> Iterator[Case]:
    table = "Small calls, with a new length each time"
    for stage in ("segment_reduce_backward", "segment_reduce", "both, through autograd"):
        for reduce in ("sum",) if options.quick else ("sum", "mean", "max"):
            op, build = (
                stage if "_" in stage else "segment_reduce",
                functools.partial(_segments, stage, reduce, options.device),
            )
            yield Case(op, table, f"{stage}, {reduce}", build, stage)
    yield Case("quantized_repeat", table, "quantized_repeat, one token", functools.partial(_repeat, options.device))
