"""Writes a plan as flat Python: the guards that its declaration and its planning have recorded, and then its steps."""

import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch_private import dispatcher
from .._torch_private.tensors import contiguous_strides
from .functions import Template, indented
from .schema import Arguments, Parameter, Schema
from .steps import Block, Constant, Step, checked
from .symbols import Line, StandIn, Symbol, Trace

_SMALL = 2**30 - 1  # Python compares integers of one digit more quickly.


class PlanWriter:
    """Has stand-ins for a call's arguments in `args`, and writes the plan for all calls that answer as they did."""

    def __init__(self, schema: Schema, values: Sequence[Any]) -> None:
        self._schema = schema
        self._trace = Trace()
        self._tensors: list[StandIn] = []
        self._numbers_given: list[Symbol] = []
        self._unpacking: list[str] = []
        self._done: dict[Step, str] = {}
        self._body: list[str] = []
        self._numbers = itertools.count()
        self._constants: list[Any] = []
        self.args: Arguments = schema.arguments(*map(self._stand_in, schema.parameters, values))
        if any(tensor.requires_grad for tensor in self._tensors):
            self._trace.require(f"{self._trace.constant(torch.is_grad_enabled)}()", torch.is_grad_enabled())

    def _stand_in(self, parameter: Parameter, value: Any) -> Any:
        """The cache's key holds the values that are left as they are, and the types of lists and of other numbers."""
        name = parameter.name
        if value is None:
            return None
        if parameter.type == "Tensor":
            return self._tensor(name, value)
        if parameter.type.endswith("[]"):
            return self._entries(parameter, value)
        if parameter.type in ("int", "bool"):  # To the key, 0, 0.0 and False are one.
            self._trace.require(f"type({name}) is {parameter.type}")
        if parameter.type not in ("SymInt", "float", "Scalar"):
            return value
        symbol = self._number(name, value)
        return symbol if type(value) in (int, float) and value != -(2**63) else symbol.pin()

    def _number(self, name: str, value: Any) -> Symbol:
        self._numbers_given.append(Symbol(self._trace, value, name.__str__))
        return self._numbers_given[-1]

    def _tensor(self, name: str, tensor: Tensor) -> StandIn:
        self._tensors.append(StandIn(self._trace, name, tensor))
        return self._tensors[-1]

    def _entries(self, parameter: Parameter, values: Sequence[Any]) -> tuple[Any, ...]:
        names = [f"{parameter.name}__{position}" for position in range(len(values))]
        self._unpacking.append(f"[{', '.join(names)}] = {parameter.name}")
        entries: list[Any] = []
        for name, value in zip(names, values, strict=True):
            if isinstance(value, Tensor):
                entries.append(self._tensor(name, value))
                continue
            self._trace.require(f"type({name}) is {self._trace.constant(type(value))}")
            entries.append(self._number(name, value) if parameter.type == "SymInt[]" else value)
        return tuple(entries)

    # The steps

    def write_steps(self, results: Any) -> None:
        """Those that give `results`."""
        for tensor in self._tensors:
            if tensor.tensor.is_contiguous():  # Its storage has a quicker check. That of the others serves any strides.
                tensor.is_contiguous()
        for number in self._numbers_given:
            if type(number.value) is int and not number.is_pinned:  # It must fit 64 bits.
                limit = _SMALL if abs(number.value) < _SMALL else 2**63
                self._trace.require(f"{-limit} < {number.name} < {limit}")
        result = self._text(results)
        self._body = _with_deletions([*self._body, f"return {result}"])
        self._trace.is_open = False

    def _write_block(self, block: Block) -> str:
        outer = self._body
        self._body = []
        result = self._text(block.value)
        name = f"_r{next(self._numbers)}"
        if block.context is None:
            body = [*self._body, f"return {result}"]
            outer += [f"def {name}({self._captured(body)}):", *indented(body)]
        else:
            outer += [f"with {self._constant(block.context)}():", *indented([*self._body, f"{name} = {result}"])]
        self._body = outer
        return name

    def _captured(self, body: list[str]) -> str:
        """As defaults. A closure would turn these variables into cells, for all templates of the function."""
        names = dict.fromkeys(re.findall(r"\b\w+\b(?!=)", " ".join(body)))
        variables = [name for name in names if name in self._schema.names or re.fullmatch(r"_[cv]\d+|\w+__\w+", name)]
        return ", ".join(f"{name}={name}" for name in variables)

    def _constant(self, value: Any) -> str:
        if value is None:
            return "None"
        self._constants.append(value)
        return f"_c{len(self._constants) - 1}"

    def _text(self, value: Any) -> str:
        """An expression for a step's argument."""
        if isinstance(value, Symbol):
            return self._constant(value.value) if value.is_pinned else value.name
        if isinstance(value, StandIn):
            return value.name
        if isinstance(value, Step):
            return self._done.get(value) or self._write(value)
        if isinstance(value, Block):
            return self._write_block(value)
        if isinstance(value, Constant):
            return self._constant(value.value)
        if type(value) is list:
            return f"[{', '.join(map(self._text, value))}]"
        if not (isinstance(value, tuple) and _varies(value)):
            return self._constant(value)
        entries = f"({', '.join(map(self._text, value))},)"
        return entries if type(value) is tuple else f"_new({self._constant(type(value))}, {entries})"

    def _write(self, step: Step) -> str:
        if step.function is operator.getitem and type(step.args[1]) is int:
            return f"{self._text(step.args[0])}[{step.args[1]}]"
        texts = [*map(self._text, step.args), *(f"{name}={self._text(each)}" for name, each in step.keywords.items())]
        name = texts[-1] if step.function is None else f"_r{next(self._numbers)}"
        if step.function is checked:
            is_valid, name, error, *args = texts
            self._body.append(f"if not {is_valid}: raise {error}({', '.join(args)})")
        elif step.function is operator.call:
            self._body.append(f"{name} = {texts[0]}({', '.join(texts[1:])})")
        elif step.function is not None:
            self._body.append(f"{name} = {self._constant(step.function)}({', '.join(texts)})")
        self._done[step] = name
        return name

    # The guards

    def template(self, has_static_sizes: bool) -> tuple[Template, dict[str, list[Tensor]]]:
        """With this plan in its table, and the tensors of each of its tensor guards.

        With `has_static_sizes`, those guards check the pinned sizes, which is quicker than a key of them.
        """
        static = self._static_sizes() if has_static_sizes else {}
        layouts = [_TensorLayout(tensor, static) for tensor in self._tensors]
        guarded = {name for layout in layouts for name in layout.checked_names}
        pins = {line.expression: value for line, value in self._trace.pins.items() if not line.sources <= guarded}
        lines = [
            *(line for layout in layouts for line in layout.assignments),
            *(Line((), layout.storage_guard, frozenset()) for layout in layouts if layout.storage_guard),
            *(line for line in self._trace.lines if line.targets or not line.sources <= guarded),
        ]
        constants = ", ".join(f"_c{position}" for position in range(len(self._constants)))
        lookup = f"[{constants}] = _table[({''.join(f'{pin}, ' for pin in pins)})]"
        before = _needed(lines, [lookup], with_guards=True)
        taken = set(before)
        after = _needed([line for line in lines if line not in taken], self._body, with_guards=False)
        groups = _guard_groups(layouts)
        checks = [f"if not {name}({', '.join(each.name for each in group)}): break" for name, group in groups]
        source = [
            *(f"# {layout.name}: {layout.sizes}, {layout.strides}" for layout in layouts),
            "try:",  # Other calls may have lists of other lengths, or zeros where this one divides.
            *indented([*self._unpacking, *checks, *map(_statement, before), lookup]),
            "except (KeyError, ValueError, ArithmeticError):",
            "    break",
            *map(_statement, after),
            *self._body,
        ]
        guards = {name: _guard(group) for name, group in groups}
        table = {tuple(pins.values()): tuple(self._constants)}
        tensors = {name: [layout.tensor for layout in group] for name, group in groups}
        return Template(source, self._trace.constants, guards, table), tensors

    def _static_sizes(self) -> dict[str, int]:
        """Those that are pinned, or equal to one that is."""
        sizes = {id(size): size for tensor in self._tensors for size in tensor.shape}
        static = {key for key, size in sizes.items() if size.is_pinned}
        count = -1
        while count < len(static):
            count = len(static)
            for pair in self._trace.equalities:
                if any(id(symbol) in static or symbol.is_pinned for symbol in pair):
                    static.update(map(id, pair))
        return {size.name: size.value for key, size in sizes.items() if key in static}

    def release(self) -> None:
        """A launcher may have kept a stand-in."""
        for tensor in self._tensors:
            tensor.tensor = None


