"""`QBuffer`: a `QTensor` as the state of a module."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core import checks as _checks
from .._core.dtypes import E8M0, FLOATS, INTEGERS
from .._torch_private.modules import FixedDtypeModule
from .copy import own_copy
from .formats import FORMATS
from .qtensor import QTensor, mapped

_NAMES = ("data", "scale", "zero_point", "layout")
_DTYPES = {"scale": (*FLOATS, torch.uint8), "zero_point": INTEGERS + FLOATS}


class QBuffer(FixedDtypeModule):
    """Holds a `QTensor` as buffers, so that it follows `state_dict()`, `to(device)` and safetensors.

    The buffers are `data`, `scale`, any `zero_point`, and `layout`, which names the scheme and the shape. No cast of
    the module, such as `half()`, changes them, and loading a state gives the scales that state's dtype. It shares the
    memory of `q` if each part is contiguous and fills its storage, and otherwise copies all.

    Raises:
        TypeError: `q` is not a `QTensor`.
        RuntimeError: From `load_state_dict`, for a state of another layout or with only some of the buffers. They stay
            as they are.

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
        read_only = q.read_only
        q = mapped("QBuffer", Tensor.detach, q)
        if read_only or not all(map(_fills_its_storage, (q.data, q.scale, q.zero_point))):  # Loading writes.
            q = mapped("QBuffer", own_copy, q)
        self._options = (q.format, q.block_shape, q.padding, q.is_centred)
        layout = {"format": q.format, "block_shape": q.block_shape, "shape": q.shape}
        self._layout = json.dumps(layout | {"symmetric": q.zero_point is None or q.is_centred})
        # Loaders that cast take float8 for a float like any other.
        self.register_buffer("data", q.data.view(torch.uint8) if q.data.is_floating_point() else q.data)
        self.register_buffer("scale", q.scale.view(torch.uint8) if q.scale.dtype == E8M0 else q.scale)
        self.register_buffer("zero_point", q.zero_point)
        self.register_buffer("layout", self._encoded_layout(q.device))
        self.register_load_state_dict_pre_hook(_refuse_another_layout)

    @property
    def q(self) -> QTensor:
        """It shares the buffers' memory, so `ops.quantize_into` writes to them."""
        dtype = FORMATS[self._options[0]].stored_dtype
        data = self.data.view(dtype) if dtype.is_floating_point else self.data
        scale = self.scale.view(E8M0) if self.scale.dtype == torch.uint8 else self.scale
        return QTensor(data, scale, self.zero_point, *self._options)

    def extra_repr(self) -> str:
        return repr(self.q)

    def converted(self, buffer: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
        """The layout outlasts `to_empty`, and the meta device."""
        result = super().converted(buffer, convert)
        if buffer is not self.layout or result is buffer:
            return result
        return result.copy_(self._encoded_layout(result.device) if buffer.is_meta else buffer)

    def _encoded_layout(self, device: torch.device) -> Tensor:
        return torch.tensor([*self._layout.encode()], dtype=torch.uint8, device=device)


def _fills_its_storage(part: Tensor | None) -> bool:
    return part is None or (part.is_contiguous() and part.nbytes == part.untyped_storage().nbytes())


def _refuse_another_layout(buffer: QBuffer, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Checks a state before any of it is loaded. Pickled modules hold this function's name.

    Codes of several formats have one dtype and shape, so torch alone would load them as each other. It would also load
    codes without their scales, and round what has another dtype.
    """
    given = {name: state[prefix + name] for name in _NAMES if prefix + name in state}
    if not given:
        return
    own = {name: getattr(buffer, name) for name in _NAMES if getattr(buffer, name) is not None}
    for name, part in given.items():
        dtypes = _DTYPES.get(name) or (own[name].dtype,)
        _checks.tensor("QBuffer", prefix + name, part, dtypes)
    if "layout" in given and not given["layout"].is_meta:
        layout = bytes(given["layout"].flatten().tolist()).decode(errors="replace")
        if layout != buffer._layout:
            raise RuntimeError(f"QBuffer: {prefix}layout is {layout}, expected {buffer._layout}")
    if given.keys() != own.keys():
        found, expected = (", ".join(prefix + name for name in names) for names in (given, own))
        raise RuntimeError(f"QBuffer: the state has {found}, expected {expected} together")
    for name, part in given.items():
        if part.shape != own[name].shape:
            raise RuntimeError(
                f"QBuffer: {prefix}{name} has shape {list(part.shape)}, expected {list(own[name].shape)}"
            )
    if any(part.dtype != own[name].dtype for name, part in given.items()):
        for name, part in own.items():  # All of them, or an earlier `q` would get new codes under its old scales.
            setattr(buffer, name, part.to(given[name].dtype, copy=True))
