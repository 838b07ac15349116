"""`Codes`: one quantized weight of an experts module, held so that it goes wherever a float weight goes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core.sharding import is_sharded
from ..._torch_private.fsdp import allow_integer_parameters
from ..._torch_private.tensors import pytree
from ...quantized.buffer import QBuffer
from ...quantized.formats import FORMATS, WHOLE, padding_of, scale_shape, stored_shape
from ...quantized.qtensor import QTensor

_PARTS = ("data", "scale", "zero_point")

allow_integer_parameters()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Storage(NamedTuple):
    """All about a quantized weight but its shape and its values, as JSON holds it.

    Attributes:
        group_size: How many inputs share a scale, or `None` for all.
        group_rows: How many outputs do.
        zero_point_dtype: `None` where there are no zero points.
    """

    format: str
    group_size: int | None
    symmetric: bool
    group_rows: int | None
    scale_dtype: str
    zero_point_dtype: str | None

    @staticmethod
    def of(q: QTensor) -> "Storage":
        group_rows, group_size = (None if block == WHOLE else block for block in q.block_shape[1:])
        symmetric = q.zero_point is None or q.is_centred
        zero_point_dtype = None if q.zero_point is None else _name(q.zero_point.dtype)
        return Storage(q.format, group_size, symmetric, group_rows, _name(q.scale.dtype), zero_point_dtype)

    def frame(self, shape: tuple[int, ...]) -> QTensor:
        """A weight of `[experts, out, in]` on the meta device, for a loader to fill."""
        format = FORMATS[self.format]
        block_shape = (1, self.group_rows or WHOLE, self.group_size or WHOLE)
        data = torch.empty(stored_shape(shape, format.packing), dtype=format.stored_dtype, device="meta")
        scale = data.new_empty(scale_shape(shape, block_shape), dtype=getattr(torch, self.scale_dtype))
        zero_point = None
        if self.zero_point_dtype is not None:
            zero_point = torch.empty_like(scale, dtype=getattr(torch, self.zero_point_dtype))
        is_centred = self.symmetric and zero_point is not None
        return QTensor(data, scale, zero_point, self.format, block_shape, padding_of(shape, format.packing), is_centred)


class Codes(QBuffer):
    """A `QBuffer` of shape `[experts, out, in]` whose codes, scales and zero points are frozen parameters.

    FSDP2, expert parallelism and accelerate move parameters, and leave buffers whole on every device. Each part has
    the experts on its first dimension, so any cut between experts is a cut between blocks.
    """

    is_expert_parallel = False

    def __init__(self, q: QTensor) -> None:
        super().__init__(q)
        if q.ndim != 3 or q.block_shape[0] != 1:
            raise RuntimeError(f"the weight of experts must be [experts, out, in] with scales for each expert, got {q}")
        for name in _PARTS:
            if (part := getattr(self, name)) is not None:
                setattr(self, name, nn.Parameter(part, requires_grad=False))

    def __setattr__(self, name: str, value: Any) -> None:
        """Like a buffer, a part may be given a plain tensor."""
        if name in vars(self).get("_parameters", ()) and not isinstance(value, nn.Parameter):
            value = nn.Parameter(value, requires_grad=False)
        super().__setattr__(name, value)

    def forward(self) -> QTensor:
        """The codes of this rank's experts. accelerate wraps this method to fetch what it has offloaded."""
        return pytree.tree_map(_local, self.q) if self.is_expert_parallel else self.q

    def check_layout(self, path: str, layout: Tensor) -> None:
        """For transformers, which sets the parts itself, past the checks of `load_state_dict`."""
        if not layout.is_meta and bytes(layout.tolist()) != self._layout.encode():
            raise RuntimeError(f"from_pretrained: the files hold no {path} in the scheme of their config.json")

    def finish_loading(self) -> None:
        """transformers makes each float that it loads trainable, and a shard on the CPU a view of the whole tensor."""
        for name, part in list(self.requires_grad_(False).named_parameters()):
            if is_sharded(part) and _local(part).untyped_storage().nbytes() > _local(part).nbytes:
                setattr(self, name, part.clone())

    def shard(self, mesh: Any) -> None:
        """Keeps this rank's experts alone."""
        from torch.distributed.tensor import Shard, distribute_tensor

        for name, part in list(self.named_parameters()):
            setattr(self, name, distribute_tensor(part.detach(), mesh, [Shard(0)], src_data_rank=None).detach())
        self.is_expert_parallel = True

    @staticmethod
    def from_shard(q: QTensor, mesh: Any) -> "Codes":
        """From the codes of this rank's experts."""
        from torch.distributed.tensor import DTensor, Shard

        codes = Codes(Storage.of(q).frame((q.shape[0] * mesh.size(), *q.shape[1:])))
        for name, part in Codes(q).named_parameters():
            setattr(codes, name, DTensor.from_local(part.detach(), mesh, [Shard(0)]))
        codes.layout = codes._encoded_layout(q.device)
        codes.is_expert_parallel = True
        return codes


def _local(part: Any) -> Tensor:
    return part.to_local()
