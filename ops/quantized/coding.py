"""The ops that pack and read codes and indices. They are plain torch, and ops so that compiled code checks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autotune.gpus import on_host

from .._core import checks as _checks
from .._core.define import Op, vmap_by_loop
from .._core.dtypes import INTEGERS
from .._core.plans import unplanned
from .._torch_private.tensors import assert_on_device
from . import checks
from .backends import portable
from .formats import stored_shape


def _fake_pack(codes: Tensor, packing: int, format: str) -> Tensor:
    op = "QTensor.from_codes"
    _checks.tensor(op, "codes", codes, INTEGERS)
    checks.packable(op, codes.ndim, packing)
    return codes.new_empty(stored_shape(codes.shape, packing), dtype=checks.known_format(op, format).stored_dtype)


def _pack(codes: Tensor, packing: int, format: str) -> Tensor:
    op = "QTensor.from_codes"
    data, known = _fake_pack(codes, packing, format), checks.known_format(op, format)
    checks.code_values(op, codes, known)
    return portable.pack(codes.to(known.dtype), packing) if packing > 1 else data.copy_(codes)


pack = Op(
    "quantized_pack(Tensor codes, int packing, str format) -> Tensor",
    plan=unplanned(_pack),
    fake=_fake_pack,
    sharding="PACK",
)


def _fake_unpack(data: Tensor, packing: int, padding: int, dtype: torch.dtype) -> Tensor:
    return data.new_empty(checks.packed_shape("QTensor.codes", data, packing, padding), dtype=dtype)


def _unpack(data: Tensor, packing: int, padding: int, dtype: torch.dtype) -> Tensor:
    return portable.unpack(data, packing, checks.packed_shape("QTensor.codes", data, packing, padding)[-1], dtype)


unpack = Op(
    "quantized_unpack(Tensor data, int packing, SymInt padding, ScalarType dtype) -> Tensor",
    plan=unplanned(_unpack),
    fake=_fake_unpack,
    sharding="UNPACK",
)


def _needs_size(op: str, where: str) -> RuntimeError:
    return RuntimeError(f"{op}: {where}, a tensor of repeats needs output_size")


def _fake_interleave_index(repeats: Tensor, output_size: int | None, op: str) -> Tensor:
    if output_size is not None:
        return repeats.new_empty(output_size, dtype=torch.int64)
    if repeats.device.type == "meta":
        raise _needs_size(op, "on the meta device")
    return repeats.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _interleave_index(repeats: Tensor, output_size: int | None, op: str) -> Tensor:
    """Each position `repeats` times. torch's own op writes out of bounds before it notices a negative count."""
    ends = repeats.cumsum(0, dtype=torch.int64)
    # A sum that overflows turns negative on the way.
    least, total = (torch.minimum(repeats, ends).min(), ends[-1]) if len(repeats) else ends.new_zeros(2)
    if output_size is not None and not on_host(repeats):
        message = f"{op}: repeats must not be negative, and must sum to output_size"
        assert_on_device((least >= 0) & (total == output_size), message)
        return torch.searchsorted(ends, torch.arange(output_size, device=ends.device), right=True)
    lowest, size = torch.stack([least, total]).tolist()
    if lowest < 0:
        checks.not_negative(op, "repeats", (int(repeats.min()),))
        raise RuntimeError(f"{op}: the sum of repeats overflows, expected less than 2**63")
    if output_size not in (None, size):
        raise RuntimeError(f"{op}: output_size is {output_size}, expected the sum of repeats, {size}")
    return torch.repeat_interleave(repeats.long(), output_size=size)


def _vmap_interleave_index(info: Any, dims: Sequence[Any], repeats: Tensor, output_size: int | None, op: str) -> Any:
    if output_size is None:
        raise _needs_size(op, "under vmap")
    return vmap_by_loop(interleave_index, info, dims, repeats, output_size, op)


interleave_index = Op(
    "quantized_interleave_index(Tensor repeats, SymInt? output_size, str op) -> Tensor",
    plan=unplanned(_interleave_index),
    fake=_fake_interleave_index,
    vmap=_vmap_interleave_index,
    sharding="GATHERED",
)