class _TensorLayout:
    """How a plan's function learns a tensor's sizes and strides, and checks its storage."""

    def __init__(self, stand_in: StandIn, static: dict[str, int]) -> None:
        name = stand_in.name
        tensor = stand_in.tensor
        size_names = tuple(size.name for size in stand_in.shape)
        stride_names = tuple(stride.name for stride in stand_in.stride())
        self.name = name
        self.tensor = tensor
        self.sizes = [static.get(size) for size in size_names]
        self.checked_names = [size for size in size_names if size in static]
        assign = functools.partial(Line, sources=frozenset())
        is_dense = tensor.stride() == contiguous_strides(tensor.shape) and all(self.sizes[1:])
        self.strides = list(tensor.stride()) if is_dense else [None] * tensor.ndim
        if is_dense:  # Only the first size can change, and `nbytes` tells it sooner than `shape`.
            self.checked_names += [name, *stride_names]
            known = zip((*size_names, *stride_names), (*self.sizes, *self.strides), strict=True)
            self.assignments = [assign((f"{name}__bytes",), f"{name}.nbytes")]
            for target, value in known:
                first = f"{name}__bytes // {tensor.stride(0) * tensor.itemsize}"
                self.assignments.append(assign((target,), first if value is None else str(value)))
        else:
            self.assignments = [
                assign((f"{name}__bytes",), f"{name}.nbytes"),
                assign(size_names, f"{name}.shape"),
                assign(stride_names, f"{name}.stride()"),
            ]
        if tensor.is_contiguous():  # Another guard says so.
            needed = f"{name}.storage_offset() * {tensor.itemsize} + {name}__bytes"
        else:
            dims = zip(size_names, stride_names, self.sizes, strict=True)
            last = "".join(f" + ({size} - 1) * {stride}" for size, stride, known in dims if known != 1)
            needed = f"({name}.storage_offset(){last} + 1) * {tensor.itemsize}"
        # Kernels take raw pointers. `is_backed` has the same sums, and also knows empty tensors.
        guard = f"{name}.untyped_storage().nbytes() >= {needed} or _is_backed({name})"
        self.storage_guard = guard if dispatcher.has_own_memory(tensor) else ""


