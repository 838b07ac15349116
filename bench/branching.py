"""`switch` against PyTorch's own op in eager mode, and compiled with more and more branches."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import ops

from .case import Case, Contest, Options

_THEIRS = getattr(torch._higher_order_ops, "switch", None)  # From torch 2.14 on.


def _eager(backward: bool, device: torch.device) -> Contest:
    index = torch.tensor(1, device=device)
    x = torch.randn(8, 8, device=device, requires_grad=backward)
    branches = (torch.sin, torch.cos, torch.exp)

    def step(switch: Callable[..., Tensor]) -> Callable[[], Tensor]:
        if backward:
            return lambda: torch.autograd.grad(switch(index, branches, (x,)).sum(), x)[0]
        return lambda: switch(index, branches, (x,))

    plain = step(lambda index, branches, operands: branches[1](*operands))
    peers = {} if _THEIRS is None else {"torch's switch": step(_THEIRS)}
    return Contest(
        step(ops.switch), peers, functools.partial(torch.testing.assert_close, expected=plain()), floor=plain
    )


def _compiled(count: int, backward: bool, device: torch.device) -> Contest:
    """The floor is the chosen branch, compiled by itself."""
    torch.compiler.reset()
    nn = torch.nn
    branches = nn.ModuleList(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(count)).to(device)
    index = torch.tensor(count - 1, device=device)
    x = torch.randn(512, 256, device=device)

    def step(forward: Callable[[], Tensor]) -> Callable[[], Any]:
        if backward:
            return lambda: torch.autograd.grad(forward().sum(), list(branches[-1].parameters()))
        return torch.no_grad()(forward)

    ours = step(torch.compile(lambda: ops.switch(index, branches, (x,)), fullgraph=True))
    start = time.perf_counter()
    ours()
    note = f"the first call, which compiles, took {time.perf_counter() - start:.1f} s"
    check = functools.partial(
        torch.testing.assert_close, expected=step(lambda: branches[-1](x))(), rtol=1e-3, atol=1e-3
    )
    return Contest(ours, {}, check, floor=step(torch.compile(lambda: branches[-1](x), fullgraph=True)), note=note)


def cases(options: Options) -> Iterator[Case]:
    missing = ("torch's switch",) if _THEIRS is None else ()
    passes = {"forward": False, "forward + backward": True}
    for name, backward in passes.items():
        build = functools.partial(_eager, backward, options.device)
        yield Case("switch", "switch, eager (floor: a plain call)", name, build, missing=missing)
    for name, backward in () if options.quick else passes.items():
        for count in (2, 8) if backward else (2, 8, 32):  # Compiling takes most of the time.
            build = functools.partial(_compiled, count, backward, options.device)
            yield Case(
                "switch", "switch, compiled (floor: the chosen branch alone)", f"{count} branches, {name}", build
            )
