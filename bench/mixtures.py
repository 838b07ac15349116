"""The calls that real mixtures of experts make: transformers' blocks, transposed weights, autocast and decoding."""

import copy
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import ops

from .case import Case, Contest, Options, is_gpu, is_installed

HEADLINE = "transformers' experts, forward + backward"
WIDTH = 512
TOKENS = 2048
MODELS = {  # The module, the experts, how many a token takes, and their hidden size over the width, as published.
    "Mixtral-8x7B": ("Mixtral", 8, 2, 3.5),
    "Qwen3-30B-A3B": ("Qwen3Moe", 128, 8, 0.375),
    "OLMoE-1B-7B": ("Olmoe", 64, 8, 0.5),
    "gpt-oss-20b": ("GptOss", 32, 4, 1),
}
SERVED = (64, 1536, 2048)  # Half of a Qwen3-30B-A3B layer's first weight: 100 MB even in 4 bits.
SERVED_K = 8
GRANITE = {"hidden_size": 1024, "intermediate_size": 512, "num_local_experts": 32}  # A layer of Granite 3.1 1B-A400M.
GRANITE_K = 8
LORA_RANK = 16
LORA_ROWS = ((64, "int4"), (256, None), (256, "int8"), (256, "int4"), (2048, "int4"))  # The tokens, and the format.
RUNS = ((32, 64, 1024, 512), (64, 256, 512, 512), (8, 512, 2048, 512), (4, 1024, 2048, 2048))  # Runs, rows, out, in.


def with_gradients(forward: Callable[[], Tensor], inputs: Sequence[Tensor], upstream: Tensor) -> Callable[[], Any]:
    def step() -> tuple[Tensor, ...]:
        result = forward()
        return result.detach(), *torch.autograd.grad(result, inputs, upstream, materialize_grads=True)

    return step


def agrees_with(expected: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], None]:
    """Compares all elements in order, so one stacked weight equals a list of weights."""

    def check(result: Sequence[Tensor]) -> None:
        flat = torch.cat([tensor.flatten() for tensor in result]).split([tensor.numel() for tensor in expected])
        for actual, wanted in zip(flat, expected, strict=True):
            tolerance = max(4 * torch.finfo(actual.dtype).eps, 1e-4) * float(wanted.abs().max())
            torch.testing.assert_close(actual, wanted.flatten(), rtol=0, atol=tolerance, check_dtype=False)

    return check


def _agrees_in_norm(expected: Sequence[Tensor], dtype: torch.dtype) -> Callable[[Sequence[Tensor]], None]:
    """`grouped_mm` rounds after each term of a bias's gradient, and so has outliers in 16 bits."""

    def check(result: Sequence[Tensor]) -> None:
        for actual, wanted in zip(result, expected, strict=True):
            error = float((actual - wanted).norm() / wanted.norm())
            assert error <= max(4 * torch.finfo(dtype).eps, 1e-5), f"a relative error of {error:.2g}"

    return check


def _block(model: str, tokens: int, dtype: torch.dtype, device: torch.device) -> Contest:
    import transformers

    importlib.import_module("ops.adapters.transformers")
    name, count, k, ratio = MODELS[model]
    config = getattr(transformers, f"{name}Config")(hidden_size=WIDTH)
    config.num_local_experts = count
    config.num_experts = count
    config.intermediate_size = int(ratio * WIDTH)
    config.moe_intermediate_size = config.intermediate_size
    source = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    experts = getattr(source, f"{name}Experts")(config).to(device, dtype)
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=WIDTH**-0.5)
    gates, index = torch.randn(tokens, count, device=device).softmax(1).topk(k)
    x, upstream = (torch.randn(tokens, WIDTH, device=device, dtype=dtype) for _ in range(2))
    gates = gates.to(dtype)

    def step(implementation: str, dtype: torch.dtype = dtype) -> Callable[[], Any]:
        module = copy.deepcopy(experts).to(dtype)
        floats = [each.detach().to(dtype).requires_grad_() for each in (x, gates)]
        module.config._experts_implementation = implementation
        inputs = [*floats, *module.parameters()]
        return with_gradients(lambda: module(floats[0], index, floats[1]), inputs, upstream.to(dtype))

    check = _agrees_in_norm(step("grouped_mm", torch.float32)(), dtype)
    # `batched_mm` would copy gigabytes of weights, and the eager backward fills a whole gradient for each expert.
    peers = {each: step(each) for each in ("grouped_mm", "eager")[: 2 if count <= 8 else 1]}
    return Contest(step("fanout"), peers, check)


