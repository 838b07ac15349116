"""What lets one kernel serve many formulas at no cost when it runs: strategies, and functions mapped over tuples."""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_constant, lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import NativeValue, intrinsic, models, register_model, typeof_impl, unbox


class Strategy:
    """A class of `inline` functions and int constants. A kernel that is given an instance is compiled for its class."""

    @classmethod
    def make(cls, module: str, name: str, **members: Any) -> Any:
        """An instance of a new subclass. It is put into `module`, where numba's cache looks for it."""
        setattr(sys.modules[module], name, subclass := type(name, (cls,), {"__module__": module, **members}))
        return subclass()


class StrategyType(types.Type):
    def __init__(self, strategy: type[Strategy]) -> None:
        super().__init__(f"{strategy.__module__}.{strategy.__qualname__}")
        self.strategy = strategy


# The type says everything, so the value is a dummy.
register_model(StrategyType)(models.OpaqueModel)
typeof_impl.register(Strategy)(lambda instance, c: StrategyType(type(instance)))
lower_constant(StrategyType)(lambda context, builder, strategy, instance: context.get_dummy_value())
unbox(StrategyType)(lambda strategy, instance, c: NativeValue(c.context.get_dummy_value()))


@infer_getattr
class _Members(AttributeTemplate):
    key = StrategyType

    def generic_resolve(self, owner: StrategyType, name: str) -> types.Type:
        member = getattr(owner.strategy, name)
        return types.literal(member) if isinstance(member, int) else self.context.resolve_value_type(member)


@lower_getattr_generic(StrategyType)
def _member(context: Any, builder: ir.IRBuilder, owner: StrategyType, value: ir.Value, name: str) -> ir.Value:
    member = getattr(owner.strategy, name)
    return context.get_constant(types.int64, member) if isinstance(member, int) else context.get_dummy_value()


def mapped(function: Any) -> Any:
    """`function`, called once for each position of its tuple arguments. Other arguments go to every call."""

    @intrinsic(prefer_literal=True)
    def each(typing: Any, *arg_types: Any) -> Any:
        given = arg_types[0] if isinstance(arg_types[0], types.StarArgTuple | types.StarArgUniTuple) else arg_types
        callee = typing.resolve_value_type(function)
        count = min(len(arg) for arg in given if isinstance(arg, types.BaseTuple))
        calls = [[arg[i] if isinstance(arg, types.BaseTuple) else arg for arg in given] for i in range(count)]
        signatures = [typing.resolve_function_type(callee, tuple(call), {}) for call in calls]
        result = types.BaseTuple.from_types([signature.return_type for signature in signatures])

        def generate(context: Any, builder: ir.IRBuilder, _: Any, packed: Any) -> ir.Value:
            args = list(zip(cgutils.unpack_tuple(builder, packed[0]), given, strict=True))
            results = []
            for i, (call, signature) in enumerate(zip(calls, signatures, strict=True)):
                values = [builder.extract_value(v, i) if isinstance(t, types.BaseTuple) else v for v, t in args]
                values = [context.cast(builder, *cast) for cast in zip(values, call, signature.args, strict=True)]
                results.append(context.get_function(callee, signature)(builder, values))
            return context.make_tuple(builder, result, results)

        return result(types.StarArgTuple.from_types(given)), generate

    return each
