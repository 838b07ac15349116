"""The host's time for a call on the GPU back end, with no GPU: Triton's real launcher runs over a stand-in driver."""

import os
import timeit
from collections.abc import Callable
from typing import Any

import torch

import ops
from autotune import devices, offline


def main() -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    data, lengths, grad = torch.zeros(12_800, 128), torch.full((512,), 25), torch.zeros(512, 128)
    q = ops.quantize(token := torch.zeros(1, 8, 1, 128), block_shape=(1, 1, 1, -1))
    calls: dict[str, Callable[[], Any]] = {
        "segment_reduce(lengths=)": lambda: ops.segment_reduce(data, "sum", lengths=lengths),
        "segment_reduce_backward": lambda: ops.segment_reduce_backward(grad, grad, data, "sum", lengths=lengths),
        "segment_softmax": lambda: ops.segment_softmax(data, lengths=lengths),
        "quantize": lambda: ops.quantize(token, block_shape=(1, 1, 1, -1)),
        "quantized_repeat": lambda: ops.quantized_repeat(q, 1, 4, 1, 1),
    }
    with ops.use_backend("triton"), offline.stand_in("cuda:90", lambda *launch: None):
        for name, call in calls.items():
            call()
            print(f"{name:26}{min(timeit.repeat(call, number=500, repeat=15)) * 2000:6.1f} µs")
    print(f"On {devices.processor()}. Torch's ops ran on CPU tensors, and the driver's own time is left out.")


if __name__ == "__main__":
    main()
