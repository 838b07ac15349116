"""Each public function in each of its forms, as one call. `FORMS[name](inputs)` gives that call as a `partial`."""

import operator
from functools import partial

import torch

import ops
from ops.attention.cache_attention import cache_attention
from ops.attention.cache_write import cache_write
from ops.quantized.formats import FORMATS

from .attention.caches import Cache

FORMS = {}

PER_TOKEN = (1, 1, 1, -1)
SCHEMES = {
    **{
        format: {"format": format, "block_shape": PER_TOKEN}
        for format in ("int8", "uint8", "int32", "float8_e4m3fn", "float8_e5m2", "int4", "uint4", "uint2")
    },
    "per tensor": {"format": "int8", "block_shape": (-1, -1, -1, -1)},
    "per channel": {"format": "int8", "block_shape": (-1, 1, -1, -1)},
    "asymmetric groups": {"format": "int4", "block_shape": (1, 1, 1, 16), "symmetric": False},
    "blocks of tokens": {"format": "int8", "block_shape": (1, 1, 4, 16), "scale_dtype": torch.float16},
}
ODD_BLOCKS = {"format": "uint2", "block_shape": (1, 1, 6, 5), "symmetric": False}
FEW_SCHEMES = ("int8", "per tensor", "asymmetric groups", "blocks of tokens")


class Inputs:
    """Tensors of `size` segments, nodes or tokens, and twice as many rows or edges."""

    def __init__(self, size, trains):
        self.size = size
        self.rows = 2 * size
        self.trains = trains
        self.lengths = torch.full((size,), 2)
        self.offsets = torch.arange(size + 1) * 2
        self.indices = torch.arange(self.rows) // 2
        self.ids = torch.arange(self.rows).flip(0) % size

    def floats(self, *shape, dtype=torch.float32):
        return torch.rand(shape, dtype=dtype).add_(0.5).requires_grad_(self.trains)

    def data(self):
        return self.floats(self.rows, 4)

    def values(self):
        return self.floats(self.size, 4)

    def bounds(self, form):
        return {form: ops.route(self.ids, self.size) if form == "route" else getattr(self, form)}

    def edges(self):
        return ops.Edges(self.indices, self.ids, self.size, self.size)

    def frozen_cache(self, scheme):
        return ops.quantize(torch.randn(2, 2, self.size, 32), **SCHEMES[scheme])

    def cache(self, scheme="int8"):
        q = self.frozen_cache(scheme)
        q.scale.requires_grad_(self.trains)
        return q


def add(function, forms):
    """Each form gives, for `Inputs`, the positional arguments and then perhaps a dict of the others."""

    def bind(arguments, inputs):
        *args, last = arguments(inputs)
        return partial(function, *args, **last) if isinstance(last, dict) else partial(function, *args, last)

    FORMS.update({f"{function.__name__}-{name}": partial(bind, arguments) for name, arguments in forms.items()})


def each(values, arguments, label="{}"):
    return {label.format(value): partial(arguments, value) for value in values}


# Segments

BOUNDS = ("lengths", "offsets", "indices", "route")
REDUCTIONS = ("sum", "mean", "max", "min", "prod")

