"""The latency of a small call whose length differs from that of the call before, as in graph batches and decoding."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import ops

from .case import Case, Contest, Options, can_compile
from .measure import ATEN

_TABLE = "Small calls, with a new length each time"
_SHAPES = 1024  # More than any cache of shapes would hold.
_FEATURES = 16
_PER_TOKEN = (1, 1, 1, -1)
_COMPILED_CALLS = 16  # In one compiled function, so that the cost of entering it is a small part.
_SCHEMES: dict[str, dict[str, Any]] = {
    "int8 per token": {"format": "int8", "block_shape": _PER_TOKEN},
    "int8 per tensor": {"format": "int8"},
    "float8 per token": {"format": "float8_e4m3fn", "block_shape": _PER_TOKEN},
    "uint4 per token": {"format": "uint4", "block_shape": _PER_TOKEN},
    "int4 in asymmetric groups of 32": {"format": "int4", "block_shape": (1, 1, 1, 32), "symmetric": False},
}


class Segments(NamedTuple):
    """One batch, with its bounds in each form."""

    data: Tensor
    lengths: Tensor
    indices: Tensor
    route: ops.Route
    grad: Tensor
    output: Tensor


def _contest(
    inputs: Sequence[Any],
    ours: Callable[[Any], Any],
    peer_name: str,
    peer: Callable[[Any], Any],
    check: Callable[[Any], None] | None = None,
) -> Contest:
    """Each implementation cycles through the inputs. Its first result is checked, by default against the peer's."""
    check = check or functools.partial(torch.testing.assert_close, expected=peer(inputs[0]))
    return Contest(_cycling(ours, inputs), {peer_name: _cycling(peer, inputs)}, check)


def _cycling(function: Callable[[Any], Any], inputs: Sequence[Any]) -> Callable[[], Any]:
    """After one warm-up cycle. All inputs but the first are shuffled, so that each sample has the same mix of sizes."""
    order = [inputs[0], *random.Random(0).sample(inputs[1:], len(inputs) - 1)]
    for each in order:
        function(each)
    return map(function, itertools.cycle(order)).__next__


def _unsorted_ids(device: torch.device) -> Iterator[tuple[Tensor, int]]:
    """The ids of 32 to 95 rows, and their 4 to 19 segments. Each pair of sizes comes once."""
    for number in range(_SHAPES):
        segments = 4 + number // 64
        yield torch.arange(32 + number % 64, device=device) * 7 % 97 % segments, segments


def _segment_inputs(reduce: str, device: torch.device) -> list[Segments]:
    inputs = []
    for ids, segments in _unsorted_ids(device):
        indices = ids.sort().values
        lengths = torch.bincount(ids, minlength=segments)
        data = torch.randn(len(ids), _FEATURES, device=device)
        grad = torch.rand(segments, _FEATURES, device=device)
        output = torch.segment_reduce(data, reduce, lengths=lengths)
        inputs.append(Segments(data, lengths, indices, ops.route(indices, segments), grad, output))
    return inputs


def _forward(reduce: str, bounds: str, device: torch.device) -> Contest:
    """ATen always gets lengths, which is the form that it takes."""
    ours: dict[str, Callable[[Segments], Tensor]] = {
        "lengths=": lambda x: ops.segment_reduce(x.data, reduce, lengths=x.lengths),
        "indices=": lambda x: ops.segment_reduce(x.data, reduce, indices=x.indices),
        "route=": lambda x: ops.segment_reduce(x.data, reduce, route=x.route),
        "empty=": lambda x: ops.segment_reduce(x.data, reduce, lengths=x.lengths, empty=0),
    }
    inputs = _segment_inputs(reduce, device)
    return _contest(inputs, ours[bounds], ATEN, lambda x: torch.segment_reduce(x.data, reduce, lengths=x.lengths))


def _backward(reduce: str, device: torch.device) -> Contest:
    def call(backward: Callable[..., Tensor]) -> Callable[[Segments], Tensor]:
        return lambda x: backward(x.grad, x.output, x.data, reduce, lengths=x.lengths)

    aten = torch.ops.aten._segment_reduce_backward
    return _contest(_segment_inputs(reduce, device), call(ops.segment_reduce_backward), ATEN, call(aten))


def _through_autograd(reduce: str, device: torch.device) -> Contest:
    def call(forward: Callable[..., Tensor]) -> Callable[[Segments], Tensor]:
        return lambda x: torch.autograd.grad(forward(x.data, reduce, lengths=x.lengths), x.data, x.grad)[0]

    inputs = _segment_inputs(reduce, device)
    for each in inputs:
        each.data.requires_grad_()
    return _contest(inputs, call(ops.segment_reduce), ATEN, call(torch.segment_reduce))


