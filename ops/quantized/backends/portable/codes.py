"""Packs, unpacks and dequantizes codes in plain torch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from ...._core.dtypes import wide
from ...formats import Format, padding_of


def pack(codes: torch.Tensor, packing: int) -> torch.Tensor:
    """Bytes from int8 or uint8 codes."""
    bits = 8 // packing
    padded = F.pad(codes.view(torch.uint8) & ((1 << bits) - 1), (0, padding_of(codes.shape, packing)))
    data = padded[..., ::packing].contiguous()
    for slot in range(1, packing):
        data |= padded[..., slot::packing] << (slot * bits)
    return data


def unpack(data: torch.Tensor, packing: int, length: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """Rows of `length` codes. Shifting an int8 down extends its sign."""
    bits = 8 // packing
    slots = [(data << (8 - bits - shift)).view(dtype) >> (8 - bits) for shift in range(0, 8, bits)]
    return torch.stack(slots, -1).flatten(-2)[..., :length].contiguous()


def codes_of(numbers: torch.Tensor, format: Format) -> torch.Tensor:
    """Unpacked codes for numbers in their range, which for an integer format are whole. Ties go to even."""
    if format.name != "float4_e2m1fn":
        return numbers.to(format.dtype)
    magnitude = numbers.abs()  # The codes are 0.5 apart up to 2, then 1 up to 4, and then 2.
    bits = (magnitude * 2).round_().minimum(magnitude.round().add_(2)).minimum((magnitude / 2).round_().add_(4))
    return bits.add_(numbers.signbit(), alpha=8).to(torch.uint8)


def numbers_of(codes: torch.Tensor, format: Format, dtype: torch.dtype) -> torch.Tensor:
    """What unpacked codes stand for, before their scales."""
    if format.name != "float4_e2m1fn":
        return codes.to(dtype)
    bits = codes.to(torch.int16)
    # As float16, the same exponent and mantissa are 2**14 times too small.
    return ((bits & 8) << 12 | (bits & 7) << 9).view(torch.float16).to(dtype).mul_(2**14)


def by_element(values: torch.Tensor, shape: Sequence[int], block_shape: Sequence[int]) -> torch.Tensor:
    """One value for each block, in a form that broadcasts over `shape`."""
    for dim, (size, block) in enumerate(zip(shape, block_shape, strict=True)):
        if block > 1 and values.size(dim) > 1:
            values = values.repeat_interleave(block, dim).narrow(dim, 0, size)
    return values


def values_of(
    data: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    block_shape: Sequence[int],
    format: Format,
    shape: Sequence[int],
) -> torch.Tensor:
    """In the dtype that they are computed in."""
    dtype = wide(scale.dtype)
    codes = unpack(data, format.packing, shape[-1], format.dtype) if format.packing > 1 else data
    centred = numbers_of(codes, format, dtype)
    if zero_point is not None:
        centred = centred - by_element(zero_point, shape, block_shape).to(dtype)
    return centred * by_element(scale.to(dtype), shape, block_shape)