add(
    ops.segment_reduce,
    {
        **each(REDUCTIONS, lambda reduce, x: (x.data(), reduce, x.bounds("lengths"))),
        **each(BOUNDS[1:], lambda form, x: (x.data(), "sum", x.bounds(form))),
        **each(BOUNDS, lambda form, x: (x.data(), "max", x.bounds(form) | {"empty": 0}), "{} and empty"),
        "num_segments": lambda x: (x.data(), "mean", {"indices": x.indices, "num_segments": x.size + 1}),
        "initial": lambda x: (x.data(), "sum", {"lengths": x.lengths, "initial": x.size / 2, "unsafe": True}),
        "batched": lambda x: (x.floats(3, x.rows), "sum", {"lengths": x.lengths.expand(3, -1), "axis": -1}),
        "shared bounds": lambda x: (x.floats(3, x.rows, 4), "sum", {"offsets": x.offsets, "axis": 1}),
        "strided": lambda x: (x.floats(4, x.rows).T, "sum", {"lengths": x.lengths.int()}),
        "bfloat16": lambda x: (x.floats(x.rows, dtype=torch.bfloat16), "sum", {"lengths": x.lengths}),
        "integers": lambda x: (x.ids, "sum", {"lengths": x.lengths}),
        "integers, indices and empty": lambda x: (x.ids, "max", {"indices": x.indices, "empty": 0}),
        "complex product": lambda x: (x.floats(x.rows, dtype=torch.complex64), "prod", {"indices": x.indices}),
        "complex": lambda x: (x.floats(x.rows, 4, dtype=torch.complex64), "sum", {"lengths": x.lengths}),
    },
)
add(
    ops.segment_reduce_backward,
    {
        **each(REDUCTIONS, lambda reduce, x: (x.values(), x.values(), x.data(), reduce, x.bounds("lengths"))),
        "offsets": lambda x: (x.values(), x.values(), x.data(), "sum", x.bounds("offsets")),
    },
)
add(
    ops.segment_expand,
    {
        **each(BOUNDS, lambda form, x: (x.values(), x.bounds(form))),
        "size": lambda x: (x.values(), {"lengths": x.lengths, "size": x.rows}),
    },
)
for function in (ops.segment_softmax, ops.segment_log_softmax, ops.segment_logsumexp):
    add(function, each(BOUNDS, lambda form, x: (x.data(), x.bounds(form))))

# Routing and graphs

add(ops.route, {"int64": lambda x: (x.ids, x.size), "int8, 2-D": lambda x: (x.ids.view(-1, 2).to(torch.int8), 8)})
add(ops.Edges, {"ids": lambda x: (x.indices, x.ids, x.size, x.size)})
add(ops.Edges.from_offsets, {"bags": lambda x: (x.ids, x.offsets, x.size)})
add(
    ops.gather_reduce,
    {
        **each(REDUCTIONS[:4], lambda reduce, x: (x.values(), x.edges(), reduce)),
        **each(
            REDUCTIONS[:3],
            lambda reduce, x: (x.values(), x.edges(), reduce, {"weights": x.floats(x.rows), "empty": 1}),
            "weighted {}",
        ),
        "heads": lambda x: (x.floats(x.size, 2, 4), x.edges(), "sum", {"weights": x.floats(x.rows, 2)}),
        "a weight for each feature": lambda x: (x.values(), x.edges(), "sum", {"weights": x.data()}),
        "addend": lambda x: (x.values(), x.edges(), "sum", {"addend": x.data()}),
        **each(
            REDUCTIONS[:3],
            lambda reduce, x: (
                x.values(),
                x.edges(),
                reduce,
                {"weights": x.floats(x.rows), "addend": x.data(), "activation": "relu"},
            ),
            "rectified {}",
        ),
    },
)
add(
    ops.edge_score,
    {
        "heads": lambda x: (x.floats(x.size, 2, 4), x.floats(x.size, 2, 4), x.floats(2, 4), x.edges()),
        "addend": lambda x: (x.values(), x.values(), x.floats(4), x.edges(), {"addend": x.data()}),
    },
)
add(
    ops.edge_dot,
    {
        "one head": lambda x: (x.values(), x.values(), x.edges()),
        "heads": lambda x: (x.floats(x.size, 2, 4), x.floats(x.size, 2, 4), x.edges()),
    },
)

# torch_scatter's functions


