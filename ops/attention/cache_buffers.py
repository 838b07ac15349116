"""The buffers of a KV cache: making them, checking them, and choosing the back end that takes them."""

import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autotune.gpus import on_host

from .._core import checks
from .._core.backends import backend, backend_for
from .._core.dtypes import FLOATS, wide
from .._core.op import Arguments, Result
from .._torch_private.symbolic import holds
from ..quantized.checks import known_format
from ..quantized.formats import FORMATS
from .backends import portable_cache
from .backends.cache import BLOCK, FIRST_CODED, RECENT, Buffers, CacheBackend, CacheLayout

if TYPE_CHECKING:
    from .backends import cpu, gpu

    _IMPLEMENTATIONS: tuple[CacheBackend, ...] = (cpu, gpu, portable_cache)

_UNSIGNED = {"int8": "uint8", "int4": "uint4"}
_NARROW_GROUP = 32  # The features of a value that share a scale by default, with codes of under 8 bits.
_ANY_LENGTH = 1 << 32


def cache_layout(
    format: str, group_size: int | None, symmetric: bool, key_features: int, value_features: int, dtype: torch.dtype
) -> CacheLayout:
    bits = FORMATS[format].bits
    group = min(group_size or (_NARROW_GROUP if bits < 8 else value_features), value_features)
    return CacheLayout(_UNSIGNED.get(format, format), bits, key_features, value_features, group, symmetric, dtype)


def _expected(layout: CacheLayout, batch: int, heads: int, blocks: int, slots: int) -> list[Result]:
    code_dtype = torch.uint8 if layout.bits <= 8 else torch.int32
    scale_dtype = wide(layout.dtype)
    packing = layout.packing
    return [
        Result((batch, heads, blocks, layout.key_features, BLOCK // packing), code_dtype),
        Result((batch, heads, blocks, 2, layout.key_features), scale_dtype),
        Result((batch, heads, blocks, BLOCK, -(-layout.value_features // packing)), code_dtype),
        Result((batch, heads, blocks, 1 if layout.symmetric else 2, layout.groups, BLOCK), scale_dtype),
        Result((batch, heads, slots, layout.key_features + layout.value_features), layout.dtype),
    ]


def new_buffers(layout: CacheLayout, batch: int, heads: int, blocks: int, slots: int, device: torch.device) -> Buffers:
    parts = _expected(layout, batch, heads, blocks, slots)
    return Buffers(*[torch.zeros(part.shape, dtype=part.dtype, device=device) for part in parts])


def buffers_of(args: Arguments) -> Buffers:
    return Buffers(args.key_codes, args.key_scales, args.value_codes, args.value_scales, args.recent)


def declare_buffers(op: str, args: Arguments, length: Tensor | None) -> CacheLayout:
    """Checks that they belong together and have room for `args.end` tokens, and that `length` is a number."""
    buffers = buffers_of(args)
    recent = buffers.recent
    format = known_format(op, args.format)
    checks.dtype(op, "recent", recent, FLOATS)
    if (buffers.key_scales.ndim, buffers.value_scales.ndim, recent.ndim) != (5, 6, 4):
        raise RuntimeError(f"{op}: the buffers have shapes {[list(part.shape) for part in buffers]}, those of no cache")
    batch, heads, slots, width = recent.shape
    blocks = buffers.key_scales.size(2)
    key_features = operator.index(buffers.key_scales.size(4))
    value_features = operator.index(width) - key_features
    if min(key_features, value_features, args.group) < 1:
        raise RuntimeError(
            f"{op}: got {key_features} key features, and {value_features} value features in groups of {args.group}; "
            "expected at least 1 of each"
        )
    symmetric = operator.index(buffers.value_scales.size(3)) == 1 or format.mantissa > 0
    layout = cache_layout(args.format, args.group, symmetric, key_features, value_features, recent.dtype)
    for name, part, like in zip(Buffers._fields, buffers, _expected(layout, batch, heads, blocks, slots), strict=True):
        checks.dtype(op, name, part, (like.dtype,))
        checks.same_device(op, name, part, "recent", recent)
        if checks.differ(part.shape, like.shape):
            raise RuntimeError(f"{op}: {name} has shape {list(part.shape)}, expected {list(like.shape)}")
    if length is not None:
        checks.dtype(op, "the position", length, (torch.int64,))
        checks.same_device(op, "the position", length, "recent", recent)
        if length.ndim:
            raise RuntimeError(f"{op}: the position has shape {list(length.shape)}, expected no dimensions")
    # Either ring holds any length once it is whole. As products, these conditions let a growing cache keep one plan.
    lacks_slots = holds(slots > RECENT) or holds((RECENT - slots) * (args.end - slots) > 0)
    if holds(args.end < 0) or lacks_slots or holds(args.end >= FIRST_CODED + blocks * _ANY_LENGTH):
        raise RuntimeError(f"{op}: {blocks} blocks and {slots} slots are no cache of {args.end} tokens")
    return layout


def line_key(call: Any, name: str) -> Any:
    """The keys that the workload lines of both ops have, of a declared call with its `args` and `layout`."""
    recent = call.args.recent
    shared = {"format": call.args.format, "batch": recent.size(0), "kv_heads": recent.size(1), "tokens": call.args.end}
    return shared[name] if name in shared else getattr(call.layout, "group" if name == "group_size" else name)


def is_read_on_host(tensor: Tensor) -> bool:
    """Whether a plan reads a position that is a tensor, which is otherwise left to the device."""
    return on_host(tensor) and backend_for(tensor.device) != "triton"


def choose_backend(layout: CacheLayout, buffers: Buffers, *floats: Tensor) -> CacheBackend:
    device = buffers.recent.device
    if backend_for(device) == "portable" or any(each.dtype == torch.float64 for each in (buffers.recent, *floats)):
        return portable_cache
    chosen: CacheBackend = backend("ops.attention", device)
    is_for_kernel = chosen.supports_cache(layout) and all(part.is_contiguous() for part in buffers)
    return chosen if is_for_kernel else portable_cache
