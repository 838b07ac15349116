"""A plugin for pytest that runs the CPU kernels as they are traced for AVX-512 with bfloat16, on any processor.

LLVM splits their vectors for the processor at hand, and the four instructions that they name become functions, after
Intel's manual. So this tests the kernels' widths, tiles and pairs of bfloat16, but not their machine code.
"""

import re

from ops._cpu.compiler import machine, target

_FEATURES = "+avx512f,+avx512bw,+avx512bf16"


def _by_lane(result, lanes, element, statements):
    """A body in which `statements` make `%value`, the lane `%i` of the result."""
    return f"""
        entry:
          br label %loop
        loop:
          %i = phi i32 [0, %entry], [%next, %loop]
          %before = phi {result} [zeroinitializer, %entry], [%after, %loop]
          {statements}
          %after = insertelement {result} %before, {element} %value, i32 %i
          %next = add i32 %i, 1
          %ends = icmp eq i32 %next, {lanes}
          br i1 %ends, label %end, label %loop
        end:
          ret {result} %after"""


def _flushed(name, bits):
    """The bits of a float32, with a zero of the same sign for a subnormal."""
    return f"""
        %{name}.exponent = and i32 {bits}, u0x7F800000
        %{name}.small = icmp eq i32 %{name}.exponent, 0
        %{name}.sign = and i32 {bits}, u0x80000000
        %{name} = select i1 %{name}.small, i32 %{name}.sign, i32 {bits}"""


def _add_product(name, total, half):
    """The product of two bfloat16s is exact in float32, so the sum rounds once."""
    factors = "".join(
        f"""
        %{name}.{word}.half = {half.format(f"%{word}")}
        {_flushed(f"{name}.{word}.bits", f"%{name}.{word}.half")}
        %{name}.{word} = bitcast i32 %{name}.{word}.bits to float"""
        for word in ("left", "right")
    )
    return f"""{factors}
        %{name}.product = fmul float %{name}.left, %{name}.right
        %{name}.before = bitcast i32 {total} to float
        %{name}.sum = fadd float %{name}.before, %{name}.product
        %{name}.bits = bitcast float %{name}.sum to i32
        {_flushed(name, f"%{name}.bits")}"""


_SHUFFLE = """
    %index = extractelement <64 x i8> %b, i32 %i
    %wide = zext i8 %index to i32
    %within = and i32 %wide, 15
    %quarter = and i32 %i, 48
    %source = or i32 %quarter, %within
    %found = extractelement <64 x i8> %a, i32 %source
    %clears = icmp slt i8 %index, 0
    %value = select i1 %clears, i8 0, i8 %found"""
_PERMUTE = """
    %index = extractelement <16 x i32> %b, i32 %i
    %source = and i32 %index, 15
    %value = extractelement <16 x float> %a, i32 %source"""
_NARROW = f"""
    %number = extractelement <16 x float> %a, i32 %i
    %given = bitcast float %number to i32
    {_flushed("bits", "%given")}
    %high = lshr i32 %bits, 16
    %odd = and i32 %high, 1
    %bias = add i32 %odd, u0x7FFF
    %biased = add i32 %bits, %bias
    %rounded = lshr i32 %biased, 16
    %quiet = or i32 %high, 64
    %nan = fcmp uno float %number, %number
    %wide = select i1 %nan, i32 %quiet, i32 %rounded
    %value = trunc i32 %wide to i16"""
_DOT = f"""
    %number = extractelement <16 x float> %a, i32 %i
    %given = bitcast float %number to i32
    {_flushed("total", "%given")}
    %left = extractelement <16 x i32> %b, i32 %i
    %right = extractelement <16 x i32> %c, i32 %i
    {_add_product("high", "%total", "and i32 {}, u0xFFFF0000")}
    {_add_product("low", "%high", "shl i32 {}, 16")}
    %value = bitcast i32 %low to float"""
_INSTRUCTIONS = {
    "avx512.pshuf.b.512": _SHUFFLE,
    "avx512.permvar.sf.512": _PERMUTE,
    "avx512bf16.cvtneps2bf16.512": _NARROW,
    "avx512bf16.dpbf16ps.512": _DOT,
}


def _defined(declaration):
    result, lanes, element, name, types = declaration.groups()
    parameters = ", ".join(f"{each} %{letter}" for each, letter in zip(types.split(", "), "abc", strict=False))
    body = _by_lane(result, lanes, element, _INSTRUCTIONS[name])
    return f"define internal {result} @{name}({parameters}) {{{body}\n}}"


def _with_functions(text):
    text = re.sub(r"declare (<(\d+) x (\w+)>) @llvm\.x86\.(avx512[\w.]+)\((.*)\)", _defined, text)
    return text.replace("@llvm.x86.avx512", "@avx512")


def pytest_configure():
    """Before any kernel is imported. Stored code is named by its target, so no other process takes this one's."""
    host = machine._machine_for(target.current)
    object_code = machine.object_code
    target.current = target.current._replace(cpu="emulated", features=f"{target.current.features},{_FEATURES}")
    machine._machine_for = lambda processor: host
    machine.object_code = lambda text: object_code(_with_functions(text))
