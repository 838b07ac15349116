"""Public calls that reach every op of the second release, and the script that stored them in `v2/`.

With a checkout of that release first on `PYTHONPATH`, `python tests/released/v2_calls.py` writes the files again.
"""

import io
import lzma
import os
import zipfile
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import ops

FOLDER = Path(__file__).parent / "v2"
SIZES = (5, 7)  # Programs were made with the first, and results are stored for both.
STATIC = ("quantized-step",)  # The other programs have dynamic sizes.


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def segment_inputs(size):
    lengths = torch.tensor([4, 0, 1, 2, 3, 1, 3][:size])
    ids = torch.arange(2 * size) * 3 % (size + 1) - 1
    rounded = normal(2 * size, 3).mul(2).round().div(2) + 0.25  # It has ties, and no zero.
    return rounded, normal(size, 3), lengths, torch.repeat_interleave(lengths), ids


def segments(data, values, lengths, indices, ids):
    size = lengths.shape[0]
    offsets = torch.cat([lengths[1:2], lengths.cumsum(0)])
    results = {}
    for form, bounds in {"lengths": {"lengths": lengths}, "route": {"route": ops.route(ids, size)}}.items():
        for reduce in ("sum", "mean", "max", "prod"):
            results[f"{reduce}, {form}"] = ops.segment_reduce(data, reduce, **bounds, initial=0.5)
        results[f"min without a gradient, {form}"] = ops.segment_reduce(data.detach(), "min", **bounds, empty=2)
        results[f"expand, {form}"] = ops.segment_expand(values, **bounds, size=data.shape[0])
        results[f"softmax, {form}"] = ops.segment_softmax(data, **bounds)
        results[f"log_softmax, {form}"] = ops.segment_log_softmax(data, **bounds)
        results[f"logsumexp, {form}"] = ops.segment_logsumexp(data, **bounds).clamp(min=-9)
    output = ops.segment_reduce(data.detach(), "max", offsets=offsets)
    return results | {
        "indices": ops.segment_reduce(data, "mean", indices=indices, num_segments=size),
        "batched": ops.segment_reduce(data.T, "sum", lengths=lengths.expand(3, -1), axis=1, unsafe=True),
        "backward": ops.segment_reduce_backward(values, output, data, "max", offsets=offsets),
        "segment_min_csr": ops.compat.segment_min_csr(data, offsets),
        "scatter_max": ops.compat.scatter_max(data, ids + 1, 0, dim_size=size + 1),
    }


def graph_inputs(size):
    source = torch.arange(2 * size) * 3 % (size + 1) - 1
    target = torch.arange(2 * size) * 2 % (size - 1)
    return normal(size, 2, 2), normal(2 * size), normal(2 * size, 2), source, target


def graphs(data, weights, by_head, source, target):
    size = data.shape[0]
    edges = ops.Edges(source, target, size, size)
    bags = ops.Edges.from_offsets(target, torch.arange(size + 1) * 2, size)
    return {
        "sum": ops.gather_reduce(data, edges, "sum", weights=weights),
        "mean by head": ops.gather_reduce(data, edges, "mean", weights=by_head),
        "max": ops.gather_reduce(data, edges, "max", weights=weights, empty=1),
        "min of bags": ops.gather_reduce(data, bags, "min"),
        "min without a gradient": ops.gather_reduce(data.detach(), bags, "min"),
        "edge_dot": ops.edge_dot(data, data.flip(0), edges),
        "softmax over edges": ops.segment_softmax(by_head, route=edges.by_target),
    }


def quantized_inputs(size):
    codes = (normal(size, 7) * 3).clamp(-8, 7).to(torch.int8)
    return normal(size, 8), codes, normal(size, 2).abs() + 0.5, normal(size, 2) / 2, torch.arange(size) * 2 % 3


def quantized(x, codes, scale, zero_point, counts):
    q = ops.QTensor.from_codes(codes, scale, zero_point, format="int4", block_shape=(1, 4))
    wide = ops.QTensor.from_packed(codes, scale, format="int8", block_shape=(1, 4), shape=codes.shape)
    repeats = counts.clamp(min=2)
    total = 2 * counts.shape[0]
    copies = {
        "quantize": ops.quantize(x, "uint4", block_shape=(1, 4), symmetric=False),
        "quantize, float16 scales": ops.quantize(x, "float8_e4m3fn", block_shape=(1, -1), scale_dtype=torch.float16),
        "repeat": ops.quantized_repeat(q, 2, 2),
        "repeat of int8": ops.quantized_repeat(wide, 2, 1, 1),
        "interleave": ops.quantized_repeat_interleave(q, 2, 1),
        "interleave by counts": ops.quantized_repeat_interleave(q, repeats, 0, output_size=total),
        "select rows": ops.quantized_index_select(wide, 0, counts),
        "select columns": ops.quantized_index_select(q, 1, counts),
        "cat": ops.quantized_cat([q, q.clone()], 1),
        "unfold": ops.quantized_unfold(q, 1, 3, 2),
        "narrow": q.narrow(1, 1, 4),
    }
    return {name: ops.dequantize(copy) for name, copy in copies.items()} | {
        "codes": q.codes(),
        "dequantize_repeat": ops.dequantize_repeat(q, 1, 2, dtype=torch.float64),
        "dequantize_repeat_interleave": ops.dequantize_repeat_interleave(q, 3, 0),
        "the same by counts": ops.dequantize_repeat_interleave(wide, repeats, 0, output_size=total),
    }


