"""The host's time for a call on the CUDA path, with no GPU: Triton's real launcher runs over a stand-in driver."""

import timeit
from collections.abc import Callable
from typing import Any

import torch

import ops
from autotune import devices
from tests.support.driver import stand_in


def main() -> None:
    data = torch.zeros(200, 16)  # Tiny, as the stand-in fills each result with zeros.
    lengths = torch.full((8,), 25)
    grad = torch.zeros(8, 16)
    q = ops.quantize(token := torch.zeros(1, 8, 1, 128), block_shape=(1, 1, 1, -1))
    calls: dict[str, Callable[[], Any]] = {
        "segment_reduce(lengths=)": lambda: ops.segment_reduce(data, "sum", lengths=lengths),
        "segment_reduce_backward": lambda: ops.segment_reduce_backward(grad, grad, data, "sum", lengths=lengths),
        "segment_softmax": lambda: ops.segment_softmax(data, lengths=lengths),
        "quantize": lambda: ops.quantize(token, block_shape=(1, 1, 1, -1)),
        "quantized_repeat": lambda: ops.quantized_repeat(q, 1, 4, 1, 1),
    }
    with stand_in("cuda:90"):
        for name, call in calls.items():
            call()
            print(f"{name:26}{min(timeit.repeat(call, number=500, repeat=15)) * 2000:6.1f} µs")
    print(f"On {devices.processor()}. Torch's ops ran on CPU tensors, and the driver's own time is left out.")


if __name__ == "__main__":
    main()
