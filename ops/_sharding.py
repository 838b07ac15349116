"""Gives an op its sharding rule when it first meets a DTensor.

`torch.distributed.tensor` is slow to import, so `import ops` cannot register the rules. Instead each op has a kernel
for the `Python` dispatch key, which a call reaches only on its way to a tensor subclass or a mode. Plain tensors never
get there, and DTensors always do: also compiled, and under `inference_mode`.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

_lock = threading.Lock()


def is_sharded(value: Any) -> bool:
    """Whether `value` is a DTensor. Whoever has one has imported its module."""
    return type(value) is not torch.Tensor and isinstance(
        value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    )


def register_on_first_use(library: torch.library.Library, op: Any, fake: Callable[..., Any]) -> None:
    to_subclass: Any = torch.library.get_kernel(op, "Python")
    registered: set[type] = set()

    def register(kind: type) -> None:
        from ._sharding_call import dispatch

        with _lock:
            if kind not in registered:
                torch.library.register_torch_dispatch(op, kind, functools.partial(dispatch, fake), lib=library)
                registered.add(kind)

    def kernel(keys: Any, *args: Any) -> Any:
        for arg in args:
            for value in arg if type(arg) is list else (arg,):
                if type(value) not in registered and is_sharded(value):
                    register(type(value))
        return to_subclass.call_boxed(keys, *args)

    library.impl(op, kernel, "Python", with_keyset=True)