def _guard_groups(layouts: list[_TensorLayout]) -> list[tuple[str, list[_TensorLayout]]]:
    """One guard for several tensors is quicker, but refuses a tensor that is given twice."""
    are_distinct = len({id(layout.tensor) for layout in layouts}) == len(layouts) > 0
    groups = [layouts] if are_distinct else [[layout] for layout in layouts]
    return [(f"_tensors{position}", group) for position, group in enumerate(groups)]


def _guard(group: list[_TensorLayout]) -> Callable[..., bool]:
    tensors = [layout.tensor for layout in group]
    return dispatcher.guard(tensors, [layout.sizes for layout in group], [layout.strides for layout in group])


def _needed(lines: list[Line], users: Iterable[str], with_guards: bool) -> list[Line]:
    """The assignments that `users` read, directly or not, and perhaps the guards with theirs."""
    names = set(re.findall(r"\w+", " ".join(users)))
    kept = []
    for line in reversed(lines):
        if names.intersection(line.targets) or (with_guards and not line.targets):
            kept.append(line)
            names.update(re.findall(r"\w+", line.expression))
    return kept[::-1]


def _with_deletions(lines: list[str]) -> list[str]:
    """Frees each step's value after its last use, so that a chain of launches holds no more memory than it needs."""
    last_uses = {name: position for position, line in enumerate(lines) for name in re.findall(r"\b_r\d+\b", line)}
    result = []
    for position, line in enumerate(lines):
        result.append(line)
        statement = line.lstrip()
        names = [name for name, last in last_uses.items() if last == position]
        if names and re.match(r"_r\d+ = ", statement) and not lines[position + 1].lstrip().startswith("return"):
            result.append(f"{line.removesuffix(statement)}del {', '.join(names)}")
    return result


def _statement(line: Line) -> str:
    if not line.targets:
        return f"if not ({line.expression}): break"
    is_unpacked = line.expression.endswith((".shape", ".stride()"))
    return f"{', '.join(line.targets)}{',' * is_unpacked} = {line.expression}"


def _varies(value: Any) -> bool:
    if isinstance(value, Symbol | StandIn | Step | Block | Constant | list):
        return True
    return isinstance(value, tuple) and any(map(_varies, value))
