"""How a weight of floats becomes codes, in `quantize_experts` and in `load_quantized` alike."""

import torch
import torch.nn.functional as F
from torch import Tensor

from autotune.gpus import on_host

from ..._core.dtypes import wide
from ...quantized.backends.portable.codes import pack
from ...quantized.formats import FORMATS, WHOLE, Format
from ...quantized.qtensor import QTensor
from ...quantized.quantize import quantize
from .codes import Storage
from .options import grouped

_NARROW_GROUP = 32
# It has float32's range, and codes are rounded after it, so its few digits cost nothing.
_NARROW_SCALE = torch.bfloat16
# Where a group's extreme value is tried, as a fraction of the lowest code. 1 alone, without a fit, is ggml's q4_0.
_REACHES = (0.91, 1.0, 1.075)
_THREAD_CHUNK = 1 << 18  # Elements, whose few temporaries stay in the caches.
_DEVICE_CHUNK = 1 << 24


class Rounding:
    """The checked arguments of `op`, with their defaults. Calling it quantizes a weight of `[experts, out, in]`."""

    def __init__(self, op: str, format: str, group_size: int | None, symmetric: bool) -> None:
        is_per_channel = type(group_size) is int and group_size == WHOLE
        self._arguments = grouped(op, 3, format, None if is_per_channel else group_size, symmetric)
        self._format = FORMATS[format]
        is_narrow = self._format.bits < 8
        if is_narrow and group_size is None:
            self._arguments["block_shape"] = (1, 1, _NARROW_GROUP)
        group = self._arguments["block_shape"][-1]
        self.scheme = (format, None if group == WHOLE else group, symmetric)
        self._scale_dtype = _NARROW_SCALE if is_narrow and symmetric else None

    def storage(self, dtype: torch.dtype) -> Storage:
        """Of the codes for a weight of `dtype`."""
        scale_dtype = self._scale_dtype or wide(dtype)
        return Storage.of(QTensor.zeros((1, 1, 1), **self._arguments, scale_dtype=scale_dtype, device="meta"))

    def __call__(self, weight: Tensor) -> QTensor:
        format = self._format
        if self._scale_dtype is None or format.mantissa or weight.is_meta:
            return quantize(weight, **self._arguments, scale_dtype=self._scale_dtype)
        q = QTensor.zeros(weight.shape, **self._arguments, scale_dtype=self._scale_dtype, device=weight.device)
        length = weight.size(2)
        group = length if q.block_shape[2] == WHOLE else min(q.block_shape[2], length)
        chunk = _THREAD_CHUNK * torch.get_num_threads() if on_host(weight) else _DEVICE_CHUNK
        rows = max(chunk // length, 1)
        for expert in zip(weight, q.data, q.scale, strict=True):
            for floats, data, scale in zip(*(part.split(rows) for part in expert), strict=True):
                floats = floats.float().contiguous()
                groups = (F.pad(floats, (0, -length % group)) if length % group else floats).unflatten(1, (-1, group))
                scale.copy_(_fitted_scales(groups, format, weight.dtype))
                data.copy_(pack(_codes(groups, scale, format).flatten(1)[:, :length], format.packing))
        return q


def _fitted_scales(groups: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    """Scales with a sign, which send each group's extreme value to the side that has one code more.

    For each of `_REACHES` it rounds the group, and fits a scale to those codes by least squares. The best one wins.
    Errors are weighted by the values' squares. A plain fit has less error, but clips the large values and shrinks the
    whole weight, and moves a model's predictions no less.
    """
    half = 1 << format.bits - 1
    low = groups.amin(2)
    high = groups.amax(2)
    unit = -torch.where(high > -low, high, low)
    ratios = groups / unit.where(unit != 0, 1).unsqueeze(2)  # Within ±1, so that no square overflows.
    importance = ratios.square()
    best_fit = torch.zeros_like(unit)
    best_gain = torch.zeros_like(unit)
    for reach in _REACHES:
        steps = (ratios * (reach * half)).round_().clamp_(-half, half - 1)
        weighted = steps * importance
        overlap = (weighted * ratios).sum(2)
        fit = overlap / weighted.mul_(steps).sum(2)
        gain = fit * overlap  # What the codes take off the sum of squares.
        is_better = gain > best_gain
        best_fit = fit.where(is_better, best_fit)
        best_gain = gain.where(is_better, best_gain)
    most = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max) / half * (1 - torch.finfo(_NARROW_SCALE).eps)
    return (best_fit * unit).clamp_(-most, most)  # A group that is not finite has no fit, and 0 times that is NaN.


def _codes(groups: Tensor, scale: Tensor, format: Format) -> Tensor:
    steps = (groups / scale.float().unsqueeze(2)).nan_to_num_(0).round_()
    return steps.add_(format.centre).clamp_(format.lowest, format.highest).to(format.dtype)