def attention_inputs(size):
    codes = (normal(2, size, 16) * 3).clamp(-8, 7).to(torch.int8)
    return normal(1, 4, 2, 16), codes, normal(2, size, 1).abs() / 8, normal(2, size), torch.tensor([size - 1])


def attention(query, codes, scale, mask, lengths):
    scheme = {"block_shape": (1, 1, 1, -1)}
    keys = ops.QTensor.from_codes(codes[None], scale[None], format="int8", **scheme)
    values = ops.QTensor.from_codes(codes[None], scale[None], scale[None] * 4, format="int4", **scheme)
    return {
        "causal": ops.quantized_attention(query, keys, values, causal=True, lengths=lengths),
        "masked": ops.quantized_attention(query, values, keys, mask, scale=0.5),
    }


def cache_writes(query, codes, scale, mask, lengths):
    """`torch.jit.trace` refuses these."""
    cache = ops.quantize(codes[None] * scale, "int4", block_shape=(1, 1, 1, 8), symmetric=False)
    ops.quantize_into(cache, query[:, :2].detach(), 2, 1)
    ops.quantize_into(cache, query[:, 2:, :1].detach(), 2, lengths[0])
    return {"quantize_into": ops.dequantize(cache[:, :, 1:])}


def expert_inputs(size):
    index = torch.arange(2 * size).view(size, 2) * 3 % 4 - 1
    codes = (normal(3, 4, 6) * 3).clamp(-8, 7).to(torch.int8)
    return index, normal(size, 6), normal(3, 4, 6), normal(3, 4), normal(size, 2), codes, normal(3, 4, 2)


def experts(index, x, weight, bias, gates, codes, scale):
    route = ops.route(index, 3)
    q = ops.QTensor.from_codes(codes, scale.abs() / 8, scale, format="int4", block_shape=(1, 1, 4))
    return {
        "gated": ops.switch_linear(index, x, weight, bias, gates=gates),
        "each choice": ops.switch_linear(index, x, weight),
        "routed": ops.switch_linear(index, x, weight, bias, gates=gates, route=route),
        "quantized": ops.switch_linear(index, x, q, bias, gates=gates),
        "quantized and routed": ops.switch_linear(index, x, q, route=route),
    }


def branches(index, x, weight, bias, gates, codes, scale):
    """`torch.jit.trace` refuses these."""
    functions = [torch.neg, torch.sin, torch.square]
    return {
        "gated rows": ops.switch_rows(index, functions, (x,), gates=gates),
        "rows": ops.switch_rows(index[:, 0], functions, (x,)),
    }


def traced_only(data, values, lengths, indices, ids):
    """The other functions that a trace holds by name."""
    size = lengths.shape[0]
    offsets = torch.cat([lengths[1:2], lengths.cumsum(0)])
    results = {
        "segment_csr": ops.compat.segment_csr(data, offsets, reduce="max"),
        "segment_coo": ops.compat.segment_coo(data, indices, reduce="mean"),
        "gather_csr": ops.compat.gather_csr(values, offsets),
        "gather_coo": ops.compat.gather_coo(values, indices),
        "scatter": ops.compat.scatter(data, ids + 1, 0, reduce="min"),
        "scatter into out": ops.compat.scatter_sum(data, ids.clamp(min=0), 0, out=values.clone()),
    }
    for reduce in ("sum", "mean", "min", "max"):
        results[f"{reduce} csr"] = getattr(ops.compat, f"segment_{reduce}_csr")(data, offsets)
        results[f"{reduce} coo"] = getattr(ops.compat, f"segment_{reduce}_coo")(data, indices, dim_size=size)
    for reduce in ("sum", "mul", "mean", "min", "max", "std", "logsumexp", "softmax", "log_softmax"):
        results[f"scatter {reduce}"] = getattr(ops.compat, f"scatter_{reduce}")(data, ids + 1, 0, dim_size=size + 1)
    native = torch.quantize_per_tensor(values.detach(), 0.125, 3, torch.qint8)
    q = ops.QTensor.from_torch(ops.quantized_repeat(native, 2, 1))
    return results | {"native": q.to_torch().dequantize(), "empty": ops.empty_quantized((2, 3), q).scale}