def _compat_forms(name):
    def out(x):
        return {"out": torch.zeros(x.rows if name.startswith("gather") else x.size, 4)}

    def arguments(x):
        source = x.values() if name.startswith("gather") else x.data()
        return (source, x.ids, 0) if name.startswith("scatter") else (source, x.offsets if "csr" in name else x.indices)

    forms = {"default": arguments}
    if name.split("_")[1:2] in (["sum"], ["mean"], ["mul"], ["min"], ["max"]):
        forms["integers"] = lambda x: (x.ids, *arguments(x)[1:])
    if "softmax" not in name:
        forms["out"] = lambda x: (*arguments(x), out(x))
    if "csr" not in name and "gather" not in name:
        forms["dim_size"] = lambda x: (*arguments(x), {"dim_size": x.size})
    if name in ("scatter", "segment_csr", "segment_coo"):
        forms |= each(("mean", "max"), lambda reduce, x: (*arguments(x), {"reduce": reduce}))
    if name == "scatter":
        forms["expanded index"] = lambda x: (x.data(), x.ids[:, None].expand(-1, 4), 0)
        forms["an index for each element"] = lambda x: (x.data(), x.ids[:, None].repeat(1, 4), 0)
        forms["last dimension"] = lambda x: (x.floats(4, x.rows), x.ids)
    if name in ("scatter_max", "scatter_std", "scatter_softmax"):
        forms["an index for each element"] = lambda x: (x.data(), x.ids[:, None].repeat(1, 4), 0)
    if name in ("scatter_logsumexp", "scatter_log_softmax"):
        forms["eps"] = lambda x: (*arguments(x), {"eps": 0.5})
    return forms


for name in sorted(set(ops.compat.__all__) - {"install"}):
    add(getattr(ops.compat, name), _compat_forms(name))

# Quantized tensors


def _parts(q, first):
    return first, q.scale, q.zero_point, {"format": q.format, "block_shape": q.block_shape}


def _from_codes(scheme, x):
    q = x.cache(scheme)
    return _parts(q, q.codes())


def _in_odd_blocks(x):
    q = ops.quantize(torch.randn(2, 2, x.size, 31), **ODD_BLOCKS)
    q.scale.requires_grad_(x.trains)
    return q


def _from_packed(scheme, x):
    q = x.cache(scheme)
    *parts, options = _parts(q, q.data)
    return *parts, options | {"shape": q.shape}


add(ops.quantize, each(SCHEMES, lambda scheme, x: (x.floats(2, 2, x.size, 32), SCHEMES[scheme])))
add(ops.dequantize, each(SCHEMES, lambda scheme, x: (x.cache(scheme),)) | {"dtype": lambda x: (x.cache(), torch.half)})
add(ops.empty_quantized, {"int8": lambda x: ((2, 2, x.size, 32), x.cache())})
for function in (ops.quantized_repeat, ops.dequantize_repeat):
    add(
        function,
        {
            **each(SCHEMES, lambda scheme, x: (x.cache(scheme), 1, 4, 1, 1)),
            **each(FEW_SCHEMES, lambda scheme, x: (x.cache(scheme), (2, 1, 1, 2, 2)), "{}, tokens and features"),
            "a slice": lambda x: (x.cache()[:, :, 1:], 1, 4, 1, 1),
            "odd blocks": lambda x: (_in_odd_blocks(x), 2, 2, 2, 3),
        },
    )
for function in (ops.quantized_repeat_interleave, ops.dequantize_repeat_interleave):
    add(
        function,
        {
            **each(FEW_SCHEMES, lambda scheme, x: (x.cache(scheme), 4, 1)),
            "inside bytes": lambda x: (x.cache("uint2"), 3, -1),
            "counts": lambda x: (x.cache(), x.lengths, 2),
            "output_size": lambda x: (x.cache("asymmetric groups"), x.lengths, 2, {"output_size": x.rows}),
        },
    )