class _GraniteLayer:
    """Random experts of Granite's sizes, with tokens for them."""

    def __init__(self, tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeConfig, GraniteMoeExperts

        importlib.import_module("ops.adapters.transformers")
        width = GRANITE["hidden_size"]
        self.experts = GraniteMoeExperts(GraniteMoeConfig(**GRANITE)).to(device, dtype)
        for parameter in self.experts.parameters():
            parameter.detach().uniform_(-(width**-0.5), width**-0.5)
        gates, self.index = torch.randn(tokens, GRANITE["num_local_experts"], device=device).softmax(1).topk(GRANITE_K)
        self.gates = gates.to(dtype).requires_grad_()
        self.x = torch.randn(tokens, width, device=device, dtype=dtype, requires_grad=True)
        self.upstream = torch.randn_like(self.x)

    def copy(self, implementation: str) -> Any:
        experts = copy.deepcopy(self.experts)
        experts.config._experts_implementation = implementation
        return experts

    def step(self, experts: torch.nn.Module) -> Callable[[], Any]:
        inputs = [self.x, self.gates, *(parameter for parameter in experts.parameters() if parameter.requires_grad)]
        return with_gradients(lambda: experts(self.x, self.index, self.gates), inputs, self.upstream)

    def saved_over_least(self, experts: torch.nn.Module) -> float:
        """The bytes that autograd keeps beside the weights, over those of the input and the pre-activation."""
        saved: list[Tensor] = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: torch.empty(0)):
            experts(self.x, self.index, self.gates)
        sizes = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in saved}
        weights = {parameter.data_ptr() for parameter in experts.parameters()}
        least = self.x.nbytes + self.index.numel() * 2 * GRANITE["intermediate_size"] * self.x.itemsize
        return sum(size for address, size in sizes.items() if address not in weights) / least


def _lora(tokens: int, format: str | None, device: torch.device) -> Contest:
    """peft gets floats with the values of our codes, and draws the same factors.

    In bfloat16 a step of the peer takes many seconds on a processor without instructions for that.
    """
    import peft

    from ops.adapters.peft import add_lora
    from ops.adapters.transformers import quantize_experts

    def adapted(add: Callable[..., Any], experts: torch.nn.Module) -> Callable[[], Any]:
        torch.manual_seed(0)
        config = peft.LoraConfig(r=LORA_RANK, target_modules=[], target_parameters=names, init_lora_weights=False)
        return layer.step(add(torch.nn.ModuleDict({"experts": experts}), config).experts)

    dtype = torch.bfloat16 if is_gpu(device) else torch.float32
    layer = _GraniteLayer(tokens, dtype, device)
    names = ["gate_up_proj", "down_proj"]
    ours = layer.copy("fanout")
    if format is not None:
        quantize_experts(ours, format)
        for name in names:
            getattr(layer.experts, name).data = ops.dequantize(getattr(ours, f"quantized_{name}").q, dtype)
    peers = {f"peft on {each}": adapted(peft.get_peft_model, layer.copy(each)) for each in ("grouped_mm", "fanout")}
    check = _agrees_in_norm(peers["peft on grouped_mm"](), dtype)
    frozen = layer.step(copy.deepcopy(ours).requires_grad_(False))
    return Contest(adapted(add_lora, ours), peers, check, floor=frozen)


def _recomputation(tokens: int, dtype: torch.dtype, device: torch.device) -> Contest:
    layer = _GraniteLayer(tokens, dtype, device)
    ours = layer.copy("fanout")
    saving = layer.copy("fanout")
    saving.act_fn.register_forward_hook(lambda *_: None)  # An activation with a hook runs only once.
    ratios = [layer.saved_over_least(experts) for experts in (ours, saving)]
    note = "it saves {:.2f}× its input and pre-activation, and the peer {:.2f}×".format(*ratios)
    peer = layer.step(saving)
    return Contest(layer.step(ours), {"ours, saving the activation": peer}, _agrees_in_norm(peer(), dtype), note=note)


