"""Compiles and runs the kernels that a call would launch, for a GPU that need not be there."""

import contextlib
import functools
import importlib
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch

from .poison import poisoned_memory
from .settings import default_settings

TARGETS = ("cuda:80", "cuda:90", "cuda:100", "hip:gfx942")


@dataclass(frozen=True)
class Compiled:
    name: str
    assembly: str  # PTX or AMDGCN
    registers: int
    spilled_bytes: int
    signature: dict
    shared_bytes: int
    constants: dict  # The integers that it was compiled for, by name.

    @property
    def loads_128_bits(self):
        return bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\S+ .*0x10|_load_dwordx4", self.assembly))

    @property
    def stores_128_bits(self):
        return bool(re.search(r"st\.global\S*\.(v4\.b32|v2\.b64)|_store_dwordx4", self.assembly))


def compile_for(target, function, *args):
    """The kernels that `function(*args)` launches on the Triton back end. `function` is defined at module level."""
    return _compiler().submit(_compile, target, function, args).result()


def run_in_executor(check, *args, target="cuda:90", candidate=0):
    """Calls `check(device, *args)` while the PTX executor runs each launch, and gives the kernels that ran."""
    return _compiler().submit(_execute, target, candidate, check, args).result()


def run_on_gpu(check, *args, target=None, candidate=0):
    with _on_triton(candidate), poisoned_memory(on_gpu=True):
        check(torch.device("cuda"), *args)
        torch.cuda.synchronize()


def run_over_stand_in(check, *args):
    """Calls `check(device, *args)` on the whole CUDA path, with default settings and values from the compiled code."""
    _compiler().submit(_stand_in, check, args).result()


def run_on_default_settings(check, *args):
    with default_settings():
        check(torch.device("cuda"), *args)
        torch.cuda.synchronize()


def outside_interpreter(test):
    """Runs a test function, which takes no fixtures, in the process that can compile."""

    @functools.wraps(test)
    def forward(**arguments):
        return (
            test(**arguments) if multiprocessing.parent_process() else _compiler().submit(forward, **arguments).result()
        )

    return forward


def triton_kernels():
    import autotune

    importlib.import_module("ops._kernels")
    return [kernel for kernel in autotune.kernels().values() if kernel.compiler == "triton"]


@contextlib.contextmanager
def _on_triton(candidate):
    """Forces each kernel's config with that number, counting round."""
    import ops

    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(ops.use_backend("triton"))
        for kernel in triton_kernels():
            stack.enter_context(kernel.forced(kernel.candidates[candidate % len(kernel.candidates)]))
        yield


def _execute(target, candidate, check, args):
    from .ptx import execute

    with _on_triton(candidate), poisoned_memory(), execute(target) as launches:
        check(torch.device("cpu"), *args)
    return [_describe(kernel) for kernel in dict.fromkeys(launch.kernel for launch in launches)]


def _stand_in(check, args):
    from .driver import stand_in

    torch.manual_seed(0)
    with default_settings(), poisoned_memory(), stand_in("cuda:86", execute=True) as device:
        check(torch.device("cpu"), *args)
    assert device.executed, "no kernel ran"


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
    from .ptx.cost import usage

    signature = {name: str(type_name) for name, type_name in kernel.src.signature.items()}
    constants = {
        kernel.src.fn.arg_names[path[0]]: value for path, value in kernel.src.constants.items() if not path[1:]
    }
    rest = signature, kernel.metadata.shared, {name: value for name, value in constants.items() if type(value) is int}
    if "amdgcn" in kernel.asm:
        assembly = kernel.asm["amdgcn"]
        registers = _number(r"\.vgpr_count:", assembly)
        spilled = _number(r"\.private_segment_fixed_size:", assembly)
        return Compiled(kernel.name, assembly, registers, spilled, *rest)
    return Compiled(kernel.name, kernel.asm["ptx"], *usage(kernel.asm["cubin"]), *rest)


def _number(label, text):
    return int(re.search(label + r"\s*(\d+)", text).group(1))
