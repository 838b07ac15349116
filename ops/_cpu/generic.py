"""What lets one kernel serve many formulas at no cost when it runs: strategies, and functions mapped over tuples."""

from typing import Any

from .jit import primitive


class Strategy:
    """A class of `inline` functions and constants. A kernel that is given an instance is compiled for its class."""

    @classmethod
    def make(cls, module: str, name: str, **members: Any) -> Any:
        """An instance of a new subclass. Stored code is found by `module` and `name`, so they must tell it apart."""
        return type(name, (cls,), {"__module__": module, **members})()

    def __repr__(self) -> str:
        return f"{type(self).__module__}.{type(self).__qualname__}"


def mapped(function: Any) -> Any:
    """`function`, called once for each position of its tuple arguments. Other arguments go to every call."""

    @primitive
    def each(*args: Any) -> tuple[Any, ...]:
        count = min(len(arg) for arg in args if isinstance(arg, tuple))
        return tuple(function(*[arg[i] if isinstance(arg, tuple) else arg for arg in args]) for i in range(count))

    return each
