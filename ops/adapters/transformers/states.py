"""The keys and values that a layer of the cache hands out. Each type acts as the floats would, or raises."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._torch_private.tensors import pytree, version_of
from ...quantized.dequantize import dequantize
from ...quantized.qtensor import QTensor

READ_ONLY = "QuantizedCache: keys and values are read-only copies of the codes; change them with update() and crop()"


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(*states: Tensor) -> Tensor:
        return states[0].new_zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise RuntimeError(
            "QuantizedCache: keys and values were rounded to codes, so no gradient can reach them; "
            "train with a DynamicCache or with none"
        )


def gradient_guard(keys: Tensor, values: Tensor) -> Tensor:
    """A zero to add to what is made from the codes. A backward raises there, where it would skip keys and values."""
    earlier_tokens = keys.new_zeros(()).requires_grad_()
    return _NoGradient.apply(keys, values, earlier_tokens)


def dequantized(codes: QTensor, dtype: torch.dtype, guard: Tensor | None) -> Tensor:
    floats = dequantize(codes, dtype)
    return floats if guard is None else floats + guard


class LazyStates:
    """Codes on their way to our attention. To any other code they are their floats, which are made on first use."""

    def __init__(self, codes: QTensor, dtype: torch.dtype, guard: Tensor | None) -> None:
        self.codes = codes
        self.dtype = dtype
        self.guard = guard
        self._floats: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def is_unread(self) -> bool:
        """Floats that were handed out may have been written to."""
        return self._floats is None

    def floats(self) -> Tensor:
        if self._floats is None:
            self._floats = dequantized(self.codes, self.dtype, self.guard)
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

    @staticmethod
    def of(codes: QTensor, dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):  # Inference tensors do not count their writes.
            return dequantize(codes, dtype).as_subclass(ReadOnly)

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
