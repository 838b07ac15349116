"""Whatever disturbs a first call costs at most one more compilation."""

import pytest

from tests.support.process import python

CALL = """
import torch, ops
call = lambda dtype=torch.float32: ops.segment_expand(torch.ones(1, dtype=dtype), lengths=torch.tensor([2])).tolist()
"""
RIGHT = "assert call() == [1, 1]"


def with_a_zeroed_block(content):
    start = len(content) // 8192 * 4096
    return content[:start] + bytes(len(content[start : start + 4096])) + content[start + 4096 :]


def test_a_damaged_compile_cache_is_compiled_once_more_and_an_outdated_one_goes(tmp_path):
    def compiles():
        return "data saved" in python("-c", CALL + RIGHT, NUMBA_CACHE_DIR=tmp_path, NUMBA_DEBUG_CACHE=1).stdout

    assert compiles()
    outdated = next(tmp_path.rglob("*.nbc")).with_name("of_an_older_release.nbc")
    outdated.touch()
    for pattern, damage in (("*.nbc", with_a_zeroed_block), ("*.nbi", lambda content: b"")):
        for path in tmp_path.rglob(pattern):
            path.write_bytes(damage(path.read_bytes()))
        assert [compiles(), compiles()] == [True, False]
    assert not outdated.exists()


def test_a_fork_while_another_thread_compiles(tmp_path):
    script = f"""{CALL}
import os, signal, threading, time
from numba.core import event

class Compiling(event.Listener):
    def on_start(self, event):
        if not started.is_set():
            started.set()
            time.sleep(0.5)
    def on_end(self, event):
        pass

started = threading.Event()
event.register("numba:compile", Compiling())
threading.Thread(target=call).start()
assert started.wait(100)
if not (child := os.fork()):
    signal.alarm(100)
    os._exit(call(torch.float64) != [1, 1])
assert os.waitpid(child, 0)[1] == 0
"""
    python("-c", script, NUMBA_CACHE_DIR=tmp_path)


@pytest.mark.parametrize("module", ["numba.core.registry", "ops._cpu.simd"])
def test_ctrl_c_in_an_import_of_the_first_call(module):
    script = f"""{CALL}
import signal, sys

class Interrupts:
    def find_spec(self, name, *rest):
        if name == {module!r}:
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupts())
try:
    call()
except KeyboardInterrupt:
    print("interrupted")
{RIGHT}
"""
    assert python("-c", script).stdout.split() == ["interrupted"]


def test_without_numbas_compiler_the_portable_path_runs_with_one_warning():
    done = python("-W", "always", "-c", f"{CALL}{RIGHT}; call(torch.float64)", NUMBA_DISABLE_JIT=1)
    assert done.stderr.count("NUMBA_DISABLE_JIT is set") == 1


def test_numbas_other_settings(tmp_path):
    settings = {"NUMBA_OPT": 0, "NUMBA_BOUNDSCHECK": 1, "NUMBA_NUM_THREADS": 1, "NUMBA_CPU_NAME": "generic"}
    python("-c", CALL + RIGHT, NUMBA_CACHE_DIR=tmp_path, **settings)
