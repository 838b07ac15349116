"""The keys and values that a layer of the cache hands out. Each type acts as the floats would, or raises."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autotune.gpus import on_host

from ..._torch_private.tensors import assert_on_device, pytree, version_of
from ...attention.backends.portable_cache import read
from .storage import Storage

READ_ONLY = "QuantizedCache: keys and values are read-only copies of the codes; change them with update() and crop()"
_OUTDATED = "QuantizedCache: the cache has changed since update() gave these keys or values; clone() them to keep them"
_NO_GRADIENT = (
    "QuantizedCache: keys and values were rounded to codes, so no gradient can reach them; "
    "train with a DynamicCache or with none"
)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(total: Tensor) -> Tensor:
        return torch.zeros_like(total)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        """The compiler traces a backward that may never run, so there the error is part of the graph."""
        if not torch.compiler.is_compiling():
            raise RuntimeError(_NO_GRADIENT)
        assert_on_device(grad.abs() < 0, _NO_GRADIENT)  # It reads `grad`, or else it could move to the forward.
        return grad * torch.nan


def gradient_guard(*states: Tensor) -> Tensor:
    """A zero to add to what is made from the codes. A backward raises there, where it would skip `states`."""
    total = states[0].new_zeros(())
    if not any(each.requires_grad for each in states):
        total.requires_grad_()  # It stands for earlier tokens.
    for each in states:
        total = total + each[None][:0].sum().to(total.dtype)
    return _NoGradient.apply(total)


class Visible:
    """The positions `first` to `end` of a layer's buffers. A step's queries see at most the last `span` tokens.

    The layer holds `end` tokens, or `position` if that is given. `floats` has the keys and values once they are read.
    """

    def __init__(
        self,
        storage: Storage,
        format: str,
        position: Tensor | None,
        first: int,
        end: int,
        span: int,
        guard: Tensor | None,
        floats: tuple[Tensor, Tensor] | None,
    ) -> None:
        self.storage = storage
        self.version = storage.version if position is None else None  # A fixed size shows later writes.
        self.layout = storage.layout
        self.buffers = storage.buffers
        self.format = format
        self.position = position
        self.first = first
        self.end = end
        self.span = span
        self.guard = guard
        self.floats = floats

    def read(self) -> tuple[Tensor, Tensor]:
        if self.floats is None:
            if self.version is not None and self.version != self.storage.version:
                raise RuntimeError(_OUTDATED)
            length = self.end if self.position is None else self.position
            if isinstance(length, Tensor) and not torch.compiler.is_compiling() and on_host(length):
                length = int(length)
            self.floats = read(self.layout, self.buffers, self.first, self.end, length, self.layout.dtype)
        return self.floats


class LazyStates:
    """Keys (`side` 0) or values on their way to our attention. To other code they are floats, made on first use."""

    def __init__(self, visible: Visible, side: int, dtype: torch.dtype) -> None:
        self.visible = visible
        self.side = side
        self.dtype = dtype
        self._floats: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        visible = self.visible
        features = visible.layout.value_features if self.side else visible.layout.key_features
        return torch.Size((*visible.buffers.recent.shape[:2], visible.end - visible.first, features))

    @property
    def ndim(self) -> int:
        return 4

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @property
    def device(self) -> torch.device:
        return self.visible.buffers.recent.device

    def floats(self) -> Tensor:
        if self._floats is None:
            floats = self.visible.read()[self.side].to(self.dtype)
            self._floats = floats if self.visible.guard is None else floats + self.visible.guard
        return self._floats

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Layers that share keys move them to their own device, which is mostly the same."""
        if len(args) == 1 and not kwargs and isinstance(args[0], torch.device) and args[0] == self.device:
            return self
        return self.floats().to(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.floats(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map(as_floats, (args, kwargs or {}))
        return function(*args, **kwargs)


def as_floats(states: Any) -> Any:
    return states.floats() if isinstance(states, LazyStates) else states


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.floats(), name)(*map(as_floats, args))


_ARITHMETIC = [side + name for name in ("add", "sub", "mul", "truediv", "matmul", "pow") for side in ("", "r")]
for _name in (*_ARITHMETIC, "eq", "ne", "lt", "le", "gt", "ge", "neg", "len", "getitem", "setitem"):
    setattr(LazyStates, f"__{_name}__", _operator(f"__{_name}__"))


class ReadOnly(Tensor):
    """A dequantized copy. A write to it or to a view of it raises, because it would not reach the codes."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        copies = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, ReadOnly)]
        with torch.DisableTorchFunctionSubclass():
            versions = [version_of(each) for each in copies]
            result = function(*args, **(kwargs or {}))
            if versions != [version_of(each) for each in copies] or function == Tensor.data.__set__:  # type: ignore[attr-defined]
                raise RuntimeError(READ_ONLY)
            if function in (Tensor.numpy, Tensor.__array__):
                result.flags.writeable = False

            def protected(leaf: Any) -> Any:
                is_view = type(leaf) is Tensor and any(_share_memory(leaf, each) for each in copies)
                return leaf.as_subclass(ReadOnly) if is_view else leaf

            return pytree.tree_map(protected, result) if type(result) in (tuple, list) else protected(result)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def _share_memory(one: Tensor, other: Tensor) -> bool:
    return one.layout == torch.strided and one.untyped_storage() is other.untyped_storage()