def _inside_inductor(device: torch.device) -> Contest:
    def call(forward: Callable[..., Tensor]) -> Callable[[tuple[Tensor, Tensor]], list[Tensor]]:
        @torch.compile(dynamic=True, fullgraph=True)
        def reduce_each(stack: Tensor, lengths: Tensor) -> list[Tensor]:
            return [forward(stack[number], "sum", lengths=lengths) for number in range(_COMPILED_CALLS)]

        return lambda x: reduce_each(*x)

    inputs = []
    for ids, segments in _unsorted_ids(device):
        stack = torch.randn(_COMPILED_CALLS, len(ids), _FEATURES, device=device)
        inputs.append((stack, torch.bincount(ids, minlength=segments)))
    torch.compiler.reset()
    return _contest(inputs, call(ops.segment_reduce), ATEN, call(torch.segment_reduce))


def _scatter_sum(device: torch.device) -> Contest:
    def ours(x: tuple[Tensor, Tensor, int]) -> Tensor:
        data, ids, segments = x
        return ops.compat.scatter_sum(data, ids, dim=0, dim_size=segments)

    def scatter_add(x: tuple[Tensor, Tensor, int]) -> Tensor:
        data, ids, segments = x
        return data.new_zeros(segments, _FEATURES).scatter_add_(0, ids[:, None].expand_as(data), data)

    inputs = [(torch.randn(len(ids), _FEATURES, device=device), ids, count) for ids, count in _unsorted_ids(device)]
    return _contest(inputs, ours, "scatter_add_", scatter_add)


def _gather_reduce(device: torch.device) -> Contest:
    def index_add(x: tuple[Tensor, ops.Edges, Tensor, Tensor]) -> Tensor:
        data, _, source, target = x
        return torch.zeros_like(data).index_add_(0, target, data.index_select(0, source))

    inputs = []
    for target, nodes in _unsorted_ids(device):
        source = torch.randint_like(target, nodes)
        data = torch.randn(nodes, _FEATURES, device=device)
        inputs.append((data, ops.Edges(source, target, nodes, nodes), source, target))
    return _contest(inputs, lambda x: ops.gather_reduce(x[0], x[1], "sum"), "index_select and index_add_", index_add)


def _caches(scheme: str, device: torch.device) -> list[ops.QTensor]:
    """1 to 32 tokens of 2 to 9 heads, with 32 to 128 features. Each shape comes once."""
    sizes = itertools.product(range(32, 129, 32), range(2, 10), range(1, 33))
    floats = (torch.randn(1, heads, tokens, features, device=device) for features, heads, tokens in sizes)
    return [ops.quantize(x, **_SCHEMES[scheme]) for x in floats]


def _dequantizes_to(expected: Tensor, like: ops.QTensor) -> Callable[[Any], None]:
    """A peer gives the parts of a `QTensor`, in the scheme of `like`."""

    def check(result: Any) -> None:
        if not isinstance(result, ops.QTensor):
            data, scale, zero_point = result
            result = ops.QTensor.from_packed(
                data, scale, zero_point, format=like.format, block_shape=like.block_shape, shape=expected.shape
            )
        torch.testing.assert_close(ops.dequantize(result), expected, rtol=0, atol=0)

    return check


def _repeat(scheme: str, device: torch.device) -> Contest:
    """The heads are repeated 4 times. The peer copies only the parts that differ between heads."""

    def repeat_codes(q: ops.QTensor) -> tuple[Tensor | None, ...]:
        return q.data.repeat(1, 4, 1, 1), q.scale, q.zero_point

    def repeat_parts(q: ops.QTensor) -> tuple[Tensor | None, ...]:
        zero_point = None if q.zero_point is None else q.zero_point.repeat(1, 4, 1, 1)
        return q.data.repeat(1, 4, 1, 1), q.scale.repeat(1, 4, 1, 1), zero_point

    inputs = _caches(scheme, device)
    peer = repeat_parts if "block_shape" in _SCHEMES[scheme] else repeat_codes
    check = _dequantizes_to(ops.dequantize(inputs[0]).repeat(1, 4, 1, 1), inputs[0])
    return _contest(inputs, lambda q: ops.quantized_repeat(q, 1, 4, 1, 1), "repeat of the parts", peer, check)


def _index_select(device: torch.device) -> Contest:
    """Reorders 4 beams of 1 to 16 tokens, in 1 to 4 heads of 8 to 23 features."""

    def select_parts(q: ops.QTensor) -> tuple[Tensor | None, ...]:
        return q.data.index_select(0, index), q.scale.index_select(0, index), None

    index = torch.tensor([2, 0, 0, 3], device=device)
    sizes = itertools.product(range(8, 24), range(1, 5), range(1, 17))
    floats = (torch.randn(4, heads, tokens, features, device=device) for features, heads, tokens in sizes)
    inputs = [ops.quantize(x, block_shape=_PER_TOKEN) for x in floats]
    check = _dequantizes_to(ops.dequantize(inputs[0])[index], inputs[0])
    peer_name = "index_select of the parts"
    return _contest(inputs, lambda q: ops.quantized_index_select(q, 0, index), peer_name, select_parts, check)


