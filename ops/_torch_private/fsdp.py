"""Lets an older FSDP2 shard integer parameters, as that of torch 2.14 does. Nothing changes for any others."""

import types
from typing import Any

import torch
from torch import Tensor, nn

# It makes each shard a trainable parameter before it freezes it, which integers refuse. Mixed precision casts them.
REFUSES_INTEGERS = torch.__version__ < "2.14"


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _parameter(data: Tensor, requires_grad: bool = True) -> nn.Parameter:
    return nn.Parameter(data, requires_grad and _is_inexact(data))


def allow_integer_parameters() -> None:
    if not (REFUSES_INTEGERS and torch.distributed.is_available()):
        return
    from torch.distributed.fsdp._fully_shard import _fsdp_param

    module: Any = _fsdp_param
    choose_dtypes = module.FSDPParam.init_dtype_attrs

    def init_dtype_attrs(self: Any, *args: Any, **kwargs: Any) -> None:
        choose_dtypes(self, *args, **kwargs)
        if not _is_inexact(self.sharded_param):
            self.param_dtype = None

    module.FSDPParam.init_dtype_attrs = init_dtype_attrs
    module.nn = types.SimpleNamespace(**vars(nn) | {"Parameter": _parameter})
