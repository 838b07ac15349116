"""The arguments of the ops behind `switch_linear`."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..quantized.qtensor import QTensor

DIFFERENTIABLE = ("x", "weight", "bias", "gates", "scale", "zero_point")
"""A backward op has a result for each of these that it takes. Bit `n` of its `wanted` asks for the `n`th."""

ROUTE = ("order", "inverse", "offsets")

TRANSPOSED = 1 << len(DIFFERENTIABLE)
"""With this bit of `wanted`, the weight's gradient is `[branches, in, out]`, which suits a transposed view."""


class Operands(NamedTuple):
    """Each op takes the leading ones: up to the gates, up to the offsets of a route, or all.

    With a `scale`, `weight` holds codes. Otherwise it holds floats, which are rounded to the dtype of `x`.
    """

    index: Tensor  # type: ignore[assignment]  # It hides the method of a tuple.
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    gates: Tensor | None
    order: Tensor | None = None
    inverse: Tensor | None = None
    offsets: Tensor | None = None
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    padding: int = 0
    format: str = ""
    block_shape: Sequence[int] = ()

    @property
    def route(self) -> tuple[Tensor | None, ...]:
        return self.order, self.inverse, self.offsets

    @property
    def whole_weight(self) -> Tensor | QTensor:
        if self.scale is None:
            return self.weight
        return QTensor(self.weight, self.scale, self.zero_point, self.format, tuple(self.block_shape), self.padding)

    def wanted(self, bits: int) -> dict[str, Tensor]:
        """The operands whose gradients these bits ask for, and which have any."""
        asked = {name: getattr(self, name) for bit, name in enumerate(DIFFERENTIABLE) if bits >> bit & 1}
        if self.scale is not None:
            asked.pop("weight", None)
        return {name: tensor for name, tensor in asked.items() if tensor is not None and tensor.is_floating_point()}
