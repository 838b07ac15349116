"""Stand-ins for a call's tensors and numbers, which record what a declaration or a plan asks of them.

This is Dynamo's idea of guards, for sizes alone. Arithmetic on a `Symbol` builds an expression. A comparison records a
*guard*, which a later call must pass to share the plan. Taking a symbol's value or bucket *pins* it: that becomes part
of the plan's key. So no plan can rely on a size that nothing checks.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .steps import step


class Line(NamedTuple):
    """An assignment to `targets`, or without any a guard. `sources` names the sizes and strides that decide it."""

    targets: tuple[str, ...]
    expression: str
    sources: frozenset[str]


_ARGUMENTS = frozenset({"arguments"})  # As sources: something else than a tensor's layout.


class Trace:
    """What has been asked so far, as Python."""

    def __init__(self) -> None:
        self.lines: dict[Line, None] = {}  # In order, and each once.
        self.pins: dict[Line, Any] = {}
        self.equalities: list[tuple[Symbol, Symbol]] = []
        self.constants: dict[str, Any] = {}
        self.is_open = True
        self._variables: dict[str, str] = {}

    def constant(self, value: Any) -> str:
        """Only integers are written out, so no text of a user's ever becomes code."""
        if value is None or type(value) in (bool, int):
            return f"({value})" if value is not None and value < 0 else str(value)
        name = f"_g{len(self.constants)}"
        self.constants[name] = value
        return name

    def check_open(self) -> None:
        if not self.is_open:
            raise RuntimeError("fanout-ops: a plan kept a symbolic size; pin it with int(), or pass it to a step")

    def variable(self, expression: str) -> str:
        name = self._variables.setdefault(expression, f"_v{len(self._variables)}")
        self.lines[Line((name,), expression, frozenset())] = None
        return name

    def require(self, condition: str, outcome: bool = True, sources: frozenset[str] = _ARGUMENTS) -> bool:
        self.check_open()
        self.lines[Line((), condition if outcome else f"not ({condition})", sources)] = None
        return outcome

    def pin(self, expression: str, value: Any, sources: frozenset[str]) -> None:
        self.check_open()
        self.pins[Line((), expression, sources)] = value


_IDENTITIES = (("+", 0), ("*", 1), ("-", 0), ("//", 1))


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
        if sign == "*" and type(right) is int and right == 0 and type(left.value) is int:
            return 0
        trace = self.trace
        result = Symbol(
            trace,
            apply(_value(left), _value(right)),
            lambda: trace.variable(f"{_text(trace, left)} {sign} {_text(trace, right)}"),
            _sources(left) | _sources(right),
        )
        if sign in "+-" and type(right) is int:
            result.least = apply(left.least, right)
        elif sign in "+*" and min(_least(left), _least(right)) >= 0:
            result.least = apply(_least(left), _least(right))
        return result

    return method


def _comparison(sign: str, apply: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, Symbol | int | float):
            return NotImplemented
        left, right = map(_resolved, (self, other))
        outcome = apply(_value(left), _value(right))
        if not isinstance(left, Symbol) and not isinstance(right, Symbol):
            return outcome
        is_int = type(self.value) is type(_value(right)) is int
        if is_int and type(right) is int and right < self.least + (sign in ("<", ">=")):
            return outcome  # Every value from `least` on gives it.
        left_text = _text(self.trace, left)
        right_text = _text(self.trace, right)
        if is_int and left_text == right_text:
            return outcome
        self.trace.require(f"{left_text} {sign} {right_text}", outcome, _sources(left) | _sources(right))
        if is_int:
            _learn(left, right, sign)
        return outcome

    return method


def _learn(left: Any, right: Any, sign: str) -> None:
    """What a guard on two integers has made certain."""
    if sign in ("==", "!=") and _value(left) == _value(right):
        if isinstance(left, Symbol) and isinstance(right, Symbol):
            left.trace.equalities.append((left, right))
        else:
            (left if isinstance(left, Symbol) else right).is_pinned = True
    elif isinstance(left, Symbol) and type(right) is int and left.value >= right:
        if sign in ("<", ">="):
            left.least = right
        elif left.value > right and (sign in (">", "<=") or left.least == right):
            left.least = right + 1


