"""What it takes to hand out a tensor whose values are computed only if somebody asks for them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

_Subclass = TypeVar("_Subclass", bound=Tensor)

shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]  # False for a tensor that has none.
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
without_torch_functions = torch._C.DisableTorchFunction


def without_storage(cls: type[_Subclass], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> _Subclass:
    """A contiguous tensor of a class with a `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def swap(first: Tensor, second: Tensor) -> None:
    """`torch.utils.swap_tensors`, which refuses a tensor that a weak reference or a running `Function` refers to."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    torch._C._swap_tensor_impl(first, second)


class AutogradState(NamedTuple):
    """What decides how an op is recorded. A checkpoint works by the hooks, for which torch has no public getter."""

    is_grad_enabled: bool
    is_inference: bool
    saved_tensors_hooks: Any

    @staticmethod
    def current() -> "AutogradState":
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
        return AutogradState(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), hooks)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        now = AutogradState.current()
        with contextlib.ExitStack() as stack:
            if now.is_inference != self.is_inference:
                stack.enter_context(torch.inference_mode(self.is_inference))
            if now.saved_tensors_hooks != self.saved_tensors_hooks:
                hooks = self.saved_tensors_hooks or (Tensor.detach, lambda saved: saved)
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            yield


def call_while_tracing(function: Callable[..., None], module: torch.nn.Module, constants: tuple[str, ...]) -> None:
    """Has Dynamo call `function(module, *constants)` as it traces, with no guard and nothing in the graph.

    It would refuse a side effect inside a checkpoint. `_call` reads the arguments from this frame.
    """
    from torch._dynamo.comptime import comptime

    comptime(_call)


def _call(context: Any) -> None:
    function = context.get_local("function").as_python_constant()
    module = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker()
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    real = module.value if hasattr(module, "value") else tracer.output.get_submodule(module.module_key)
    function(real, *context.get_local("constants").as_python_constant())
