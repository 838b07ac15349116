"""The right values of any call that the fuzzer gets accepted, from the families' references."""

import itertools
import math

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import ops
from tests.ops.compat.test_scatter import loop as scatter_loop
from tests.ops.experts import reference as experts
from tests.ops.graphs import reference as graphs
from tests.ops.quantized import reference as quantized
from tests.ops.segments import reference as segments


class BadBoundsError(Exception):
    """The call should have been refused, unless the back end leaves its bounds unchecked."""


def spans_of(form, bounds, rows, count):
    values = bounds.tolist()
    if form == "indices":
        if values != sorted(values) or not all(0 <= value < count for value in values):
            raise BadBoundsError
        return segments.spans_of([values.count(segment) for segment in range(count)])
    spans = segments.spans_of(values) if form == "lengths" else list(itertools.pairwise(values))
    if not all(0 <= start <= end <= rows for start, end in spans):
        raise BadBoundsError
    return spans


def by_batch(function, given, tensors, rows, count):
    """`function(spans, *tensors)` for each batch, with the rows in front."""
    form = next(form for form in ("offsets", "lengths", "indices") if given.get(form) is not None)
    axis = int(given["axis"]) % tensors[0].ndim
    batch = tensors[0].shape[:axis]
    bounds = given[form].expand(*batch, -1)
    results = [
        function(spans_of(form, bounds[at], rows, count), *(tensor[at] for tensor in tensors))
        for at in itertools.product(*map(range, batch))
    ]
    return torch.stack(results).view(*batch, *results[0].shape)


def is_sound(route):
    """One with wrong values may give any numbers."""
    order, _, offsets = route
    is_permutation = torch.equal(order.sort().values, torch.arange(len(order)))
    return is_permutation and torch.equal(offsets.clamp(0, len(order)).cummax(0).values, offsets)


def routed_op(name, given, result):
    (order, _, offsets) = given["route"]
    axis = int(given["axis"])
    if not is_sound(given["route"]):
        return None
    given = given | {"route": None, "offsets": offsets}
    if "data" in given:
        given["data"] = given["data"].index_select(axis, order)
    expected = segment_op(name, given, result)
    return expected if name in ("segment_reduce", "segment_logsumexp") else expected.index_select(axis, order.argsort())


def edges_op(name, given):
    order, _, offsets, *_, sources, _ = tree_leaves(edges := given["edges"])
    data = given.get("data", given.get("source_data"))
    is_named = ((sources >= 0) & (sources < len(data)))[: offsets[-1].clamp(0, len(order))]
    if not is_sound(edges.by_target) or offsets[0] or not is_named.all():
        return None
    spans = list(itertools.pairwise(offsets.tolist()))
    target = segments.expand(torch.arange(1, len(offsets)), spans, len(order)) - 1
    source = sources.where(target >= 0, -1)[order.argsort()]
    target = target[order.argsort()]
    if name == "edge_dot":
        return graphs.edge_dot(data, given["target_data"], source, target) if len(data) and spans else None
    if name == "edge_score":
        options = (float(given["negative_slope"]), given["addend"])
        return graphs.edge_score(data, given["target_data"], given["vector"], source, target, *options)
    reduction = given["reduce"].removeprefix("a")
    options = (given["weights"], float(given["empty"]), given["addend"], given["activation"])
    return graphs.gather_reduce(data, source, target, len(spans), reduction, *options)


def scatter_op(name, given, result):
    src = given["src"]
    dim = int(given["dim"])
    reduction = given.get("reduce", name.partition("_")[2]).replace("add", "sum")
    if given.get("out") is not None or not src.isfinite().all() or given.get("eps", 0) not in (0, 1e-12):
        return None
    if not given.get("unbiased", True):
        return None
    count = int(given["index"].max()) + 1 if "softmax" in reduction else result.size(dim)
    return scatter_loop(reduction, src.double(), given["index"], dim, count)[0]


def segment_op(name, given, result):
    if given.get("route") is not None:
        return routed_op(name, given, result)
    data = given["values" if name == "segment_expand" else "data"]
    axis = int(given["axis"])
    reduction = str(given.get("reduce")).removeprefix("a")
    initial = given.get("initial")
    initial = None if initial is None else float(initial)
    size = data.size(axis)
    new_size = result.size(axis)
    if name == "segment_expand":
        return by_batch(lambda spans, x: segments.expand(x, spans, new_size), given, [data], new_size, size)
    if name == "segment_reduce":
        empty = None if given["empty"] is None else float(given["empty"])
        return by_batch(
            lambda spans, x: segments.reduce(x, reduction, spans, initial, empty), given, [data], size, new_size
        )
    if name == "segment_reduce_backward":
        output = by_batch(lambda spans, x: segments.reduce(x, reduction, spans, initial), given, [data], size, None)
        if reduction not in ("sum", "mean") and not torch.equal(output.to(data.dtype), given["output"]):
            return None  # The op trusts `output`.
        tensors = [given["grad"], data]
        return by_batch(
            lambda spans, *xs: segments.backward(*xs, reduction, spans, initial), given, tensors, size, None
        )
    family = name.removeprefix("segment_")
    indices = given["indices"]
    count = new_size if family == "logsumexp" else None if indices is None else int(indices.max()) + 1
    return by_batch(lambda spans, x: segments.softmax_family(family, x, spans), given, [data], size, count)