class Symbol:
    """A size, stride, address or scalar of the call at hand."""

    def __init__(
        self, trace: Trace, value: Any, name: Callable[[], str], sources: frozenset[str] = _ARGUMENTS, least: Any = None
    ) -> None:
        """`name()` gives its variable, and writes the lines that compute that. Unused symbols so cost nothing."""
        self.trace = trace
        self.value = value
        self.sources = sources
        self.least = -math.inf if least is None else least  # It spares guards that cannot fail.
        self.is_pinned = False
        self._write = name

    @functools.cached_property
    def name(self) -> str:
        return self._write()

    def pin(self) -> Any:
        """Its value, which every call of the plan then has."""
        if not self.is_pinned:
            if type(self.value) is int:
                self.trace.pin(self.name, self.value, self.sources)
            else:  # Equality tells neither −0.0 nor NaN.
                self.trace.pin(f"repr({self.name})", repr(self.value), self.sources)
            self.is_pinned = True
        return self.value

    def bit_length(self) -> int:
        """Pins the range between two powers of two, which is how `size_bucket` pins a bucket."""
        if self.is_pinned or self < 0:
            return self.pin().bit_length()
        self.trace.pin(f"{self.name}.bit_length()", self.value.bit_length(), self.sources)
        return self.value.bit_length()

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
        return Symbol(self.trace, abs(self.value), lambda: self.trace.variable(f"abs({self.name})"), self.sources)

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


def gcd(first: Any, second: Any) -> Any:
    """`math.gcd` as an expression. That function itself would pin both."""
    first, second = map(_resolved, (first, second))
    value = math.gcd(_value(first), _value(second))
    if not isinstance(first, Symbol) and not isinstance(second, Symbol):
        return value
    trace = (first if isinstance(first, Symbol) else second).trace
    text = f"{trace.constant(math.gcd)}({_text(trace, first)}, {_text(trace, second)})"
    return Symbol(trace, value, lambda: trace.variable(text), _sources(first) | _sources(second))


def _resolved(number: Any) -> Any:
    return number.value if isinstance(number, Symbol) and number.is_pinned else number


def _value(number: Any) -> Any:
    return number.value if isinstance(number, Symbol) else number


def _least(number: Any) -> Any:
    return number.least if isinstance(number, Symbol) else number


def _sources(number: Any) -> frozenset[str]:
    return number.sources if isinstance(number, Symbol) else frozenset()


def _text(trace: Trace, number: Any) -> str:
    return number.name if isinstance(number, Symbol) else trace.constant(number)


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
        self.shape = self._symbols("size", tensor.shape)
        self._strides = self._symbols("stride", tensor.stride())
        self.tensor: Any = tensor  # Until the plan is made, which must keep no tensor alive.

    def _symbols(self, what: str, values: Sequence[int]) -> tuple[Any, ...]:
        names = [f"{self.name}__{what}{dim}" for dim in range(len(values))]
        return tuple(
            Symbol(self.trace, value, name.__str__, frozenset({name}), 0)
            for name, value in zip(names, values, strict=True)
        )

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
        return self.trace.require(f"{self.name}.is_contiguous()", self.tensor.is_contiguous(), frozenset({self.name}))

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


def read(function: Callable[..., int], *args: Any) -> Any:
    """`function(*args)` as a symbol, for a size that the host can read from a tensor's values with no sync.

    Each call runs it among the guards, once the tensors' storages have passed.
    """
    trace = next(arg.trace for arg in args if isinstance(arg, StandIn))
    value = function(*(arg.tensor if isinstance(arg, StandIn) else _value(arg) for arg in args))
    texts = ", ".join(arg.name if isinstance(arg, StandIn) else _text(trace, arg) for arg in args)
    name = trace.variable(f"{trace.constant(function)}({texts})")
    return Symbol(trace, value, name.__str__)


def pinned(sizes: Sequence[int]) -> tuple[int, ...]:
    """Sizes as plain ints, which a launcher may keep."""
    return tuple(map(int, sizes))
