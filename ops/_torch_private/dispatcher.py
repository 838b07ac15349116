"""What the registration of ops relies on."""

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._C._dynamo import eval_frame, guards
from torch.autograd import forward_ad
from torch.utils import _pytree


class SingleLevelFunction(torch.autograd.function._SingleLevelFunction):
    """The base of every op's autograd, as `register_autograd` makes `torch.func.grad` raise and `jvp` return zeros.

    This class of functorch's works at one level of its stack, so from the Autograd key it serves every transform.
    """

    # Compiled autograd asks a function for this, and only the public class has it.
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


allow_single_level_functions = torch._functorch.utils.enable_single_level_autograd_function
forward_gradients_enabled = forward_ad._set_fwd_grad_enabled

# An Autograd kernel passes the call on below autograd; there is no public way to.
# Views are not tracked there either, so a result that is a view of a temporary may still be edited in place.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
KEYS_BELOW_AUTOGRAD = torch._C._after_autograd_keyset
_any_requires_grad = torch._C._any_requires_grad  # type: ignore[attr-defined]

_ORDINARY_KEYS = frozenset(
    (DispatchKeySet(device) | DispatchKeySet(autograd)).raw_repr()
    for device, autograd in ((DispatchKey.CPU, DispatchKey.AutogradCPU), (DispatchKey.CUDA, DispatchKey.AutogradCUDA))
)


def only_device_is_left(keys: DispatchKeySet) -> bool:
    """Whether no mode, subclass or transform lies between the Autograd kernel and the device's own."""
    return keys.raw_repr() in _ORDINARY_KEYS


_keys_of = torch._C._dispatch_keys
_switched_on = torch._C._dispatch_tls_local_include_set
is_profiling = torch._C._autograd._profiler_enabled
_is_overridden = torch._C._has_torch_function
_USUALLY_ON = DispatchKeySet(DispatchKey.BackendSelect), DispatchKeySet(DispatchKey.ADInplaceOrView)
_PLAIN_THREADS = frozenset(keys.raw_repr() for keys in (_USUALLY_ON[0], _USUALLY_ON[0] | _USUALLY_ON[1]))
PLAIN_TENSORS = frozenset(
    keys.raw_repr()
    for device in ("CPU", "CUDA")
    for inference in [
        DispatchKeySet(getattr(DispatchKey, device)) | DispatchKeySet(getattr(DispatchKey, f"Autocast{device}"))
    ]
    for keys in (inference, inference | _USUALLY_ON[1] | DispatchKeySet(getattr(DispatchKey, f"Autograd{device}")))
)


has_function_mode = torch._C._is_torch_function_mode_enabled
is_deterministic = torch._C._get_deterministic_algorithms
profiled_as = torch._C._profiler._RecordFunctionFast  # Shows in a profile as the dispatcher's own range does.


def is_idle(args: Sequence[Any]) -> bool:
    """Whether the dispatcher would do nothing for a call but run its Autograd kernel and then the device's.

    Every mode, transform and tracer switches a key on for the thread, and every subclass, lazy conjugate and sparse
    layout adds one to its tensor. Only `__torch_function__` works otherwise. A subclass's counts even while it is
    switched off, as it is inside itself, since no guard could tell that from a user's next call.
    """
    is_symbolic = any(isinstance(arg, torch.SymInt | torch.SymFloat) for arg in args)
    subclasses = [type(arg) for arg in args if isinstance(arg, torch.Tensor) and type(arg) is not torch.Tensor]
    has_own_function = any(each.__torch_function__ is not torch._C._disabled_torch_function_impl for each in subclasses)
    return not (is_symbolic or has_own_function or _is_overridden(args)) and has_plain_keys(args)


def has_plain_keys(args: Sequence[Any]) -> bool:
    """`is_idle`, but for `__torch_function__`, whose mode `torch.set_default_device` leaves on."""
    if _switched_on().raw_repr() not in _PLAIN_THREADS:
        return False
    return all(_keys_of(arg).raw_repr() in PLAIN_TENSORS for arg in args if isinstance(arg, torch.Tensor))


_WRAPPERS = functools.reduce(
    operator.or_,
    (
        DispatchKeySet(torch._C._dispatch_key_parse(name)).raw_repr()
        for name in ("Python", "FuncTorchBatched", "FuncTorchGradWrapper", "Batched", "Functionalize", "ZeroTensor")
    ),
)


def has_own_memory(tensor: torch.Tensor) -> bool:
    """Whether a dense tensor's elements should be in its storage. A wrapper is unwrapped before any kernel runs."""
    return not _keys_of(tensor).raw_repr() & _WRAPPERS and (tensor.is_cpu or tensor.is_cuda)


