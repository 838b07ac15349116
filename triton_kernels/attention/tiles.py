"""Fits the tiles of a decoding kernel to a GPU."""

from typing import Any, NamedTuple

import torch

from ..launch import all_registers, power_of_two
from ..targets import LEAST_SIDE, gpu_of

MAX_FEATURES = 256
_QUERY_BYTES = 8192  # Of a tile of rows with 128 features or more. With more, registers spill.
_MAX_SCALES = 64  # And zero points, of a token. More take half of those registers, and twice as many half the tokens.
_MAX_SCALAR_ROWS = 4
_SCALAR_PRODUCTS = 32  # That a thread holds at once, without tensor cores.
_LEAST_TOKENS = 4  # The codes of one byte.


class Config(NamedTuple):
    tile: int  # Tokens, for 16 rows of 128 features in 16 bits.
    programs: int  # About so many, if there are tokens enough.
    num_warps: int


class Queries(NamedTuple):
    """What a launcher is specialised for, besides the layout of the keys and values."""

    device: torch.device
    dtype: torch.dtype
    rows: int  # About so many queries share a KV head.
    mask_dtype: torch.dtype | None
    causal: bool


class Tiles(NamedTuple):
    rows: int
    tokens: int
    precision: str
    num_warps: int
    num_stages: int

    def constants(self) -> dict[str, Any]:
        """For a `Launcher`."""
        options = {"num_warps": self.num_warps, "num_stages": self.num_stages, **all_registers()}
        return {"ROWS": self.rows, "TILE": self.tokens, "PRECISION": self.precision, **options}


def padded(features: int) -> int:
    return max(power_of_two(features), LEAST_SIDE)


def fit(config: Config, queries: Queries, features: int, scales: int, token_bytes: int) -> Tiles:
    """The largest tiles within `config` that the GPU can hold, in its registers and in its shared memory.

    A token has up to `features` in its key and in its value, and loads so many `scales` and `token_bytes` in all.
    """
    gpu = gpu_of(queries.device)
    itemsize = queries.dtype.itemsize
    mask_bytes = 1 if queries.mask_dtype is None else queries.mask_dtype.itemsize
    rows = power_of_two(queries.rows)
    width = padded(features)
    max_rows = _QUERY_BYTES // (max(width, 128) * itemsize)
    if scales > _MAX_SCALES:
        max_rows //= 2
    if not gpu.has_tensor_cores or max_rows < LEAST_SIDE:
        rows = min(rows, _MAX_SCALAR_ROWS)
        tokens = _SCALAR_PRODUCTS * 32 * config.num_warps // (max(rows, 2) * width)
        return Tiles(rows, min(max(tokens, _LEAST_TOKENS), config.tile), "scalar", config.num_warps, 1)
    # Three products of TensorFloat-32 are as exact as one of float32, and take each operand in two halves.
    precision = "tf32x3" if gpu.has_tf32 else "ieee"
    operand_bytes = 8 if itemsize == 4 and gpu.has_tf32 else itemsize
    rows = min(max(rows, LEAST_SIDE), max_rows)
    tokens = max(config.tile * max_rows // (2 * rows) >> (scales > 2 * _MAX_SCALES), LEAST_SIDE)
    if features < width:  # Their masks take registers too.
        rows = LEAST_SIDE
    stages = 3 if gpu.has_tf32 else 2  # Triton's defaults, for NVIDIA and for AMD.

    def shared_bytes() -> int:
        operands = (rows * width + tokens * width + rows * tokens) * operand_bytes
        return operands + (stages - 1) * tokens * token_bytes + rows * tokens * mask_bytes

    while shared_bytes() > gpu.shared_bytes and stages > 1:
        if tokens > LEAST_SIDE:
            tokens //= 2
        else:
            stages -= 1
    return Tiles(rows, tokens, precision, config.num_warps, stages)
