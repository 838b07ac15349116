"""Every kernel compiles for the processors and systems that the suite may not be running on."""

import struct
import sys

import pytest
import torch
from llvmlite import binding as llvm

import ops
from ops._cpu.compiler import machine, target
from tests.ops.attention.caches import Cache
from tests.support.process import python

AVX2 = "+sse,+sse2,+ssse3,+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512bf16"
TARGETS = {  # With intrinsics that only such a processor has. On Windows, llvmlite loads ELF.
    "Apple silicon": (("arm64-apple-darwin", "apple-m1", "+neon"), ["aarch64.neon.tbl1"]),
    "Graviton 3": (("aarch64-unknown-linux-gnu", "neoverse-v1", "+neon,+sve,+bf16"), ["aarch64.neon.tbl1"]),
    "Windows": (("x86_64-pc-windows-msvc-elf", "haswell", AVX2), ["ssse3.pshuf"]),
    "Zen 4": (
        ("x86_64-unknown-linux-gnu", "znver4", AVX512),
        ["dpbf16ps", "cvtneps2bf16", "avx512.permvar", "pshuf.b.512"],
    ),
}
LINKED = {"malloc", "free", "memcpy", "memset", "bzero", "fanout_parallel_for", "__chkstk"}  # And Python's C API.


def call_every_kernel():
    """No result is used, as no kernel runs."""
    lengths = torch.tensor([3, 5])
    ids = torch.tensor([0, 0, 0, 1, 1, 1, 1, 1])
    with ops.use_backend("portable"):
        route = ops.route(ids, 2)
        edges = ops.Edges(ids, ids, 2, 2)
        codes = ops.quantize(torch.ones(2, 4, 32), "int4", block_shape=(1, 1, 32))
        cache = ops.quantize(torch.ones(1, 1, 4, 32), "float8_e4m3fn", block_shape=(1, 1, 1, -1))

    def train(function, *shapes, dtype=torch.float32):
        function(*[torch.ones(shape, dtype=dtype, requires_grad=True) for shape in shapes]).sum().backward()

    train(lambda data: ops.segment_reduce(data, "max", lengths=lengths), (8, 5), dtype=torch.float16)
    train(lambda data: ops.segment_reduce(data, "max", lengths=lengths), (8, 3), dtype=torch.bfloat16)
    ops.segment_reduce_backward(torch.ones(2), torch.ones(2), torch.ones(8), "max", lengths=lengths)
    ops.segment_softmax(torch.ones(8, dtype=torch.float64), indices=ids, num_segments=9)
    train(lambda data, weights: ops.gather_reduce(data, edges, "sum", weights=weights), (2, 40), (8,))
    ops.route(ids, 2)
    ops.segment_reduce(torch.ones(8), "sum", indices=ids * 9)
    ops.Edges(ids, ids, 2, 2)

    ops.quantize(torch.ones(4, 32, dtype=torch.bfloat16), "int4")
    ops.quantized_repeat(codes, 2, 1, 1)
    ops.quantized_repeat_interleave(ops.quantize(torch.ones(2, 3, dtype=torch.float64), "int4"), 3, 1)
    with ops.use_backend("portable"):
        odd = ops.quantize(torch.ones(2, 3), "int4", block_shape=(1, 1))
    ops.quantized_cat([odd, odd], 1)
    ops.quantized_index_select(codes, 0, ids)
    ops.dequantize(codes, torch.float16)
    ops.quantized_attention(torch.ones(1, 2, 1, 32), cache, cache)
    tokens = torch.ones(1, 1, 50, 32, dtype=torch.bfloat16)
    Cache(tokens, tokens, "int4", 50).write(tokens, tokens).attend(torch.ones(1, 4, 1, 32))

    def layer(x, weight, bias, gates):
        return ops.switch_linear(ids[:, None], x, weight, bias, gates=gates, route=by_rows)

    with ops.use_backend("portable"):
        by_rows = ops.route(ids[:, None], 2)
    train(layer, (8, 32), (2, 4, 32), (2, 4), (8, 1), dtype=torch.bfloat16)
    strategies = [(1, "float4_e2m1fn", 32), (1, "float8_e4m3fn", -1), (3, "int4", 32), (20, "int8", 8), (20, "int4", 3)]
    for repeats, format, group in strategies:  # The GEMV, panels, and tiles with and without panels.
        index = ids.repeat(repeats)
        with ops.use_backend("portable"):
            by_entries = ops.route(index, 2)
            weight = ops.quantize(torch.ones(2, 4, 64), format, block_shape=(1, 1, group))
        ops.switch_linear(index, torch.ones(len(index), 64, dtype=torch.bfloat16), weight, route=by_entries)
    ops.switch_rows(ids, [torch.neg, torch.abs], (torch.ones(8, 3),), route=route)
    train(lambda src: ops.compat.scatter_mean(src, ids[:, None].repeat(1, 3), 0, dim_size=2), (8, 3))


def undefined_symbols(code):
    """Of a 64-bit object file, in ELF or Mach-O."""
    if code.startswith(b"\x7fELF"):
        sections = {section.name(): section.data() for section in llvm.ObjectFileRef.from_data(code).sections()}
        names = sections[b".strtab"]
        starts = [
            name for name, section in struct.iter_unpack("<I2xH16x", sections[b".symtab"]) if name and not section
        ]
    else:
        command = 32
        while code[command] != 2:  # LC_SYMTAB
            command += struct.unpack_from("<I", code, command + 4)[0]
        table, count, strings = struct.unpack_from("<3I", code, command + 8)
        names = code[strings:]
        symbols = struct.iter_unpack("<IxB10x", code[table : table + 16 * count])
        starts = [name + 1 for name, section in symbols if not section]  # After an underscore.
    return {names[start:].partition(b"\0")[0].decode() for start in starts}


def compile_for(name):
    processor, intrinsics = TARGETS[name]
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target.current = target.Target(*processor)
    texts = []
    symbols = set()
    object_code = machine.object_code
    machine.object_code = lambda text: texts.append(text) or object_code(text)
    machine.load = lambda code: symbols.update(undefined_symbols(code)) or (lambda *args: True)
    call_every_kernel()

    kernel = sys.modules["ops._cpu.jit"].kernel
    modules = [module for name, module in sys.modules.items() if ".backends.cpu" in name]
    kernels = [value for module in modules for value in vars(module).values() if type(value) is kernel]
    unreached = [each.function for each in kernels if not each]
    assert not unreached, unreached
    assert [each for each in intrinsics if not any(each in text for text in texts)] == []
    assert {"malloc", "PyEval_SaveThread"} <= symbols
    assert {symbol for symbol in symbols if not symbol.startswith("Py")} <= LINKED, symbols


@pytest.mark.parametrize("name", TARGETS)
def test_every_kernel_compiles_and_needs_no_routine_that_a_process_may_lack(name, tmp_path):
    python("-c", f"from {__name__} import compile_for; compile_for({name!r})", FANOUT_CACHE_DIR=tmp_path)