add(
    ops.quantized_index_select,
    {
        **each(SCHEMES, lambda scheme, x: (x.cache(scheme), 0, torch.tensor([1, 1, 0]))),
        **each(FEW_SCHEMES, lambda scheme, x: (x.cache(scheme), 2, x.ids), "{}, tokens"),
        "inside bytes": lambda x: (x.cache("int4"), -1, x.ids % 32),
    },
)
add(
    ops.quantized_cat,
    {
        **each(FEW_SCHEMES, lambda scheme, x: ([x.cache(scheme), x.cache(scheme)], 2)),
        "inside bytes": lambda x: ([x.cache("int4"), x.cache("asymmetric groups")], -1),
        "many parts": lambda x: ([x.frozen_cache("int8") for _ in range(30)], 2),
    },
)
add(ops.quantized_unfold, each(FEW_SCHEMES, lambda scheme, x: (x.cache(scheme), 2, 4, 2)))
add(
    operator.getitem,
    {
        **each(FEW_SCHEMES, lambda scheme, x: (x.cache(scheme), (..., slice(4, x.size - 1), slice(None)))),
        "an int": lambda x: (x.cache(), 1),
        "inside bytes": lambda x: (x.cache("asymmetric groups"), (..., slice(1, 8))),
    },
)
add(ops.QTensor.narrow, each(FEW_SCHEMES, lambda scheme, x: (x.cache(scheme), 2, 0, x.size - 1)))
add(ops.QTensor.from_codes, each(("int8", "asymmetric groups"), _from_codes))
add(ops.QTensor.from_packed, each(("int8", "asymmetric groups"), _from_packed))
for function in (ops.QTensor.codes, ops.QTensor.clone):
    add(function, each(("int8", "asymmetric groups"), lambda scheme, x: (x.cache(scheme),)))
add(ops.QTensor.zeros, {"int8": lambda x: ((2, 2, x.size, 32), SCHEMES["int8"])})
add(ops.QBuffer.q.fget, {"int8": lambda x: (ops.QBuffer(x.frozen_cache("int8")),)})

if hasattr(torch, "quantize_per_tensor"):

    def _native(name, x):
        """The rows of `quint4x2` do not end with their bytes."""
        floats = torch.randn(x.size, 7)
        if name == "qint8":
            return torch.quantize_per_tensor(floats, 0.1, 0, torch.qint8)
        dtype = getattr(torch, name.removesuffix(" per channel"))
        zero_points = torch.zeros(x.size, dtype=torch.float32 if dtype == torch.quint4x2 else torch.int64)
        return torch.quantize_per_channel(floats, torch.ones(x.size), zero_points, 0, dtype)

    for function, arguments in (
        (ops.quantized_repeat, lambda name, x: (_native(name, x), 2, 1)),
        (ops.quantized_index_select, lambda name, x: (_native(name, x), 0, x.ids)),
        (ops.quantized_cat, lambda name, x: ([_native(name, x)] * 2, 0)),
        (ops.dequantize, lambda name, x: (_native(name, x),)),
        (ops.QTensor.from_torch, lambda name, x: (_native(name, x),)),
        (ops.QTensor.to_torch, lambda name, x: (ops.QTensor.from_torch(_native(name, x)),)),
    ):
        add(function, each(("qint8", "qint32 per channel", "quint4x2 per channel"), arguments, "torch's {}"))

# KV caches


def _write(scheme, x, start=4):
    return x.frozen_cache(scheme), torch.randn(2, 2, 4, 32), 2, start


def _attend(scheme, x, queries=1):
    return x.floats(2, 4, queries, 32), x.frozen_cache(scheme), x.frozen_cache(scheme)


add(
    ops.quantize_into,
    {
        **each([scheme for scheme in SCHEMES if not scheme.startswith("per ")], _write),
        "a new position": lambda x: _write("int8", x, x.size - 4),
        "a position on the device": lambda x: _write("int8", x, torch.tensor(4)),
    },
)
add(
    ops.quantized_attention,
    {
        **each(SCHEMES, _attend),
        "mask": lambda x: (*_attend("int8", x), torch.rand(2, 1, 1, x.size) < 0.9),
        "bias": lambda x: (*_attend("int8", x), x.floats(x.size), {"scale": 0.5}),
        "lengths": lambda x: (*_attend("int8", x, 4), {"causal": True, "lengths": torch.tensor([9, x.size])}),
        "prefill": lambda x: (*_attend("int8", x, x.size), {"causal": True}),
        "softcap and sinks": lambda x: (*_attend("int8", x), {"softcap": 30.0, "sinks": x.floats(4)}),
        "prefill with sinks": lambda x: (*_attend("int8", x, x.size), {"causal": True, "sinks": x.floats(4)}),
        "a slice": lambda x: (x.floats(2, 4, 1, 32), x.cache()[:, :, 1:], x.cache()[:, :, 1:]),
    },
)


