"""Has LLVM make machine code of a module's text, and loads that code into the process."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from llvmlite import binding as llvm

from . import entry, target

# Kernels are explicit vector code, and the trace has inlined and unrolled them. LLVM's usual pipelines would take
# several times as long as these passes, and make them no faster.
_PASSES = (
    "global_dead_code_eliminate",
    "sroa",
    "aggressive_dce",
    "simplify_cfg",
    "dead_arg_elimination",
    "instruction_combine",
)
_CODE_GENERATION_LEVEL = 1
_METH_FASTCALL = 0x80

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_in_use: list[Any] = []  # A function points into these, and another thread may be running it.


@functools.cache
def _machine_for(processor: target.Target) -> Any:
    architecture = llvm.Target.from_triple(processor.triple)
    return architecture.create_target_machine(processor.cpu, processor.features, _CODE_GENERATION_LEVEL, jit=True)


def object_code(text: str) -> bytes:
    machine = _machine_for(target.current)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        for name in _PASSES:
            getattr(passes, f"add_{name}_pass")()
        with llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0)) as analyses:
            passes.run(module, analyses)
        return machine.emit_object(module)


def provide(name: str, function: Any) -> None:
    """Lets kernels call a function of ctypes' under `name`, where LLVM would not find it by itself."""
    llvm.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)


def load(code: bytes) -> Callable[..., Any]:
    machine = llvm.Target.from_triple(target.current.triple).create_target_machine(jit=True)  # The engine owns it.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    method = _MethodDef(entry.NAME.encode(), engine.get_function_address(entry.NAME), _METH_FASTCALL)
    _in_use.append((engine, method))
    return _new_function(ctypes.addressof(method), entry.OBJECTS, None)
