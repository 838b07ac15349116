"""Branch dispatch against the ways in which models do it today."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import ops

from . import expert_codes, mixtures
from .case import Case, Contest, Options, is_gpu
from .mixtures import agrees_with, with_gradients

K = 2
LAYERS = ((8192, 8, 512), (8192, 64, 256), (256, 64, 256))  # Rows, branches, width.
MIXTURES = ((8192, 8, 256, 64), (4096, 8, 256, 512), (256, 64, 128, 128), (4096, 1024, 32, 32))  # And hidden width.
# Tokens, experts, choices, width and hidden width. Liger Kernel publishes its time for this layer on an H100.
PUBLISHED_LAYER = (8192, 128, 8, 2048, 768)
SMALL_LAYER = (64, 8, 2, 128, 64)
_FEW_ROWS = 256

Branches = Sequence[Callable[[Tensor], Tensor]]


def _choices(rows: int, branches: int, device: torch.device, dtype: torch.dtype, k: int = K) -> tuple[Tensor, Tensor]:
    """The index and the gates of a top-k router."""
    gates, index = torch.randn(rows, branches, device=device).softmax(1).topk(k)
    return index, (gates / gates.sum(1, keepdim=True)).to(dtype).requires_grad_()


def _mask_loop(index: Tensor, branches: Branches, x: Tensor, gates: Tensor) -> Tensor:
    out = torch.zeros_like(x)
    for number, branch in enumerate(branches):
        rows, choices = torch.where(index == number)
        out.index_add_(0, rows, branch(x.index_select(0, rows)) * gates[rows, choices, None])
    return out


def _sorted(index: Tensor, count: int, x: Tensor, gates: Tensor, apply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    keys, order = index.flatten().sort(stable=True)
    ends = torch.searchsorted(keys, torch.arange(count, device=x.device), right=True, out_int32=True)
    rows = order // index.size(1)
    results = apply(x.index_select(0, rows), ends)
    return torch.zeros_like(x).index_add_(0, rows, results * gates.flatten()[order, None])


def _sort_and_split(index: Tensor, branches: Branches, x: Tensor, gates: Tensor) -> Tensor:
    def apply(rows: Tensor, ends: Tensor) -> Tensor:
        runs = rows.split(ends.diff(prepend=ends.new_zeros(1)).tolist())
        return torch.cat([branch(run) for branch, run in zip(branches, runs, strict=True)])

    return _sorted(index, len(branches), x, gates, apply)


def _linear(rows: int, count: int, width: int, dtype: torch.dtype, backward: bool, device: torch.device) -> Contest:
    index, gates = _choices(rows, count, device, dtype)
    x, upstream = (torch.randn(rows, width, device=device, dtype=dtype) for _ in range(2))
    weight = (torch.randn(count, width, width, device=device) * width**-0.5).to(dtype).requires_grad_()
    x.requires_grad_()
    weights = [matrix.detach().clone().requires_grad_() for matrix in weight]  # As a ModuleList holds them.
    layers = [functools.partial(F.linear, weight=matrix) for matrix in weights]

    def step(forward: Callable[[], Tensor], parameters: Sequence[Tensor]) -> Callable[[], Any]:
        if backward:
            return with_gradients(forward, [x, gates, *parameters], upstream)
        return torch.no_grad()(lambda: (forward(),))

    def grouped() -> Tensor:
        return _sorted(index, count, x, gates, lambda rows, ends: F.grouped_mm(rows, weight.mT, offs=ends))

    lengths = torch.bincount(index.flatten(), minlength=count).tolist()
    runs, products = (torch.randn(rows * K, width, device=device, dtype=dtype).split(lengths) for _ in range(2))
    totals = torch.zeros_like(weight)

    @torch.no_grad()
    def matmuls_alone() -> None:
        for run, product, matrix, total in zip(runs, products, weights, totals, strict=True):
            torch.mm(run, matrix.T, out=product)
            if backward:
                torch.mm(run.T, product, out=total)
                torch.mm(run, matrix, out=product)

    peers = {
        "mask loop": step(lambda: _mask_loop(index, layers, x, gates), weights),
        "sort and split": step(lambda: _sort_and_split(index, layers, x, gates), weights),
    }
    if not is_gpu(device) or dtype == torch.bfloat16:
        peers["grouped_mm"] = step(grouped, [weight])
    ours = step(lambda: ops.switch_linear(index, x, weight, gates=gates), [weight])
    result = peers["mask loop"]()
    expected = [*result[:3], torch.stack(result[3:])] if backward else result
    return Contest(ours, peers, agrees_with(expected), floor=matmuls_alone)


def _gated_layer(tokens: int, count: int, k: int, width: int, hidden: int, device: torch.device) -> Contest:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=torch.bfloat16).mul_(shape[-1] ** -0.5).requires_grad_()

    def gated(projected: Tensor) -> Tensor:
        gate, values = projected.chunk(2, -1)
        return F.silu(gate) * values

    def ours() -> Tensor:
        routing = ops.route(index, count)
        activations = gated(ops.switch_linear(index, x, up, route=routing))
        return ops.switch_linear(index, activations, down, gates=gates, route=routing)

    def grouped(rows: Tensor, ends: Tensor) -> Tensor:
        return F.grouped_mm(gated(F.grouped_mm(rows, up.mT, offs=ends)), down.mT, offs=ends)

    index, gates = _choices(tokens, count, device, torch.bfloat16, k)
    x = normal(tokens, width)
    up = normal(count, 2 * hidden, width)
    down = normal(count, width, hidden)
    step = functools.partial(with_gradients, inputs=[x, gates, up, down], upstream=normal(tokens, width).detach())
    peer = step(lambda: _sorted(index, count, x, gates, grouped))
    return Contest(step(ours), {"grouped_mm": peer}, agrees_with(peer()))


def _rows(rows: int, count: int, width: int, hidden: int, device: torch.device) -> Contest:
    index, gates = _choices(rows, count, device, torch.float32)
    x = torch.randn(rows, width, device=device, requires_grad=True)
    upstream = torch.randn(rows, width, device=device)
    nn = torch.nn
    experts = nn.ModuleList(
        nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)) for _ in range(count)
    ).to(device)
    step = functools.partial(with_gradients, inputs=[x, gates, *experts.parameters()], upstream=upstream)
    peers = {
        "mask loop": step(lambda: _mask_loop(index, list(experts), x, gates)),
        "sort and split": step(lambda: _sort_and_split(index, list(experts), x, gates)),
    }
    ours = step(lambda: ops.switch_rows(index, experts, (x,), gates=gates))
    return Contest(ours, peers, agrees_with(peers["mask loop"]()))


def _route(rows: int, count: int, device: torch.device) -> Contest:
    index = torch.randint(count, (rows,), device=device)

    def by_sorting() -> tuple[Tensor, ...]:
        keys, order = index.sort(stable=True)
        inverse = torch.empty_like(order).scatter_(0, order, torch.arange(rows, device=device))
        return order, inverse, torch.searchsorted(keys, torch.arange(count + 1, device=device))

    expected = by_sorting()
    return Contest(
        lambda: ops.route(index, count),
        {"torch.sort": by_sorting},
        lambda result: torch.testing.assert_close(tuple(result), expected),
        read_bytes=index.nbytes,
        written_bytes=2 * index.nbytes,
    )


def cases(options: Options) -> Iterator[Case]:
    device = options.device
    partial = functools.partial
    dtype = torch.bfloat16 if is_gpu(device) else torch.float32
    other = torch.float32 if is_gpu(device) else torch.bfloat16

    def scaled(rows: int) -> int:
        return rows * options.scale if rows > _FEW_ROWS else rows

    def linear(table: str, sizes: tuple[int, int, int], dtype: torch.dtype, backward: bool, **marks: Any) -> Case:
        rows, count, width = sizes
        label = f"{scaled(rows)} rows, {count} branches, width {width}, {str(dtype).removeprefix('torch.')}"
        build = partial(_linear, scaled(rows), count, width, dtype, backward, device)
        return Case("switch_linear", table, label, build, **marks)

    table = "switch_linear, top-2, forward + backward (floor: torch's matmuls alone)"
    for sizes in LAYERS:
        headline = "switch_linear, forward + backward"
        yield linear(table, sizes, dtype, True, headline=headline, is_first_look=sizes == LAYERS[1])
    if not options.quick:
        yield linear(table, LAYERS[0] if is_gpu(device) else (256, 8, 256), other, True)
        table = "switch_linear, top-2, forward (floor: torch's matmuls alone)"
        for sizes in (LAYERS[0], (1024, 8, 2048), (4, 16, 1024)):
            yield linear(table, sizes, dtype, False)

    if is_gpu(device):
        tokens, count, k, width, hidden = SMALL_LAYER if options.quick else PUBLISHED_LAYER
        table = f"A layer of gated experts, top-{k} of {count}, {width} × {hidden}, bfloat16"
        build = partial(_gated_layer, tokens, count, k, width, hidden, device)
        yield Case("switch_linear", table, f"{tokens} tokens, forward + backward", build, headline=table)

    table = "switch_rows, top-2 MLPs, forward + backward"
    for rows, count, width, hidden in MIXTURES[: 1 if options.quick else None]:
        name = f"{scaled(rows)} rows, {count} branches, width {width}, hidden {hidden}"
        yield Case("switch_rows", table, name, partial(_rows, scaled(rows), count, width, hidden, device))

    for rows, count in ((16384, 8), (16384, 1024), (1 << 22, 64))[: 1 if options.quick else 3]:
        yield Case("route", "route", f"{rows} rows, {count} branches", partial(_route, rows, count, device))
    yield from mixtures.cases(options)
    yield from expert_codes.cases(options)