def _cache(format, x, **options):
    """One that has codes, with one more token's keys or values."""
    states = torch.randn(2, 2, 2 * x.size, 32)
    return Cache(states, states, format, 2 * x.size + 1, **options).write(states, states), states[:, :, :1]


def _append(format, x, live=None, **options):
    cache, token = _cache(format, x, **options)
    return partial(cache_write, *cache.write_arguments(token, token, live))


def _attend_to_cache(format, x, on_device=False, **options):
    cache, _ = _cache(format, x, on_device=on_device)
    return partial(cache_attention, *cache.attention_arguments(torch.randn(2, 4, 1, 32), **options))


FORMS |= {
    **each(FORMATS, _append, "cache_write-{}"),
    "cache_write-padding": lambda x: _append("int8", x, torch.rand(2, x.size) < 0.9),
    "cache_write-a position on the device": partial(_append, "int8", on_device=True),
    "cache_write-asymmetric groups": partial(_append, "int4", group_size=16, symmetric=False),
    **each(FORMATS, _attend_to_cache, "cache_attention-{}"),
    "cache_attention-a length on the device": partial(_attend_to_cache, "int8", on_device=True),
    "cache_attention-a window": lambda x: _attend_to_cache("int8", x, mask=x.ids < 9, span=x.size, causal=True),
    "cache_attention-soft cap and sinks": partial(_attend_to_cache, "int8", softcap=5.0, sinks=torch.zeros(4)),
}

# Experts and branches

BRANCHES = (torch.neg, torch.sin, torch.square)


def _choices(x):
    return x.ids.view(-1, 2) % 3


def _layer(x, weight=None):
    return _choices(x), x.floats(x.size, 32), x.floats(3, 16, 32) if weight is None else weight


def _gated_layer(dtype, x):
    rows, weight, bias, gates = (
        x.floats(*shape, dtype=dtype) for shape in ((x.size, 32), (3, 16, 32), (3, 16), (x.size, 2))
    )
    return _choices(x), rows, weight, bias, {"gates": gates}


def _quantized_layer(scheme, x):
    options = SCHEMES[scheme] | {"block_shape": SCHEMES[scheme]["block_shape"][1:]}
    return *_layer(x, ops.quantize(torch.randn(3, 16, 32), **options)), {"gates": x.floats(x.size, 2)}


add(
    ops.switch_linear,
    {
        "choices": _layer,
        "one choice": lambda x: (x.ids % 3, x.floats(x.rows, 32), x.floats(3, 16, 32)),
        "a scalar index": lambda x: (torch.tensor(1), x.floats(x.size, 32), x.floats(3, 16, 32)),
        "one token": lambda x: (torch.tensor([[2, 0]]), x.floats(1, 32), x.floats(3, 16, 32)),
        "bias and gates": lambda x: (*_layer(x), x.floats(3, 16), {"gates": x.floats(x.size, 2)}),
        "route": lambda x: (*_layer(x), {"route": ops.route(_choices(x), 3)}),
        "transposed": lambda x: _layer(x, x.floats(3, 32, 16).mT),
        "own rows": lambda x: (_choices(x), x.floats(x.size, 2, 32), x.floats(3, 16, 32)),
        **each((torch.bfloat16, torch.float64, torch.complex64), _gated_layer),
        **each(("float8_e4m3fn", "uint2", *FEW_SCHEMES), _quantized_layer),
    },
)
add(
    ops.switch_rows,
    {
        "one choice": lambda x: (x.ids % 3, BRANCHES, (x.data(),)),
        "many branches": lambda x: (x.ids, BRANCHES * 20, (x.data(),)),
        "gates": lambda x: (_choices(x), BRANCHES, (x.values(),), {"gates": x.floats(x.size, 2)}),
        "route": lambda x: (x.ids % 3, BRANCHES, (x.data(),), {"route": ops.route(x.ids % 3, 3)}),
    },
)
add(
    ops.switch,
    {"an int": lambda x: (1, BRANCHES, (x.data(),)), "a tensor": lambda x: (torch.tensor(1), BRANCHES, (x.data(),))},
)
