"""The processor that kernels are compiled for. It is fixed before their modules are imported, as tiles follow it."""

import os
from typing import NamedTuple

from llvmlite import binding as llvm


class Target(NamedTuple):
    """In LLVM's names. `features` is a list such as `+avx2,-avx512f`."""

    triple: str
    cpu: str
    features: str


def _host() -> Target:
    """On x86-64, `ATEN_CPU_CAPABILITY` holds our kernels back as it does torch's."""
    triple = llvm.get_process_triple()
    features = llvm.get_host_cpu_features()
    limit = os.environ.get("ATEN_CPU_CAPABILITY") if triple.startswith("x86_64") else None
    if limit == "default":
        return Target(triple, "x86-64", "+sse,+sse2")
    if limit == "avx2":
        features.update({name: False for name in features if name.startswith(("avx512", "avx10", "amx"))})
    if triple.startswith(("aarch64", "arm64")):
        features["neon"] = True  # They all have it, but not every system tells LLVM.
    return Target(triple, llvm.get_host_cpu_name(), features.flatten())


current = _host()


def processor_has(feature: str) -> bool:
    """Whether kernels are compiled for an instruction set, by LLVM's name for it."""
    return f",+{feature}," in f",{current.features},"
