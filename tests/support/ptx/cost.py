"""Three lower bounds on the time of a launch on an H100. This is a model, not a measurement."""

import functools
import math
import re
import statistics
import subprocess
import tempfile
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import triton

from .launch import Launch

SMS = 132
ISSUES_PER_CYCLE = 4
CYCLES_PER_US = 1750
BYTES_PER_US = 3.0e6
# Of one SM.
_REGISTERS = 65536
_SHARED = 228 << 10
_WARPS = 64
_BLOCKS = 32
_HALF_RATE = "ISETP SEL LEA LOP3 PLOP3 IADD3 SHF IABS VIMNMX IMNMX PRMT P2R FSEL FSETP FMNMX"


class Cost(NamedTuple):
    """For the whole grid. Times are in µs."""

    registers: int
    spilled_bytes: int
    resident_blocks: int  # On one SM.
    sass: Counter[str]  # Warp instructions by mnemonic.
    memory_time: float  # Each unique byte moved once.
    issue_time: float  # Every scheduler busy in every cycle, on the SMs that the grid can fill.
    latency_time: float  # Blocks do nothing but wait for their chains of loads, as many at once as are resident.

    @property
    def alu_time(self) -> float:
        """Compares, selects and most integer work share a pipe that takes two cycles a warp. Not a part of `time`."""
        return self.issue_time * 2 * sum(self.sass[name] for name in _HALF_RATE.split()) / max(self.sass.total(), 1)

    @property
    def time(self) -> float:
        return max(self.memory_time, self.issue_time, self.latency_time)


def cost(launch: Launch) -> Cost:
    options = launch.kernel.metadata
    counts = launch.counts
    blocks = math.prod(launch.grid)
    scale = blocks / max(counts.blocks, 1)
    registers, stack = usage(launch.kernel.asm["cubin"])
    warps = min(_WARPS, _REGISTERS // 4 // (-(-registers // 8) * 8 * 32) * 4)
    resident = min(warps // options.num_warps, _SHARED // (options.shared + 1024), _BLOCKS)
    sass = Counter({name: round(count * scale) for name, count in _executed_sass(launch).items()})
    waits = counts.chains[1] / 1000
    return Cost(
        registers,
        stack,
        resident,
        sass,
        counts.unique_bytes.total() / BYTES_PER_US,
        sass.total() / (min(SMS, max(blocks, 1)) * ISSUES_PER_CYCLE * CYCLES_PER_US),
        float(max(waits.sum() * scale / (SMS * resident), waits.max(initial=0))),
    )


def usage(cubin: bytes) -> tuple[int, int]:
    """A thread's registers and spilled bytes. LLVM sometimes leaves a slot on the stack to which nothing is stored."""
    listing = _inspect(triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin)
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", listing)[0])
    return registers, stack if stack and "STL" in _inspect(triton.knobs.nvidia.nvdisasm.path, "-c -gp", cubin) else 0


def report(launches: Sequence[Launch], least_bytes: int | None = None) -> str:
    """A table of launches that run one after another, and the fraction of copy bandwidth that they reach at best.

    That fraction is for `least_bytes`, or else for the bytes that the launches move.
    """
    columns = "blocks regs warps/SM PTX(k) SASS(k) bars/warp sec/load sec/store MB chain memory issue latency ALU"
    lines = [f"{'kernel':20}" + "".join(f"{name:>10}" for name in columns.split())]
    costs = [*map(cost, launches)]
    for (kernel, grid, counts), each in zip(launches, costs, strict=True):
        blocks = math.prod(grid)
        warps = kernel.metadata.num_warps
        ran = max(counts.blocks, 1)
        integers = [blocks, each.registers, each.resident_blocks * warps]
        integers += [counts.instructions.total() * blocks // ran // 1000, each.sass.total() // 1000]
        real = [counts.instructions["bar"] / ran / warps]
        real += [counts.sectors[direction] / max(counts.requests[direction], 1) for direction in ("load", "store")]
        real += [counts.unique_bytes.total() / 1e6, counts.chains[0].max(initial=0), *each[-3:], each.alu_time]
        lines.append(f"{kernel.name:20.20}" + "".join([f"{n:10}" for n in integers] + [f"{n:10.1f}" for n in real]))
    time = sum(each.time for each in costs)
    floor = least_bytes / BYTES_PER_US if least_bytes else sum(each.memory_time for each in costs)
    lines.append(f"H100 model, not a measurement: {time:.1f} µs or more, {floor / (time or 1):.0%} of copy at best")
    return "\n".join(lines)


def _executed_sass(launch: Launch) -> Counter[str]:
    """The cubin names the PTX line of each SASS instruction, and the executor counted how often that line ran.

    A SASS basic block counts as its median instruction, since ptxas moves some across blocks. A loop that it unrolled
    shows by its surplus of global accesses. The slow paths of float division are taken never to run.
    """
    listing = _inspect(triton.knobs.nvidia.nvdisasm.path, "-c -gp", launch.kernel.asm["cubin"])
    main, *routines = re.split(r"^\$(?=\S+:$)", listing, flags=re.MULTILINE)
    pattern = r"line (\d+)|^(\.L\w+):|/\*\w+\*/\s+(?:@\S+ )?(\w+)(.*)"
    lengths = {text.partition(":")[0]: len(re.findall(r"/\*\w+\*/", text)) for text in routines}
    runs: list[list[tuple[int, str, str]]] = [[]]
    line = 0
    for number, label, name, rest in re.findall(pattern, main, re.MULTILINE):
        line = int(number or line)
        if name and name != "NOP":
            runs[-1].append((line, name, rest))
        if label or name in ("BRA", "EXIT"):
            runs.append([])
    accesses = Counter(line for run in runs for line, name, _ in run if name in ("LDG", "STG", "LDGSTS"))
    weights: dict[int, float] = {}
    for block, times in launch.counts.executions.items():
        copies = [accesses[each.line] for each in block.instructions if each.line in accesses]
        weights |= {each.line: times / min(copies, default=1) for each in block.instructions}
    executed: Counter[str] = Counter()
    for run in runs:
        called = [re.findall(r"\$(\S+)\)|$", rest)[0] for _, name, rest in run if name == "CALL"]
        if run and not any("slowpath" in name or "div_rn_f64" in name for name in called):
            weight = round(statistics.median_high(weights.get(line, 0) for line, _, _ in run))
            for _, name, _ in run:
                executed[name] += weight
            executed["(routines)"] += weight * sum(lengths.get(name, 0) for name in called)
    return +executed


@functools.lru_cache(maxsize=256)
def _inspect(tool: str, options: str, cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run([tool, *options.split(), file.name], capture_output=True, text=True, check=True).stdout