def guard(tensors: Sequence[torch.Tensor], sizes: Any, strides: Any) -> Callable[..., bool]:
    """Tells distinct tensors with the same types, dtypes, devices, `requires_grad` and dispatch keys, the thread's
    included, and with each of these sizes and strides that is not `None`.

    It is Dynamo's, and takes a fifth of the time of asking in Python. It overlooks the dispatch modes that Dynamo
    does, such as `FakeTensorMode` and that of selective checkpointing.
    """
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keeps Dynamo out of `function` and all it calls, as when `backward()` runs inside a compiled function.

    `torch.compiler.disable` would import Dynamo, and cost a microsecond on each call.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def needs_autograd(args: Sequence[Any]) -> bool:
    """Whether a call has to be recorded. In forward mode tensors may carry tangents, which `requires_grad` hides."""
    return (torch.is_grad_enabled() and _any_requires_grad(*args)) or forward_ad._current_level >= 0


def records_autograd(args: Sequence[Any]) -> bool:
    """The same for a call that skips the dispatcher, which may be below its Autograd key, as inside a mode."""
    return needs_autograd(args) and not torch._C._dispatch_tls_is_dispatch_key_excluded(
        DispatchKey.AutogradFunctionality
    )


def put_in_front(op: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Has calls of `op`, as Inductor's code and exported programs make them, run `wrap(the dispatcher's entry)`.

    torch swaps this attribute too, for a dispatcher of its own. In 2.11 it is the op's hash, so do this first.
    """
    op._op = wrap(op._op)


def in_forward_mode() -> bool:
    """Whether the call is inside `forward_ad.dual_level`, as under `jvp`, `jacfwd` and `hessian`."""
    return forward_ad._current_level >= 0


in_transform = torch._C._are_functorch_transforms_active  # Inside `vmap`, `grad` or another of `torch.func`.
count_dispatch_modes = torch._C._len_torch_dispatch_stack


_has_levels = torch._C._functorch.is_legacy_batchedtensor


def _innermost_level(tensor: torch.Tensor) -> tuple[int, int]:
    """With its batch size. No function tells a tensor's levels, but one that it lacks comes off as a new dimension."""
    level = -1
    while _has_levels(tensor):
        level += 1
        tensor = torch._remove_batch_dim(tensor, level, 1, 0)
    return level, tensor.size(0)


def under_legacy_vmap(rule: Callable[..., tuple[Any, Any]], *args: Any) -> Any:
    """Runs a `torch.library.register_vmap` rule for the older vmap, that of `jacobian(vectorize=True)`.

    Its own fallback refuses optional results and lists. The innermost level comes off first, as it must go back last.
    """
    remove = torch._remove_batch_dim
    batched = [leaf for leaf in _pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor) and _has_levels(leaf)]
    level, size = max(map(_innermost_level, batched))
    dims = _pytree.tree_map(lambda leaf: 0 if any(leaf is each for each in batched) else None, args)
    physical = _pytree.tree_map(lambda leaf, dim: leaf if dim is None else remove(leaf, level, size, 0), args, dims)
    results, _ = rule(types.SimpleNamespace(batch_size=size), dims, *physical)
    return _pytree.tree_map_only(torch.Tensor, lambda result: torch._add_batch_dim(result, 0, level), results)


_HAS_EXPORTING_FLAG = hasattr(torch.compiler, "_is_exporting_flag")  # torch 2.16 has none.


def is_exporting() -> bool:
    """Dynamo 2.11 takes `torch.compiler.is_exporting()` for true also under `torch.compile`."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORTING_FLAG else torch.compiler.is_exporting()


is_autocasting = torch._C._is_any_autocast_enabled


without_autocast = torch._C._DisableAutocast  # For all devices, and quicker than `torch.autocast(enabled=False)`.


is_jit_tracing = torch._C._get_tracing_state  # Dynamo knows it too, and `torch.jit.is_tracing` is slower.


@contextlib.contextmanager
def jit_trace_paused() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def argument_defaults(op: Any) -> tuple[Any, ...]:
    """`None` for an argument that has none. The dispatcher leaves out trailing arguments that have theirs."""
    return tuple(argument.default_value for argument in op._schema.arguments)


def with_empty_lists(op: Any, values: Sequence[Any]) -> list[Any]:
    """AOTInductor passes `None` for an empty list."""
    return [
        [] if value is None and isinstance(argument.type, torch.ListType) else value
        for argument, value in zip(op._schema.arguments, values, strict=True)
    ]


def unregister(library: torch.library.Library) -> None:
    """Dropping a library would leave the moment to the garbage collector."""
    library._destroy()
