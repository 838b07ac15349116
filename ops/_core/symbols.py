"""Stand-ins for a call's tensors and numbers, which record what a declaration or a plan asks of them.

This is Dynamo's idea of guards, for sizes alone. Arithmetic on a `Symbol` builds an expression. Whatever turns one into
a plain value, such as a comparison, records that the answer must be the same for a later call to share the plan. So no
plan can rely on a size that nothing checks.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .steps import step


class Trace:
    """The lines of a plan's function so far, and the constants that they name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self.is_open = True
        self._seen: set[str] = set()
        self._names: dict[str, str] = {}

    def constant(self, value: Any) -> str:
        """Only integers are written out, so no text of a user's ever becomes code."""
        if value is None or type(value) in (bool, int):
            return f"({value})" if value is not None and value < 0 else str(value)
        name = f"_c{len(self.constants)}"
        self.constants[name] = value
        return name

    def write(self, line: str) -> None:
        if not self.is_open:
            raise RuntimeError("fanout-ops: a plan kept a symbolic size; pin it with int(), or pass it to a step")
        if line not in self._seen:
            self._seen.add(line)
            self.lines.append(line)

    def variable(self, expression: str) -> str:
        name = self._names.setdefault(expression, f"_v{len(self._names)}")
        self.write(f"{name} = {expression}")
        return name

    def require(self, condition: str, outcome: bool = True) -> bool:
        self.write(f"if {'not ' * outcome}({condition}): return _MISS")
        return outcome


