"""Whether a candidate's result is the default's."""

from collections.abc import Iterator
from typing import Any

import torch

_CHUNK = 1 << 20  # Elements compared at once, which bounds the temporaries.


def tensors(result: Any) -> list[torch.Tensor | None]:
    """The members of what a launcher returned."""
    if isinstance(result, tuple | list):
        return [tensor for member in result for tensor in tensors(member)]
    return [result]


def difference(result: Any, expected: Any) -> str | None:
    """How `result` differs from `expected` by more than another order of summation explains, if it does."""
    found = tensors(result)
    wanted = tensors(expected)
    layout = list(map(_layout, found))
    wanted_layout = list(map(_layout, wanted))
    if layout != wanted_layout:
        return f"it returns {', '.join(layout)} where the default returns {', '.join(wanted_layout)}"
    for index, (one, other) in enumerate(zip(found, wanted, strict=True)):
        if one is not None and other is not None and not _agree(one, other):
            return f"result {index} differs from the default's"
    return None


def _layout(tensor: torch.Tensor | None) -> str:
    return "None" if tensor is None else f"{tensor.dtype}{list(tensor.shape)}"


def _agree(result: torch.Tensor, expected: torch.Tensor) -> bool:
    """Integers and 8-bit floats, which are codes, must have the same bits. NaNs and infinities must coincide."""
    if result.is_complex():
        result = torch.view_as_real(result)
        expected = torch.view_as_real(expected)
    if result.element_size() == 1:
        result = result.view(torch.uint8)
        expected = expected.view(torch.uint8)
    if torch.equal(result, expected):
        return True
    if not result.is_floating_point():
        return False
    relative, absolute = _tolerances(expected)
    pairs = zip(_chunks(result), _chunks(expected), strict=True)
    return all(torch.allclose(one, other, relative, absolute, equal_nan=True) for one, other in pairs)


def _tolerances(expected: torch.Tensor) -> tuple[float, float]:
    """Two roundings of the element and of a typical one, and an accumulator's error in the largest.

    A sum that cancels to nearly zero has the error of its terms, for which the other elements stand in.
    """
    largest = 0.0
    mean = 0.0
    for chunk in _chunks(expected):
        sizes = chunk.abs().nan_to_num_(0, 0)
        largest = max(largest, sizes.max().item())
        mean = mean + sizes.div_(expected.numel()).sum().item()
    limits = torch.finfo(expected.dtype)
    accumulation = 1e-11 if expected.dtype == torch.float64 else 1e-4
    return 2 * limits.eps, 2 * limits.eps * (mean + limits.smallest_normal) + accumulation * largest


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return (chunk.to(wide) for chunk in tensor.reshape(-1).split(_CHUNK))