def compat_op(name, given, result):
    src = given["src"]
    bounds = given.get("indptr", given.get("index"))
    reduction = given.get("reduce", name.split("_")[1]).replace("add", "sum")
    if given["out"] is not None or (reduction in ("min", "max") and src.isnan().any()):
        return None
    axis = bounds.ndim - 1
    size = src.size(axis)
    new_size = result.size(axis)
    is_gather = name.startswith("gather")
    if "index" in given and not is_gather:
        bounds = bounds.expand(*bounds.shape[:-1], size)
    form = {"offsets" if "indptr" in given else "indices": bounds, "axis": axis}
    if is_gather:
        return by_batch(lambda spans, x: segments.expand(x, spans, new_size), form, [src], new_size, size)

    def reduce(spans, x):
        reduced = segments.reduce(x, reduction, spans)
        reduced[[segment for segment, (start, end) in enumerate(spans) if start == end]] = 0
        return reduced

    return by_batch(reduce, form, [src], size, new_size)


def quantized_op(name, given):
    """The law: the same op on the values."""
    if name == "quantized_cat":
        return torch.cat([quantized.dequantize(q) for q in given["qs"]], int(given["dim"]))
    values = quantized.dequantize(given["q"], given.get("dtype"))
    match name.partition("_")[2]:
        case "repeat":
            repeats = given["repeats"]
            return values.repeat(repeats[0] if len(repeats) == 1 and isinstance(repeats[0], tuple | list) else repeats)
        case "repeat_interleave":
            if isinstance(repeats := given["repeats"], torch.Tensor) and (repeats < 0).any():
                raise BadBoundsError
            return values.repeat_interleave(repeats, int(given["dim"]))
        case "index_select":
            return values.index_select(int(given["dim"]), given["index"])
        case "unfold":
            dim, size, step = (int(given[key]) for key in ("dimension", "size", "step"))
            return values.unfold(dim, size, min(step, 2**31))  # Any such step gives one window; torch's overflows.
    return values


def attention_op(given):
    caches = [quantized.dequantize(given[name], torch.float32) for name in ("keys", "values")]
    options = {name: given[name] for name in ("mask", "causal", "scale", "lengths", "softcap", "sinks")}
    if options["softcap"] is not None:
        options["softcap"] = float(options["softcap"])  # torch takes no int beyond 64 bits.
    if options["lengths"] is not None and not all(0 <= n <= caches[0].size(2) for n in options["lengths"].tolist()):
        raise BadBoundsError
    if not all(tensor.isfinite().all() for tensor in (given["query"], *caches)) or abs(given["scale"] or 0) > 5:
        return None  # A weight of 0 may hide a NaN or not, and huge scores leave float32 no digits.
    return quantized.attention(given["query"], *caches, **options)


def assert_written(given):
    q = given["q"]
    x = given["x"]
    dim = int(given["dim"])
    start = int(given["start"])
    if not -q.shape[dim] <= start <= q.shape[dim] - x.size(dim) or start < 0 < start + x.size(dim):
        raise BadBoundsError
    assert not q.read_only
    step = quantized.by_element(q.scale, q.shape, q.block_shape)
    step, values = (each.narrow(dim, start, x.size(dim)) for each in (step, quantized.dequantize(q)))
    assert not ((values - x).abs() > step.maximum(x.abs() / 4)).any()


def branching_op(name, given):
    index = given["index"]
    if name == "route":
        return experts.route(index, int(given["num_branches"]))
    if name == "switch":
        return given["branches"][max(0, min(int(index), len(given["branches"]) - 1))](*given["operands"])
    if (route := given["route"]) and not all(map(torch.equal, route, experts.route(index, len(route[2]) - 1))):
        return None  # One with wrong values may give any numbers.
    if name == "switch_linear":
        if isinstance(given["weight"], ops.QTensor):
            given = given | {"weight": quantized.dequantize(given["weight"])}
        return experts.switch_linear(index, *(experts.wide(given[key]) for key in ("x", "weight", "bias", "gates")))

    def apply(branch, row, _):
        return given["branches"][branch](*(operand[row, None] for operand in given["operands"]))[0]

    return experts.dispatch(index, len(given["branches"]), apply, torch.zeros_like(apply(0, 0, 0)), given["gates"])


def assert_right(function, given, result, tolerance):
    """Returns whether there was a reference to compare with."""
    name = function.__name__
    if isinstance(result, ops.Edges):
        return False
    if name == "quantize_into":
        assert_written(given)
        return True
    if isinstance(result, ops.QTensor):
        if name in ("empty_quantized", "from_packed") or math.prod(result.shape) > 10**5:
            return False
        if name == "from_codes":
            assert_close(quantized.codes_of(result).double(), given["codes"].double(), rtol=0, atol=0, equal_nan=True)
            return True
        step = quantized.by_element(result.scale, result.shape, result.block_shape)
        result = quantized.dequantize(result)
        if name == "quantize":
            assert not ((result - given["x"]).abs() > step.maximum(given["x"].abs() / 4)).any()
            return True
    first = result[0] if isinstance(result, tuple) else result
    if not 0 < first.numel() < 10**5:
        return False
    if "quantize" in name and name != "quantized_attention":
        quantized.assert_same_bits(result, quantized_op(name, given))
        return True
    if name.startswith(("switch", "route")):
        expected = branching_op(name, given)
    elif not first.is_floating_point():
        return False
    elif name == "quantized_attention":
        expected = attention_op(given)
    elif "edges" in given:
        expected = edges_op(name, given)
    elif name.startswith("scatter"):
        result = first
        expected = scatter_op(name, given, first)
    else:
        result = first
        expected = (compat_op if "src" in given else segment_op)(name, given, first)
    if expected is not None:
        tolerance *= first.element_size() > 1  # torch compares float8 only by its bits.
        assert_close(result, expected, rtol=tolerance, atol=tolerance, equal_nan=True, check_dtype=False)
    return expected is not None
