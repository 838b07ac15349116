"""The private parts of torch that op registration relies on, each with its reason."""

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad

# `register_autograd` makes `torch.func.grad` raise and `jvp` return zeros. The function class that functorch builds
# for itself works at one level of its stack, so from the Autograd key it serves every transform.
SingleLevelFunction = torch.autograd.function._SingleLevelFunction
allow_single_level_functions = torch._functorch.utils.enable_single_level_autograd_function
forward_gradients_enabled = forward_ad._set_fwd_grad_enabled

# An Autograd kernel passes the call on below autograd; there is no public way to.
below_autograd = torch._C._AutoDispatchBelowAutograd
KEYS_BELOW_AUTOGRAD = torch._C._after_autograd_keyset
any_requires_grad = torch._C._any_requires_grad  # type: ignore[attr-defined]

_ORDINARY_KEYS = frozenset(
    (DispatchKeySet(device) | DispatchKeySet(autograd)).raw_repr()
    for device, autograd in ((DispatchKey.CPU, DispatchKey.AutogradCPU), (DispatchKey.CUDA, DispatchKey.AutogradCUDA))
)


def only_device_is_left(keys: DispatchKeySet) -> bool:
    """Whether no mode, subclass or transform lies between the Autograd kernel and the device's own."""
    return keys.raw_repr() in _ORDINARY_KEYS


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, which `requires_grad` does not show."""
    return forward_ad._current_level >= 0


def in_transform() -> bool:
    """Whether the call is inside `vmap`, `grad` or another `torch.func` transform."""
    return torch._C._are_functorch_transforms_active()