def _quantize_into(device: torch.device) -> Contest:
    """Each call writes a token of 8 heads at another position. The peer writes its floats, and quantizes nothing."""
    token = torch.randn(1, 8, 1, 64, device=device)
    floats = torch.zeros(1, 8, _SHAPES, 64, device=device)
    cache = ops.QTensor.zeros(floats.shape, "int8", block_shape=_PER_TOKEN, device=device)

    def ours(position: int) -> ops.QTensor:
        ops.quantize_into(cache, token, 2, position)
        return cache

    def copy(position: int) -> Tensor:
        floats.narrow(2, position, 1).copy_(token)
        return floats

    def check(result: ops.QTensor | Tensor) -> None:
        written = result if isinstance(result, Tensor) else ops.dequantize(result)
        half_step = float(token.abs().max()) / 253
        torch.testing.assert_close(written, token.expand_as(floats), rtol=0, atol=half_step)

    return _contest(range(_SHAPES), ours, "narrow and copy_", copy, check)


def _attention(device: torch.device) -> Contest:
    """One query of 8 heads over 2, on the first 4 to 12 tokens of a cache. The peer gets them dequantized."""

    def sdpa(x: tuple[Any, ...]) -> Tensor:
        return F.scaled_dot_product_attention(query, x[2], x[3], enable_gqa=True)

    query = torch.randn(1, 8, 1, 64, device=device)
    keys = ops.quantize(torch.randn(1, 2, 12, 64, device=device), block_shape=_PER_TOKEN)
    values = ops.quantize(torch.randn(1, 2, 12, 64, device=device), block_shape=_PER_TOKEN)
    caches = (keys, values, ops.dequantize(keys), ops.dequantize(values))
    inputs = [tuple(cache[:, :, :tokens] for cache in caches) for tokens in range(4, 13)]
    return _contest(inputs, lambda x: ops.quantized_attention(query, x[0], x[1]), "SDPA", sdpa)


def _switch_linear(device: torch.device) -> Contest:
    """One token takes 2 of 8 experts of 32 × 32, and others at each call."""

    def index_and_bmm(index: Tensor) -> Tensor:
        return torch.bmm(weight[index[0]], x.expand(2, -1)[:, :, None]).view(1, 2, -1)

    x = torch.randn(1, 32, device=device)
    weight = torch.randn(8, 32, 32, device=device) / 32
    inputs = [torch.tensor([pair], device=device) for pair in itertools.permutations(range(8), 2)]
    return _contest(inputs, lambda index: ops.switch_linear(index, x, weight), "indexing and bmm", index_and_bmm)


def cases(options: Options) -> Iterator[Case]:
    def case(op: str, name: str, build: Callable[..., Contest], *arguments: str, group: str | None = None) -> Case:
        return Case(op, _TABLE, name, functools.partial(build, *arguments, options.device), group)

    reductions = ("sum",) if options.quick else ("sum", "mean", "max")
    op = "segment_reduce"
    for reduce in reductions:
        yield case(op, f"{op}(lengths=), {reduce}", _forward, reduce, "lengths=", group=op)
    for reduce in reductions:
        yield case(f"{op}_backward", f"{op}_backward, {reduce}", _backward, reduce, group=f"{op}_backward")
    for reduce in reductions:
        yield case(op, f"both, through autograd, {reduce}", _through_autograd, reduce, group="through autograd")
    for bounds in ("indices=", "route=", "empty="):
        yield case(op, f"{op}({bounds}), sum", _forward, "sum", bounds)
    yield case("scatter", "compat.scatter_sum", _scatter_sum)
    yield case("gather_reduce", "gather_reduce, sum", _gather_reduce)
    for scheme in _SCHEMES:
        yield case("quantized_repeat", f"quantized_repeat, {scheme}", _repeat, scheme, group="quantized_repeat")
    yield case("quantized_index_select", "quantized_index_select, int8 per token", _index_select)
    yield case("quantize_into", "quantize_into, one token", _quantize_into)
    yield case("quantized_attention", "quantized_attention, about 8 tokens", _attention)
    yield case("switch_linear", "switch_linear, one token", _switch_linear)
    if can_compile(options.device) and not options.quick:
        yield case(op, f"{_COMPILED_CALLS} segment sums inside Inductor's code", _inside_inductor)
