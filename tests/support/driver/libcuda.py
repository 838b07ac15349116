"""Builds `libcuda.c`, and has Triton link its loader and launcher against it."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

_NAME = "libcuda.so.1"


class Limits(NamedTuple):
    model: str
    multiprocessors: int
    shared_kib: int  # The most that one block can have.
    memory_gib: int


LIMITS = {
    "cuda:75": Limits("T4", 40, 64, 16),
    "cuda:80": Limits("A100", 108, 163, 80),
    "cuda:86": Limits("A10", 72, 99, 24),
    "cuda:89": Limits("L40S", 142, 99, 48),
    "cuda:90": Limits("H100", 132, 227, 80),
    "cuda:100": Limits("B200", 148, 227, 180),
    "cuda:120": Limits("RTX 5090", 170, 99, 32),
}


@functools.cache
def library():
    """It is kept in Triton's cache, as the key of what Triton links against it holds its folder."""
    from triton import knobs
    from triton.backends.nvidia import driver

    if torch.cuda.is_available():
        raise RuntimeError("the stand-in cannot share a process with a real driver; set CUDA_VISIBLE_DEVICES=")
    source = Path(__file__).with_suffix(".c")
    folder = Path(knobs.cache.dir, f"stand-in-{hashlib.sha256(source.read_bytes()).hexdigest()[:16]}")
    path = folder / _NAME
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch, _NAME)
            command = [os.environ.get("CC", "cc"), "-O2", "-shared", "-fPIC", f"-Wl,-soname,{_NAME}"]
            subprocess.run([*command, "-o", built, source], check=True)
            built.replace(path)
    loaded = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    if not hasattr(ctypes.CDLL(_NAME), "keep_parameters"):
        raise RuntimeError("the stand-in cannot share a process with a real driver, and NVIDIA's is loaded")
    loaded.keep_parameters.restype = ctypes.POINTER(ctypes.c_uint64)
    driver.libcuda_dirs = lambda: [str(folder)]
    return loaded


def describe(target):
    """Makes the driver that of a GPU with the limits of `target`."""
    limits = LIMITS[target]
    ctypes.c_int.in_dll(library(), "capability").value = int(target.removeprefix("cuda:"))
    ctypes.c_int.in_dll(library(), "multiprocessors").value = limits.multiprocessors
    ctypes.c_int.in_dll(library(), "shared_bytes").value = limits.shared_kib << 10


def launches():
    """How many have reached the driver in this process."""
    return ctypes.c_long.in_dll(library(), "launches").value
