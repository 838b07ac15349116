"""A kernel whose candidates take known times, and a workload line for it."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import torch

import autotune

SLOW = {"pause": 8}
FAST = {"pause": 0}
MIDDLE = {"pause": 4}


class Pause(NamedTuple):
    pause: int


class Toy(autotune.Kernel):
    """Doubles a tensor and then sleeps for `pause` milliseconds. `launched` lists the config of each launch."""

    def __init__(self, name="toy", candidates=(SLOW, FAST, MIDDLE), compiler="llvmlite", compute=None, **options):
        self.launched = []

        def launch(config, data):
            self.launched.append(config._asdict())
            time.sleep(config.pause / 1000)
            return data + data if compute is None else compute(data, config.pause)

        configs = [Pause(**config) for config in candidates]
        options = {"source": Path(__file__).parent} | options
        super().__init__(name, autotune.config_first(launch), configs, compiler=compiler, **options)

    def __call__(self, data):
        return self.bind(bucket(data))(data)

    def launches_of(self, data):
        self.launched.clear()
        self(data)
        return list(self.launched)

    def config(self, data):
        self(data)
        return self.launched[-1]


def bucket(data):
    return autotune.Bucket(
        data.device, {"dtype": data.dtype}, {"rows": autotune.size_bucket(len(data))}, len(data) > 16
    )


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
        if self.label != "untuned":
            autotune.kernels()["toy.llvmlite"](torch.randn(self.rows, device=device).to(self.dtype))