@functools.lru_cache(maxsize=1)
def _served_weight(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Drawing it takes longer than most of its rows."""
    generator = torch.Generator(device).manual_seed(1)
    return torch.empty(SERVED, device=device, dtype=dtype).normal_(std=SERVED[2] ** -0.5, generator=generator)


class Serving:
    """Tokens for a weight that is too large for the caches. Each call takes other experts than the last."""

    def __init__(self, tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        count, _, in_features = SERVED
        self.weight = _served_weight(dtype, device)
        self.x = torch.randn(tokens, in_features, device=device, dtype=dtype)
        index = torch.rand(tokens, count, device=device).topk(SERVED_K if tokens > 1 else count).indices
        shifted = [(index + shift) % count for shift in range(0, count, SERVED_K)]
        self._indices = itertools.cycle(shifted if tokens > 1 else index.split(SERVED_K, 1))

    def call(self, function: Callable[..., Tensor], weight: Any) -> Callable[[], tuple[Tensor, Tensor]]:
        return lambda: (index := next(self._indices), function(index, self.x, weight))

    def check(self, result: tuple[Tensor, Tensor], dtype: torch.dtype | None = None) -> None:
        x = self.x[:4].to(dtype)
        weight = self.weight[result[0][:4]].to(dtype)
        agrees_with([torch.einsum("nkoi,ni->nko", weight.float(), x.float())])([result[1][:4]])


def run_by_run(index: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """One of torch's matmuls for each expert that is chosen."""
    if len(x) == 1:
        return torch.stack([F.linear(x, weight[expert]) for expert in index[0].tolist()], 1)
    keys, order = index.flatten().sort()
    experts, lengths = (part.tolist() for part in keys.unique_consecutive(return_counts=True))
    runs = zip(x[order // index.shape[1]].split(lengths), experts, strict=True)
    return torch.cat([F.linear(rows, weight[expert]) for rows, expert in runs])[order.argsort()].unflatten(
        0, index.shape
    )


def _transposed(tokens: int, dtype: torch.dtype, device: torch.device) -> Contest:
    serving = Serving(tokens, dtype, device)
    transposed = serving.weight.mT.contiguous().mT
    peers = {"F.linear": serving.call(run_by_run, transposed)}
    plain = serving.call(ops.switch_linear, serving.weight)
    return Contest(serving.call(ops.switch_linear, transposed), peers, serving.check, floor=plain)


def _autocast(device: torch.device) -> Contest:
    serving = Serving(1, torch.float32, device)
    autocast = torch.autocast(device.type, torch.bfloat16)
    plain, loop = (serving.call(function, serving.weight) for function in (ops.switch_linear, run_by_run))
    check = functools.partial(serving.check, dtype=torch.bfloat16)
    return Contest(autocast(plain), {"F.linear": autocast(loop)}, check, floor=plain)


def _matmuls(count: int, rows: int, outs: int, ins: int, dtype: torch.dtype) -> Contest:
    weight = (torch.randn(count, outs, ins) * ins**-0.5).to(dtype)
    x = torch.randn(count * rows, ins).to(dtype)
    index = torch.arange(count).repeat_interleave(rows)
    runs = list(zip(x.split(rows), weight, strict=True))
    peers = {"torch.mm": lambda: [F.linear(*run) for run in runs]}
    if torch.backends.mkldnn.is_available():  # The op by which Inductor calls it.
        peers["oneDNN"] = lambda: [torch.ops.mkldnn._linear_pointwise(*run, None, "none", [], "") for run in runs]
    check = agrees_with([torch.cat(peers["torch.mm"]())])
    return Contest(lambda: [ops.switch_linear(index, x, weight)], peers, check)


def _lacking_matmul(dtype: torch.dtype, device: torch.device) -> str | None:
    """Without oneDNN's kernels torch takes up to a minute for such a row, and a ratio to that says nothing of ours."""
    if dtype != torch.bfloat16 or device.type != "cpu" or is_gpu(device):
        return None
    is_fast = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return None if is_fast else "a processor on which torch has a fast bfloat16 matmul"


def cases(options: Options) -> Iterator[Case]:
    device = options.device
    partial = functools.partial
    op = "switch_linear"
    dtypes = {"float32": torch.float32, "bfloat16": torch.bfloat16}
    batch = TOKENS * options.scale
    table = f"transformers' experts, width {WIDTH}, {batch} tokens, forward + backward"
    models = MODELS if is_installed("transformers") and not options.quick else ()
    for (name, dtype), model in itertools.product(dtypes.items(), models):
        build = partial(_block, model, batch, dtype, device)
        yield Case(op, table, f"{model}, {name}", build, name, headline=HEADLINE, lacks=_lacking_matmul(dtype, device))

    table = "A layer of Granite that recomputes its activation, forward + backward"
    for tokens, name in ((256, "float32"), (256, "bfloat16"), (2048, "float32")) if models else ():
        yield Case(op, table, f"{name}, {tokens} tokens", partial(_recomputation, tokens, dtypes[name], device))
    table = f"A LoRA step of a layer of Granite, rank {LORA_RANK} (floor: no adapter)"
    for tokens, codes in LORA_ROWS if models and is_installed("peft") else ():
        label = f"{codes or 'float'} experts, {tokens} tokens"
        yield Case("add_lora", table, label, partial(_lora, tokens, codes, device))

    sizes = "top-{} of {} experts, {} × {}".format(SERVED_K, *SERVED)
    if options.quick:
        return
    table = f"Autocast, {sizes} (floor: no autocast)"
    yield Case(op, table, "float32 to bfloat16, 1 token", partial(_autocast, device))
    table = f"Transposed weights, {sizes} (floor: plain weights)"
    for (name, dtype), tokens in itertools.product(dtypes.items(), (1, 8, 64, 256, 2048)):
        label = f"{name}, {tokens} token{'s' * (tokens > 1)}"
        yield Case(op, table, label, partial(_transposed, tokens, dtype, device), lacks=_lacking_matmul(dtype, device))
    table = "switch_linear against libraries of matmuls, rows in order, forward"
    for (name, dtype), (count, rows, outs, ins) in itertools.product(dtypes.items(), () if is_gpu(device) else RUNS):
        label = f"{name}, {count} runs of {rows} rows, {outs} × {ins}"
        build = partial(_matmuls, count, rows, outs, ins, dtype)
        yield Case(op, table, label, build, lacks=_lacking_matmul(dtype, device))
