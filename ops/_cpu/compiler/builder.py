"""The LLVM text of the kernel that is being traced. One kernel is traced at a time, under the start-up lock."""

import itertools
from collections.abc import Hashable
from typing import Any


class Block:
    """A basic block. Its `end` is kept apart, so that a conversion can still be added once its successor is known."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.lines: list[str] = []
        self.end = "unreachable"

    def go_to(self, other: "Block") -> None:
        self.end = f"br label %{other.label}"


class Function:
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.stack: list[str] = []  # Its `alloca`s, and their first values.
        self.scratch: list[Any] = []  # For each `allocate`, a slot that holds its memory while that is in use.
        self.aborts: list[Block] = []  # These free that memory, and return zeros.
        self.failure: Any = None  # Points to the flag that has the kernel raise, if the function can abort.


class Builder:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Starts a module. Names count from 0, so that one kernel always gives the same text."""
        self._numbers = itertools.count()
        self.definitions: list[str] = []
        self.declarations: dict[str, str] = {}
        self.outlined: dict[Hashable, Any] = {}
        self.modules: set[str] = set()  # Python's, whose functions have been traced.
        self.function = Function()
        self.block = self.new_block()

    def new_name(self, stem: str = "%v") -> str:
        return f"{stem}{next(self._numbers)}"

    def new_block(self) -> Block:
        block = Block(self.new_name("b"))
        self.function.blocks.append(block)
        return block

    def add(self, instruction: str) -> None:
        self.block.lines.append(instruction)

    def assign(self, instruction: str) -> str:
        """Adds an instruction, and gives the name of its result."""
        name = self.new_name()
        self.block.lines.append(f"{name} = {instruction}")
        return name

    def reserve(self, layout: str) -> str:
        """The name of stack memory that lasts until the function returns."""
        name = self.new_name()
        self.function.stack.append(f"{name} = alloca {layout}")
        return name

    def text(self) -> str:
        return "\n".join([*self.definitions, *self.declarations.values()])


builder = Builder()