def _arithmetic(sign: str, apply: Callable[[Any, Any], Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, Symbol | int | float):
            return NotImplemented
        left, right = map(_resolved, (other, self) if is_reflected else (self, other))
        if not isinstance(left, Symbol) and not isinstance(right, Symbol):
            return apply(left, right)
        if type(right) is int and (sign, right) in _IDENTITIES and type(left.value) is int:
            return left
        if type(left) is int and (sign, left) in _IDENTITIES[:2] and type(right.value) is int:
            return right
        trace = self.trace
        value = apply(_value(left), _value(right))
        return Symbol(trace, value, lambda: trace.variable(f"{_text(trace, left)} {sign} {_text(trace, right)}"))

    return method


_IDENTITIES = (("+", 0), ("*", 1), ("-", 0), ("//", 1))


def _comparison(sign: str, apply: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, Symbol | int | float):
            return NotImplemented
        left, right = map(_resolved, (self, other))
        outcome = apply(_value(left), _value(right))
        if isinstance(left, Symbol) or isinstance(right, Symbol):
            left_text = _text(self.trace, left)
            right_text = _text(self.trace, right)
            if left_text != right_text or type(self.value) is not int:  # An int equals itself in every call.
                self.trace.require(f"{left_text} {sign} {right_text}", outcome)
            if type(self.value) is int and type(right) is int and sign in ("==", "!=") and self.value == right:
                self.is_pinned = True
        return outcome

    return method


class Symbol:
    """A size, stride, address or scalar of the call at hand."""

    def __init__(self, trace: Trace, value: Any, name: Callable[[], str]) -> None:
        """`name()` gives its variable, and writes the lines that compute that. Unused symbols so cost nothing."""
        self.trace = trace
        self.value = value
        self.is_pinned = False
        self._write = name
        self._name: str | None = None

    @property
    def name(self) -> str:
        if self._name is None:
            self._name = self._write()
        return self._name

    def pin(self) -> Any:
        """Its value, which every call of the plan then has."""
        if not self.is_pinned:
            is_nan = self.value != self.value
            other = self.name if is_nan else self.trace.constant(self.value)
            self.trace.require(f"{self.name} == {other}", not is_nan)
            self.is_pinned = True
        return self.value

    def bit_length(self) -> int:
        """Pins the range between two powers of two, which is how `size_bucket` pins a bucket."""
        bits = self.value.bit_length()
        if self.value <= 0:
            self.pin()
        elif not self.is_pinned:
            self.trace.require(f"{1 << bits - 1} <= {self.name} < {1 << bits}")
        return bits

    def __index__(self) -> int:
        return operator.index(self.pin())

    def __int__(self) -> int:
        return int(self.pin())

    def __float__(self) -> float:
        return float(self.pin())

    def __hash__(self) -> int:
        return hash(self.pin())

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return Symbol(self.trace, abs(self.value), lambda: self.trace.variable(f"abs({self.name})"))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    __eq__ = _comparison("==", operator.eq)
    __ne__ = _comparison("!=", operator.ne)
    __lt__ = _comparison("<", operator.lt)
    __le__ = _comparison("<=", operator.le)
    __gt__ = _comparison(">", operator.gt)
    __ge__ = _comparison(">=", operator.ge)
    __add__ = _arithmetic("+", operator.add)
    __radd__ = _arithmetic("+", operator.add, True)
    __sub__ = _arithmetic("-", operator.sub)
    __rsub__ = _arithmetic("-", operator.sub, True)
    __mul__ = _arithmetic("*", operator.mul)
    __rmul__ = _arithmetic("*", operator.mul, True)
    __truediv__ = _arithmetic("/", operator.truediv)
    __rtruediv__ = _arithmetic("/", operator.truediv, True)
    __floordiv__ = _arithmetic("//", operator.floordiv)
    __rfloordiv__ = _arithmetic("//", operator.floordiv, True)
    __mod__ = _arithmetic("%", operator.mod)
    __rmod__ = _arithmetic("%", operator.mod, True)
    __pow__ = _arithmetic("**", operator.pow)
    __and__ = _arithmetic("&", operator.and_)
    __lshift__ = _arithmetic("<<", operator.lshift)
    __rshift__ = _arithmetic(">>", operator.rshift)


def _resolved(number: Any) -> Any:
    return number.value if isinstance(number, Symbol) and number.is_pinned else number


def _value(number: Any) -> Any:
    return number.value if isinstance(number, Symbol) else number


def _text(trace: Trace, number: Any) -> str:
    number = _resolved(number)
    return number.name if isinstance(number, Symbol) else trace.constant(number)


def unpacked(trace: Trace, expression: str, prefix: str, values: Sequence[Any]) -> tuple[Any, ...]:
    """A symbol for each entry of a sequence."""
    names = [f"{prefix}{position}" for position in range(len(values))]

    def unpack(name: str) -> str:
        trace.write(f"{', '.join(names)}, = {expression}")
        return name

    return tuple(
        Symbol(trace, value, functools.partial(unpack, name)) for name, value in zip(names, values, strict=True)
    )


class StandIn:
    """A tensor without its values. It has the attributes and methods that tell a layout."""

    def __init__(self, trace: Trace, name: str, tensor: Tensor) -> None:
        self.trace = trace
        self.name = name
        self.dtype = tensor.dtype
        self.device = tensor.device
        self.ndim = tensor.ndim
        self.itemsize = tensor.itemsize
        self.requires_grad = tensor.requires_grad
        self.is_cpu = tensor.is_cpu
        self.is_meta = tensor.is_meta
        self.has_unit_stride = tensor.stride() == (1,)  # Its guard checks that at no cost.
        self.shape = unpacked(trace, f"{name}.shape", f"{name}__size", tensor.shape)
        if tensor.ndim == 1:  # Quicker than making a `torch.Size`.
            self.shape = (Symbol(trace, tensor.numel(), lambda: trace.variable(f"{name}.numel()")),)
        self._strides = unpacked(trace, f"{name}.stride()", f"{name}__stride", tensor.stride())
        self.tensor: Any = tensor  # Until the plan is made, which must keep no tensor alive.

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def stride(self, dim: int | None = None) -> Any:
        return self._strides if dim is None else self._strides[dim]

    def numel(self) -> Any:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Any:
        return self.numel() * self.itemsize

    def data_ptr(self) -> Any:
        return Symbol(self.trace, self.tensor.data_ptr(), lambda: self.trace.variable(f"{self.name}.data_ptr()"))

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_complex(self) -> bool:
        return self.dtype.is_complex

    def is_contiguous(self) -> bool:
        return self.has_unit_stride or self.trace.require(f"{self.name}.is_contiguous()", self.tensor.is_contiguous())

    def contiguous(self) -> Any:
        """Itself, or else a step."""
        return self if self.is_contiguous() else step(Tensor.contiguous, self)  # type: ignore[arg-type]


def ask(question: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    """`question(tensor)`, for what a plan depends on besides layouts, such as one of torch's flags. Each call asks."""
    if not isinstance(tensor, StandIn):
        return question(tensor)
    answer = question(tensor.tensor)
    trace = tensor.trace
    trace.require(f"{trace.constant(question)}({tensor.name}) == {trace.constant(answer)}")
    return answer


def pinned(sizes: Sequence[int]) -> tuple[int, ...]:
    """Sizes as plain ints, which a launcher may keep."""
    return tuple(map(int, sizes))
