"""The tensors of a checkpoint's files, each read only when it is asked for, and only as far as it is.

safetensors' own readers do not serve. A mapped file stays in the process's memory as it is read; the `pread` back end
reads a whole tensor for any slice of it, and no float4; and neither says which tensor a truncated file cuts.
"""

import json
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import modeling_utils

from ..._core.dtypes import E8M0

OP = "load_quantized"
_DTYPES = modeling_utils.str_to_torch_dtype | {"F8_E8M0": E8M0, "F4": torch.float4_e2m1fn_x2}
_LENGTH_BYTES = 8


class Lazy(NamedTuple):
    """A tensor that transformers can load as it does a slice of safetensors.

    Attributes:
        read: Gives a range of the first dimension, or for `None` the whole.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[range | None], Tensor]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, key: Any) -> Tensor:  # type: ignore[override]
        """For `...`, or a tuple of slices."""
        if key is ... or not self.shape:
            return self.read(None)
        return self.read(range(self.shape[0])[key[0]])[(slice(None), *key[1:])].contiguous()

    def meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


def in_memory(name: str, tensor: Tensor) -> Lazy:
    def read(rows: range | None) -> Tensor:
        return tensor if rows is None else tensor[rows.start : rows.stop]

    return Lazy(name, tuple(tensor.shape), tensor.dtype, read)


def open_files(paths: Sequence[str], weights_only: bool) -> dict[str, Lazy]:
    """All their tensors, by name."""
    tensors: dict[str, Lazy] = {}
    for path in paths:
        if not os.path.exists(path):
            raise RuntimeError(f"{OP}: {path} is missing, and with it {_first_listed(Path(path))}")
        if path.endswith(".safetensors"):
            tensors |= _open_safetensors(path)
        else:
            state = modeling_utils.load_state_dict(path, weights_only=weights_only)
            tensors |= {name: in_memory(name, tensor) for name, tensor in state.items()}
    return tensors


def _first_listed(shard: Path) -> str:
    """Of the tensors that an index beside it has in this shard."""
    indexes = [json.loads(path.read_bytes()) for path in shard.parent.glob("*.index*.json")]
    names = (name for index in indexes for name, file in index["weight_map"].items() if file == shard.name)
    return min(names, default="its tensors")


def _open_safetensors(path: str) -> dict[str, Lazy]:
    """A file is the length of its header, that header as JSON, and the tensors' bytes."""
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        start = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
        try:
            header = json.loads(file.read(start - _LENGTH_BYTES) if start <= size else b"")
            entries: list[Any] = [
                (*map(int, entry["data_offsets"]), name, entry["dtype"], tuple(map(int, entry["shape"])))
                for name, entry in header.items()
                if name != "__metadata__"
            ]
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise RuntimeError(f"{OP}: {path} is damaged: it has no header of safetensors") from error
    tensors = {}
    end = 0
    for first, last, name, dtype_name, shape in sorted(entries):
        if dtype_name not in _DTYPES:
            raise RuntimeError(f"{OP}: {name} has the dtype {dtype_name}, expected one of {', '.join(_DTYPES)}")
        dtype = _DTYPES[dtype_name]
        if dtype == torch.float4_e2m1fn_x2:  # The header counts codes, and torch pairs of them.
            shape = (*shape[:-1], shape[-1] // 2)
        if first != end or last - first != math.prod(shape) * dtype.itemsize:
            raise RuntimeError(f"{OP}: {path} is damaged: the place of {name} does not fit its shape {list(shape)}")
        if start + last > size:
            raise RuntimeError(f"{OP}: {path} is truncated: it ends before {name} does")
        tensors[name] = _in_file(path, start + first, name, shape, dtype)
        end = last
    return tensors


def _in_file(path: str, offset: int, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Lazy:
    def read(rows: range | None) -> Tensor:
        tensor = torch.empty(shape if rows is None else (len(rows), *shape[1:]), dtype=dtype, device="cpu")
        with open(path, "rb") as file:
            file.seek(offset + (rows.start * math.prod(shape[1:]) * dtype.itemsize if rows else 0))
            if file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != tensor.nbytes:
                raise RuntimeError(f"{OP}: {path} is truncated: it ends before {name} does")
        return tensor

    return Lazy(name, shape, dtype, read)
