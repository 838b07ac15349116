"""Gives all implementations a pre-faulted heap, which stays paged in. It runs before torch is imported.

By default glibc maps each large result afresh, and the page faults take several times as long as the op. This library
asks for huge pages and so has fewer of them, but one environment variable gives that to any peer.
"""

import argparse
import ctypes
import os
import platform
import re
import sys
from pathlib import Path

WARM = "warm"
DEFAULT = "default"

_VARIABLE = "GLIBC_TUNABLES"
_TUNABLES = ("glibc.malloc.mmap_max=0", f"glibc.malloc.trim_threshold={1 << 34}", "glibc.malloc.hugetlb=1")
# Each thread's cache keeps the scraps around an aligned block, so the next block of that size does not fit its hole.
_NO_THREAD_CACHE = "glibc.malloc.tcache_count=0"

OPTIONS = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
OPTIONS.add_argument(
    "--heap", choices=(WARM, DEFAULT), default=WARM, help="warm: pre-faulted; default: as in any process"
)


def current() -> str:
    """`WARM` or `DEFAULT`, for this process."""
    is_tuned = set(_TUNABLES) <= set(os.environ.get(_VARIABLE, "").split(":"))
    return WARM if is_tuned and platform.libc_ver()[0] == "glibc" else DEFAULT


def _wanted_tunables() -> list[str]:
    """Results of gigabytes would grow the heap at each call, until the system ends the process."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, parents=[OPTIONS])
    parser.add_argument("--only")
    parser.add_argument("--scale", default="1")
    arguments = parser.parse_known_args()[0]
    has_huge_results = arguments.only == "scaling" or arguments.scale != "1"
    return [*_TUNABLES, *[_NO_THREAD_CACHE] * has_huge_results] if arguments.heap == WARM else []


def arrange() -> None:
    """Starts this command again if it asks for another heap, as glibc reads its settings only at the start."""
    given = [each for each in os.environ.get(_VARIABLE, "").split(":") if each]
    tunables = [each for each in given if each not in (*_TUNABLES, _NO_THREAD_CACHE)] + _wanted_tunables()
    if set(tunables) != set(given) and platform.libc_ver()[0] == "glibc":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {_VARIABLE: ":".join(tunables)})


def release(above: int = 0) -> bool:
    """Hands freed memory back to the system if the process holds more bytes than `above`. Only glibc can.

    A warm heap never does that by itself.
    """
    is_glibc = platform.libc_ver()[0] == "glibc"
    if is_glibc and resident() > above:
        ctypes.CDLL(None).malloc_trim(0)
    return is_glibc


def resident(field: str = "VmRSS") -> int:
    """Bytes of this process, by Linux's names: `VmRSS` now, and `VmHWM` at most."""
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def page_faults() -> int:
    """Of this process so far, where it has glibc."""
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