EXPORTED = {
    "segments": (segment_inputs, [segments]),
    "graphs": (graph_inputs, [graphs]),
    "quantized": (quantized_inputs, [quantized]),
    "attention": (attention_inputs, [attention, cache_writes]),
    "experts": (expert_inputs, [experts, branches]),
}
TRACED = {
    "segments": (segment_inputs, [segments, traced_only]),
    "graphs": (graph_inputs, [graphs]),
    "quantized": (quantized_inputs, [quantized]),
    "attention": (attention_inputs, [attention]),
    "experts": (expert_inputs, [experts]),
}


class Calls(torch.nn.Module):
    """Gives a flat dict of tensors."""

    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, *inputs):
        results = {}
        for function in self.functions:
            for name, result in function(*inputs).items():
                parts = result if isinstance(result, tuple) else (result,)
                results |= {f"{name} [{position}]": part for position, part in enumerate(parts)}
        return results


def trainable(inputs):
    return tuple(each.detach().requires_grad_(each.is_floating_point()) for each in inputs)


def with_gradients(program, inputs, one_by_one=True):
    """The results, and the gradients of each, or of all together, for the inputs that need them."""
    results = program(*inputs)
    leaves = {position: each for position, each in enumerate(inputs) if each.requires_grad}
    differentiable = {name: [result] for name, result in results.items() if result.requires_grad}
    groups = differentiable if one_by_one else {"all": [results[name] for name in differentiable]}
    gradients = {}
    for name, outputs in groups.items():
        upstream = [output.detach().cos() for output in outputs]
        grads = torch.autograd.grad(
            outputs, list(leaves.values()), upstream, retain_graph=one_by_one, allow_unused=True
        )
        named = {f"{name}: gradient {position}": grad for position, grad in zip(leaves, grads, strict=True)}
        gradients |= {key: grad for key, grad in named.items() if grad is not None}
    return {name: value.detach() for name, value in (results | gradients).items()}


def opened(name):
    """The files are compressed, to a twentieth of their size."""
    return io.BytesIO(lzma.decompress((FOLDER / f"{name}.xz").read_bytes()))


# Writing the files


def _store(name, save, value):
    """Without what names the paths of the machine that wrote it."""
    saved = io.BytesIO()
    save(value, saved)
    stripped = io.BytesIO()
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(stripped, "w") as target:
        for member in source.namelist():
            if not member.endswith(".debug_pkl"):
                target.writestr(member, source.read(member))
    (FOLDER / f"{name}.xz").write_bytes(lzma.compress(stripped.getvalue()))


def _export(name, module, make_inputs, inputs):
    shapes = torch.export.ShapesCollection()
    for small, large, given in zip(*map(make_inputs, SIZES), inputs, strict=True):
        grows = [dim for dim in range(small.ndim) if small.shape[dim] != large.shape[dim]]
        shapes[given] = dict.fromkeys(grows, torch.export.Dim.DYNAMIC)
    program = torch.export.export(module, inputs, dynamic_shapes=None if name in STATIC else shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    _store(f"{name}.pt2", torch.export.save, program)


def _write_programs(family, make_inputs, functions):
    module = Calls(functions)
    inputs = trainable(make_inputs(SIZES[0]))
    _export(f"{family}-forward", module, make_inputs, inputs)
    step = make_fx(lambda *inputs: with_gradients(module, inputs), tracing_mode="symbolic")(*inputs)
    _export(f"{family}-step", step, make_inputs, make_inputs(SIZES[0]))


def _results(make_inputs, functions):
    module = Calls(functions)
    return {
        size: with_gradients(module, trainable(make_inputs(size)))
        | with_gradients(module, trainable(make_inputs(size)), one_by_one=False)
        for size in SIZES
    }


def main():
    os.environ["FANOUT_BACKEND"] = "portable"
    for family, (make_inputs, functions) in EXPORTED.items():
        _write_programs(family, make_inputs, functions)
    for family, (make_inputs, functions) in TRACED.items():
        trace = torch.jit.trace(Calls(functions), make_inputs(SIZES[0]), strict=False, check_trace=False)
        _store(f"{family}-trace.pt", torch.jit.save, trace)
    (FOLDER / "calls.jsonl").unlink(missing_ok=True)
    os.environ["FANOUT_RECORD"] = str(FOLDER / "calls.jsonl")
    results = {
        "exported": {family: _results(*calls) for family, calls in EXPORTED.items()},
        "traced": {family: _results(*calls) for family, calls in TRACED.items()},
    }
    _store("results.pt", torch.save, results)


if __name__ == "__main__":
    main()
