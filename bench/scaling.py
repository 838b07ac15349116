"""One call on ten copies of a benchmark's input, against ten calls on one copy: in time and in peak memory."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

import ops

from . import graphs, heap, quantized, segment_data
from .case import Case, Contest, Implementation, Options, lacking_memory

_COPIES = 10
_GIGABYTES = 10
_TABLE = "Ten times the size, against ten calls"

Maker = Callable[[int, torch.device], Implementation]
"""Gives the call on so many copies of an input. Its result has the copies along its first dimension."""


def _copied(tensor: Tensor, copies: int) -> Tensor:
    return torch.cat([tensor] * copies)


def _input_gradient(forward: Callable[[Tensor], Tensor], data: Tensor) -> Implementation:
    """The forward and the backward, with the result as its own gradient."""

    def step() -> Tensor:
        result = forward(data)
        return torch.autograd.grad(result, data, result.detach())[0]

    data.requires_grad_()
    return step


def _segments(
    shape: segment_data.Shape, op: Callable[..., Tensor], copies: int, device: torch.device
) -> Implementation:
    data, lengths = (_copied(tensor, copies) for tensor in shape.make(device))
    return _input_gradient(functools.partial(op, lengths=lengths), data)


def _cache(op: Callable[[ops.QTensor], Tensor], copies: int, device: torch.device) -> Implementation:
    q = quantized.Input("int4", quantized.CACHE, quantized.PER_GROUP).make(device)
    return functools.partial(op, ops.quantized_cat([q] * copies, 0))


def _mixture(is_fused: bool, copies: int, device: torch.device) -> Implementation:
    gates, index = (_copied(tensor, copies) for tensor in torch.rand(8192, 64, device=device).topk(2))
    x = _copied(torch.randn(8192, 256, device=device), copies)
    weight = torch.randn(64, 256, 256, device=device) / 16
    if is_fused:
        return _input_gradient(lambda x: ops.switch_linear(index, x, weight.requires_grad_(), gates=gates), x)
    branches = [functools.partial(torch.mm, mat2=matrix) for matrix in weight]
    return _input_gradient(lambda x: ops.switch_rows(index, branches, (x,), gates=gates), x)


def _graph(reduce: str, copies: int, device: torch.device) -> Implementation:
    graph = graphs.Graph(Options(device, False, None, 1))
    ends = torch.cat([graph.edge_index + copy * graph.nodes for copy in range(copies)], 1)
    edges = ops.Edges(ends[0], ends[1], copies * graph.nodes, copies * graph.nodes)
    data, weights = (_copied(graph.normal(*shape), copies) for shape in ((graph.nodes, 64), (graph.edges,)))
    if reduce == "sum":  # A hub's sum is cut at other rows in each copy, and integers add up alike in any order.
        data = data.round()
        weights = weights.round()
    return _input_gradient(functools.partial(ops.gather_reduce, edges=edges, reduce=reduce, weights=weights), data)


def _attention(copies: int, device: torch.device) -> Implementation:
    query, tokens = (torch.randn(2, heads, count, 128, device=device) for heads, count in ((32, 1), (8, 8192)))
    keys, values = (ops.quantize(_copied(tokens, copies), block_shape=(1, 1, 1, -1)) for _ in range(2))
    return functools.partial(ops.quantized_attention, _copied(query, copies), keys, values)


def _reduction(shape: segment_data.Shape, reduce: str) -> Maker:
    return functools.partial(_segments, shape, functools.partial(ops.segment_reduce, reduce=reduce))


_HEADS = segment_data.Shape("8 heads", segment_data.GRAPH.lengths, 8)
_MAKERS: dict[str, Maker] = {
    "segment_reduce, graph max, forward + backward": _reduction(segment_data.GRAPH, "max"),
    "segment_reduce, giant mean, forward + backward": _reduction(segment_data.GIANT, "mean"),
    "segment_reduce, scalar sum, forward + backward": _reduction(segment_data.SCALAR, "sum"),
    "segment_softmax, 8 heads, forward + backward": functools.partial(_segments, _HEADS, ops.segment_softmax),
    "gather_reduce, weighted sum, forward + backward": functools.partial(_graph, "sum"),
    "gather_reduce, weighted max, forward + backward": functools.partial(_graph, "max"),
    "quantized_attention, int8": _attention,
    "quantized_repeat, int4": functools.partial(_cache, lambda q: ops.quantized_repeat(q, 1, 4, 1, 1).data),
    "dequantize_repeat, int4": functools.partial(_cache, lambda q: ops.dequantize_repeat(q, 1, 2, 1, 1)),
    "switch_linear, forward + backward": functools.partial(_mixture, True),
    "switch_rows, forward + backward": functools.partial(_mixture, False),
}


def _peak_bytes(call: Implementation, device: torch.device) -> int | None:
    """The most memory that a call adds to the process's, where the system tells."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    reset = Path("/proc/self/clear_refs")
    if device.type != "cpu" or not reset.exists() or not heap.release():  # Freed memory would still count as in use.
        return None
    reset.write_text("5")
    before = heap.resident("VmHWM")
    call()
    return heap.resident("VmHWM") - before


def _contest(make: Maker, device: torch.device) -> Contest:
    def seeded(copies: int) -> Implementation:
        torch.manual_seed(0)
        return make(copies, device)

    small = seeded(1)
    large = seeded(_COPIES)
    expected = small()

    def ten_calls() -> list[Tensor]:
        return [small() for _ in range(_COPIES)]

    def check(result: Tensor | list[Tensor]) -> None:
        for copy in result.unflatten(0, (_COPIES, -1)) if isinstance(result, Tensor) else result:
            torch.testing.assert_close(copy, expected, rtol=1e-3, atol=1e-4)

    one = _peak_bytes(small, device)
    ten = _peak_bytes(large, device)
    note = f"peak memory {ten / 1e6:,.0f} MB, {ten / one:.1f} times that of one copy" if one and ten else ""
    return Contest(large, {"ten calls": ten_calls}, check, note=note)


def cases(options: Options) -> Iterator[Case]:
    for name, make in _MAKERS.items():
        build = functools.partial(_contest, make, options.device)
        yield Case(name.partition(",")[0], _TABLE, name, build, lacks=lacking_memory(_GIGABYTES, options.device))
