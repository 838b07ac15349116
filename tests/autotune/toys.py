"""A kernel whose candidates take known times, and a workload line for it."""

import sys
import time
from dataclasses import dataclass
from typing import Literal

import torch

import autotune

SLOW, FAST, MIDDLE = {"pause": 8}, {"pause": 0}, {"pause": 4}


class Toy(autotune.Kernel):
    """Doubles a tensor and then sleeps for `pause` milliseconds. `launched` lists the config of each launch."""

    def __init__(self, name="toy", candidates=(SLOW, FAST, MIDDLE), compiler="numba", sources=(), compute=None):
        self.launched = []

        def launch(data, **config):
            self.launched.append(config)
            if config.get("pause"):
                time.sleep(config["pause"] / 1000)
            return data + data if compute is None else compute(data, **config)

        sources = sources or [sys.modules[__name__]]
        super().__init__(name, launch, compiler=compiler, candidates=candidates, bucket=_bucket, sources=sources)

    def launches_of(self, data):
        self.launched.clear()
        self(data)
        return list(self.launched)


def _bucket(data):
    return {"dtype": data.dtype, "rows": autotune.size_bucket(len(data))}


@dataclass(frozen=True, kw_only=True)
class ToyLine:
    rows: int
    dtype: torch.dtype = torch.float32
    reduce: Literal["sum", "max"] = "sum"
    shape: tuple[int, ...] = ()
    limit: int | None = 5
    backward: bool = False
    label: str = ""

    def __post_init__(self):
        if self.rows < 0:
            raise ValueError(f"rows must not be negative, got {self.rows}")

    def nbytes(self):
        return self.rows * self.dtype.itemsize

    def run(self, device):
        if self.label == "broken":
            raise RuntimeError("this line is broken")
        autotune.kernels()["toy"](torch.randn(self.rows, device=device).to(self.dtype))
