"""Turns the PTX of one kernel into basic blocks, in an order in which diverged threads meet again."""

import math
import re
import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .errors import Unsupported


class Register(NamedTuple):
    name: str
    bits: int  # 1 for a predicate.
    negated: bool = False


class Address(NamedTuple):
    base: Any
    offset: int


Operand = Any  # A `Register`, an `Address`, the bits of a constant, the name of a symbol, or a list of operands.


class Instruction(NamedTuple):
    opcode: str
    operands: list[Operand]
    guard: Register | None
    line: int
    text: str


@dataclass(eq=False)
class Block:
    """Its threads go to `taken` if the last instruction is a branch whose guard holds, and otherwise to `next`."""

    instructions: list[Instruction] = field(default_factory=list)
    taken: "Block | None" = None
    next: "Block | None" = None


class Kernel(NamedTuple):
    name: str
    parameters: list[str]
    constants: dict[str, bytes]  # The module's initialised arrays, such as the messages of assertions.
    blocks: list[Block]


def registers(operand: Operand) -> list[Register]:
    if isinstance(operand, Register):
        return [operand]
    return [each for part in operand for each in registers(part)] if isinstance(operand, (list, Address)) else []


def parse(ptx: str) -> Kernel:
    text = re.sub(r"//.*|^[ \t]*\.(loc|file)\b.*", "", ptx, flags=re.MULTILINE)
    entry = re.search(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)[^{]*\{", text)
    if entry is None:
        raise Unsupported("there is no kernel in this PTX")
    constants = {
        name: bytes(map(int, values.split(","))).ljust(int(size), b"\0")
        for name, size, values in re.findall(r"\.global .*\.b8 ([\w$]+)\[(\d+)\] = \{([^}]*)\}", text)
    }
    blocks = [Block()]
    labels: dict[str, Block] = {}
    widths: dict[str, int] = {}
    targets = set(re.findall(r"\bbra(?:\.uni)?\s+([\w$]+)", text))
    depth = 1
    position = entry.end()
    line = text.count("\n", 0, entry.end()) + 1
    for found in re.compile(r"([{}])|([\w$]+):(?!:)|([^\s;][^;]*);").finditer(text, position):
        line = line + text.count("\n", position, found.start())
        position = found.start()
        brace, label, statement = found.groups()
        if brace:
            if not (depth := depth + (1 if brace == "{" else -1)):
                break
        elif label:
            if label in labels:
                raise Unsupported(f"the label {label} is used twice")
            if label in targets:
                blocks.append(labels.setdefault(label, Block()))
        elif declared := re.fullmatch(r"\.reg\s*\.(?:pred|[a-z]+(\d+)(x2)?)\s+(.*)", statement, re.DOTALL):
            for name in declared[3].split(","):
                widths[name.strip().partition("<")[0]] = int(declared[1] or 1) * (2 if declared[2] else 1)
        elif not statement.startswith((".param", ".pragma", ".local")):
            blocks[-1].instructions.append(_instruction(" ".join(statement.split()), line, widths))
            if blocks[-1].instructions[-1].opcode.startswith(("bra", "ret", "exit")):
                blocks.append(Block())
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        last = block.instructions[-1] if block.instructions else None
        leaves = last is not None and last.opcode.startswith(("bra", "ret", "exit"))
        block.next = None if last and leaves and last.guard is None else following
        block.taken = labels[last.operands[0]] if last and last.opcode in ("bra", "bra.uni") else None
    return Kernel(entry[1], re.findall(r"([\w$]+)\s*(?:,|$)", entry[2].strip()), constants, _in_order(blocks[0]))


def _instruction(text: str, line: int, widths: dict[str, int]) -> Instruction:
    def operand(word: str) -> Operand:
        word = word.strip()
        if word[0] in "{(" or "|" in word:
            return [operand(part) for part in re.split("[,|]", word.strip("{}()")) if part.strip()]
        if word[0] == "[":
            base, _, offset = word[1:-1].partition("+")
            return Address(operand(base), int(offset.strip() or "0", 0))
        if re.fullmatch(r"0[fd][0-9a-f]+", word, re.IGNORECASE):
            return int(word[2:], 16)
        if re.fullmatch(r"-?\d+\.\d*", word):
            return int.from_bytes(struct.pack("<d" if "f64" in text else "<f", float(word)), "little")
        if word[0] in "-0123456789":
            return int(word.rstrip("U"), 0)
        name = word.lstrip("!")
        bits = widths.get(name) or widths.get(name.rstrip("0123456789"))
        return Register(name, bits, word[0] == "!") if bits else word

    guard, opcode, rest = re.findall(r"(?:@(\S+) )?([\w.:]+) ?(.*)", text)[0]
    words = re.findall(r"\s*(\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,\s][^,]*)", rest)
    return Instruction(opcode, [operand(word) for word in words], operand(guard) if guard else None, line, text)


def _in_order(entry: Block) -> list[Block]:
    """Each block before its successors, each loop in one piece, and one new last block in a loop for its way back."""
    finished: list[Block] = []
    sources: dict[Block, list[Block]] = {entry: []}
    stack = [entry]
    while stack:
        block = stack[-1]
        if unseen := [each for each in (block.taken, block.next) if each and each not in sources]:
            sources[unseen[0]] = []
            stack.append(unseen[0])
        else:
            finished.append(stack.pop())
            for each in filter(None, (block.taken, block.next)):
                sources[each].append(block)
    rank = {block: number for number, block in enumerate(reversed(finished))}
    keys: dict[Block, list[float]] = {block: [] for block in rank}
    for header in rank:
        if latches := [block for block in sources[header] if rank[block] >= rank[header]]:
            body = {header}
            pending = list(latches)
            while pending:
                if (block := pending.pop()) not in body:
                    body.add(block)
                    pending += sources[block]
            for block in body:
                keys[block].append(rank[header])
            back = Block(next=header)
            keys[back] = [*keys[header], math.inf]
            for block in latches:
                block.taken, block.next = (back if each is header else each for each in (block.taken, block.next))
    return sorted(keys, key=lambda block: [*keys[block], rank.get(block, 0)])
