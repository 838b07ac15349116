"""Compiles the kernels that a call would launch, for a GPU that need not be there."""

import functools
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

TARGETS = ("cuda:80", "cuda:90", "cuda:100", "hip:gfx942")


@dataclass(frozen=True)
class Compiled:
    name: str
    assembly: str  # PTX or AMDGCN
    registers: int
    spilled_bytes: int
    signature: dict

    @property
    def loads_128_bits(self):
        return bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\S+ .*0x10|_load_dwordx4", self.assembly))

    @property
    def stores_128_bits(self):
        return bool(re.search(r"st\.global\S*\.(v4\.b32|v2\.b64)|_store_dwordx4", self.assembly))


def compile_for(target, function, *args):
    """The kernels that `function(*args)` launches on the Triton back end. `function` is defined at module level."""
    return _compiler().submit(_compile, target, function, args).result()


@functools.cache
def _compiler():
    """A process of its own, since one that has loaded kernels into the interpreter cannot compile them."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_leave_interpreter)


def _leave_interpreter():
    os.environ.pop("TRITON_INTERPRET", None)


def _compile(target, function, args):
    import ops
    from autotune.offline import compile_only

    with ops.use_backend("triton"), compile_only(target) as kernels:
        function(*args)
    return [_describe(kernel) for kernel in dict.fromkeys(kernels)]


def _describe(kernel):
    import triton

    signature = {name: str(kind) for name, kind in kernel.src.signature.items()}
    if "amdgcn" in kernel.asm:
        assembly = kernel.asm["amdgcn"]
        registers, spilled = _number(r"\.vgpr_count:", assembly), _number(r"\.private_segment_fixed_size:", assembly)
        return Compiled(kernel.name, assembly, registers, spilled, signature)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    spilled = _number("STACK:", usage) + _number("LOCAL:", usage)
    return Compiled(kernel.name, kernel.asm["ptx"], _number("REG:", usage), spilled, signature)


def _number(label, text):
    return int(re.search(label + r"\s*(\d+)", text).group(1))
