"""`QBuffer`: a `QTensor` as the state of a module."""

import json
from typing import Any

import torch
from torch import Tensor

from .._core import checks as _checks
from .formats import FORMATS
from .qtensor import QTensor


class QBuffer(torch.nn.Module):
    """Holds a `QTensor` as buffers, so that it follows `state_dict()`, `to(device)` and safetensors.

    The buffers are `data`, `scale`, any `zero_point`, and `layout`, which names the scheme and the shape. A cast of
    the module, such as `half()`, converts float scales and zero points, and never the codes. The scales of `int32` and
    `float8_e5m2` codes are often too small for float16.

    Raises:
        TypeError: `q` is not a `QTensor`.
        RuntimeError: From `load_state_dict`, for a state of another layout. The buffers stay as they are.

    Example:
        >>> buffer = ops.QBuffer(ops.QTensor.zeros((2,), "int4", block_shape=(-1,)))
        >>> _ = buffer.load_state_dict(ops.QBuffer(ops.quantize(torch.tensor([7.0, -2.0]), "int4")).state_dict())
        >>> ops.dequantize(buffer.q)
        tensor([ 7., -2.])
    """

    data: Tensor
    scale: Tensor
    zero_point: Tensor | None
    layout: Tensor

    def __init__(self, q: QTensor) -> None:
        super().__init__()
        if not isinstance(q, QTensor):
            raise _checks.wrong_type("QBuffer", "q", q, "a QTensor")
        q._check("QBuffer")
        q = (q.clone() if q._borrows_scales else q)._map(lambda part: part.detach().contiguous())  # Loading writes.
        self._options = (q.format, q.block_shape, q._padding, q._is_centred)
        layout = {"format": q.format, "block_shape": q.block_shape, "shape": q.shape}
        self._layout = json.dumps(layout | {"symmetric": q.zero_point is None or q._is_centred})
        # A module's casts take float8 for a float like any other.
        self.register_buffer("data", q.data.view(torch.uint8) if q.data.is_floating_point() else q.data)
        self.register_buffer("scale", q.scale)
        self.register_buffer("zero_point", q.zero_point)
        self.register_buffer("layout", torch.tensor([*self._layout.encode()], dtype=torch.uint8, device=q.device))
        self.register_load_state_dict_pre_hook(_refuse_another_layout)

    @property
    def q(self) -> QTensor:
        """It shares the buffers' memory, so `ops.quantize_into` writes to them."""
        dtype = FORMATS[self._options[0]].stored_dtype
        data = self.data.view(dtype) if dtype.is_floating_point else self.data
        return QTensor(data, self.scale, self.zero_point, *self._options)

    def extra_repr(self) -> str:
        return repr(self.q)


def _refuse_another_layout(buffer: QBuffer, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Codes of several formats have one dtype and shape, so torch alone would load them as each other."""
    if (layout := state.get(f"{prefix}layout")) is None or layout.is_meta:
        return
    if (given := bytes(layout.tolist()).decode()) != buffer._layout:
        raise RuntimeError(f"QBuffer: {prefix}layout is {given}, expected {buffer._layout}")


def holds_own_layout(buffer: QBuffer) -> bool:
    """For a loader that sets the buffers itself."""
    return buffer.layout.is_meta or bytes(buffer.layout.tolist()) == buffer._layout.encode()
