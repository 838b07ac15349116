"""Host time on the CUDA path, with no GPU: Triton's real launcher runs over the stand-in driver.

Results are checked first, on the CPU back end. While the calls are timed, no kernel of ours runs, and torch's own ops
run on tiny CPU tensors. So neither side pays for the driver, and both pay a little for arithmetic.
"""

import copy
import dataclasses
import functools
import importlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from tests.support.driver import Device, stand_in

from .case import Case, Contest, Implementation, Options, not_installed

_TABLE = "Host time on the CUDA path, over the stand-in driver"
_TARGET = "cuda:90"
_WIDTH = 64
_PROMPT_TOKENS = 8
_DECODED_TOKENS = 64  # After so many the cache is cropped, so that a peer's arithmetic stays small.
_EXPERTS = 8
_TOP_K = 2
_NODES = 32
_EDGES = 96
# The stand-in turns `new_empty` into `new_zeros`.
_ALLOCATIONS = {f"aten::{name}" for name in ("empty", "empty_like", "empty_strided", "new_empty", "new_zeros")}


def _contest(ours: Implementation, peers: Mapping[str, Implementation], expected: Any, tolerance: float) -> Contest:
    check = functools.partial(torch.testing.assert_close, expected=expected, rtol=0, atol=tolerance)
    return Contest(ours, peers, check, timed_under=functools.partial(stand_in, _TARGET, counts_syncs=False))


def _llama_token() -> Contest:
    from transformers import AutoModel, DynamicCache, LlamaConfig

    from ops.adapters.transformers import QuantizedCache

    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    config = LlamaConfig(vocab_size=16, hidden_size=_WIDTH, intermediate_size=_WIDTH, num_hidden_layers=1, **heads)
    model = AutoModel.from_config(config).eval().requires_grad_(False)
    prompt = torch.randn(1, _PROMPT_TOKENS, _WIDTH)
    token = torch.randn(1, 1, _WIDTH)
    rotation = model.rotary_emb(token, torch.tensor([[_PROMPT_TOKENS]]))

    def decoder(attention: str, cache_type: Callable[..., Any]) -> Implementation:
        own = copy.deepcopy(model)
        own.set_attn_implementation(attention)
        cache = cache_type(config=own.config)
        own(inputs_embeds=prompt, cache=cache)
        layer = own.layers[0]
        counts = itertools.cycle(range(1, _DECODED_TOKENS + 1))

        def step() -> Tensor:
            with torch.no_grad():
                result = layer(token, position_embeddings=rotation, cache=cache)
            if next(counts) == _DECODED_TOKENS:
                cache.crop(-_DECODED_TOKENS)
            return result

        return step

    expected = decoder("sdpa", DynamicCache)()
    tolerance = 0.02 * float((expected - token).abs().max())  # Of what the layer adds to the residual.
    peers = {"DynamicCache and SDPA": decoder("sdpa", DynamicCache)}
    return _contest(decoder("fanout", QuantizedCache), peers, expected, tolerance)


def _experts(tokens: int, peer: str) -> Contest:
    """One token is decoded. More tokens are a training step."""
    from transformers import MixtralConfig
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    importlib.import_module("ops.adapters.transformers")
    experts = MixtralExperts(MixtralConfig(hidden_size=_WIDTH, intermediate_size=32, num_local_experts=_EXPERTS))
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=_WIDTH**-0.5)
    gates, index = torch.randn(tokens, _EXPERTS).softmax(1).topk(_TOP_K)
    x = torch.randn(tokens, _WIDTH)
    grad = torch.randn(tokens, _WIDTH)

    def step(implementation: str) -> Implementation:
        module = copy.deepcopy(experts)
        module.config._experts_implementation = implementation
        if tokens == 1:
            return functools.partial(module.requires_grad_(False), x, index, gates)
        leaves = [x.requires_grad_(), gates.requires_grad_(), *module.parameters()]
        return lambda: torch.autograd.grad(module(x, index, gates), leaves, grad)

    return _contest(step("fanout"), {peer: step(peer)}, step("eager")(), 1e-4)


def _gat_step(is_new_graph: bool) -> Contest:
    from torch_geometric.nn import GAT

    from ops.adapters.pyg import accelerate

    theirs = GAT(16, 16, 2, heads=2)
    ours = accelerate(copy.deepcopy(theirs))
    x = torch.randn(_NODES, 16)
    grad = torch.randn(_NODES, 16)
    known = torch.randint(_NODES, (2, _EDGES))

    def step(model: Any, edge_index: Tensor | None = None) -> tuple[Tensor, ...]:
        if edge_index is None:
            edge_index = known.clone() if is_new_graph else known
        return torch.autograd.grad(model(x, edge_index), [*model.parameters()], grad)

    contest = _contest(functools.partial(step, ours), {"PyG": functools.partial(step, theirs)}, step(theirs), 1e-4)
    if not is_new_graph:
        return contest
    with contest.timed_under() as device:
        step(ours, known)
        on_known = _count_work(functools.partial(step, ours, known), device)
        sorting = _count_work(functools.partial(step, ours, known.clone()), device) - on_known
    note = (
        f"sorting the graph takes {sorting['ops'] + sorting['allocations']} torch ops, "
        f"of which {sorting['allocations']} only allocate, and {sorting['launches']} launches of ours"
    )
    return dataclasses.replace(contest, note=note)


def _count_work(run: Implementation, device: Device) -> Counter[str]:
    """Our launches, and the ATen ops that no other ATen op calls. Views count as ops."""
    launches = device.launches
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        run()
    counts = Counter(launches=device.launches - launches)
    for event in profiler.events():
        if event.name.startswith("aten::") and not _is_inside_aten(event.cpu_parent):
            counts["allocations" if event.name in _ALLOCATIONS else "ops"] += 1
    return counts


def _is_inside_aten(event: Any) -> bool:
    return event is not None and (event.name.startswith("aten::") or _is_inside_aten(event.cpu_parent))


def cases(options: Options) -> Iterator[Case]:
    rows: list[tuple[str, str, str, Callable[[], Contest]]] = [
        ("transformers", "QuantizedCache", "a token through a Llama layer", _llama_token),
        ("transformers", "switch_linear", "a token through experts", functools.partial(_experts, 1, "grouped_mm")),
        ("transformers", "switch_linear", "the same, against batched_mm", functools.partial(_experts, 1, "batched_mm")),
        ("transformers", "switch_linear", "experts, forward + backward", functools.partial(_experts, 16, "grouped_mm")),
        ("torch_geometric", "accelerate", "a GAT's step on a known graph", functools.partial(_gat_step, False)),
        ("torch_geometric", "accelerate", "a GAT's step on a new graph", functools.partial(_gat_step, True)),
    ]
    missing = not_installed("transformers", "torch_geometric")
    for package, op, name, build in rows:
        if package not in missing:
            yield Case(op, _TABLE, name, build, missing=missing)
