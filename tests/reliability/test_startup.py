"""Whatever the program has set up, and whatever disturbs a first call, costs at most one more compilation."""

import faulthandler
import signal

import pytest

from ops._core.startup import undisturbed
from tests.support.process import python

CALL = """
import torch, ops
call = lambda dtype=torch.float32: ops.segment_expand(torch.ones(1, dtype=dtype), lengths=torch.tensor([2])).tolist()
"""
RIGHT = "assert call() == [1, 1]"
BEFORE_IMPORT = """
import sys

def before_import(module, action):
    class Finder:
        def find_spec(self, name, *rest):
            if name == module:
                action()

    sys.meta_path.insert(0, Finder())
"""


def test_a_training_scripts_habits_disturb_no_kernel_and_numba_is_never_imported(tmp_path):
    """It silences `print` on other ranks, has folders named like packages, and logs everything."""
    for name in ("coverage", "yaml", "scipy"):
        (tmp_path / name).mkdir()
    script = f"""
import builtins, logging, sys, warnings
sys.path.insert(0, {str(tmp_path)!r})
import torch
builtins.print = lambda *args, **options: None
logging.basicConfig(level=logging.DEBUG)
warnings.simplefilter("error")
from tests.reliability.workload import all_families
all_families()
import ops._kernels
assert "ops._cpu.jit" in sys.modules and "numba" not in sys.modules
"""
    done = python("-X", "no_debug_ranges", "-c", script, FANOUT_CACHE_DIR=tmp_path / "cache")
    assert len(done.stderr.splitlines()) < 5
    assert list((tmp_path / "cache/code").iterdir())


OBSTACLES = {
    "its library does not load": "before_import('llvmlite.binding.dylib', lambda: open('/no such library'))",
    "no source files": "import linecache, torch; linecache.getlines = lambda *args: []",
    "too old": "from llvmlite import binding; binding.llvm_version_info = (15, 0, 7)",
    "no executable memory": "from llvmlite import binding; binding.check_jit_execution = lambda: open('/forbidden')",
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_without_a_working_compiler_the_portable_path_runs_with_one_warning(obstacle):
    script = f"{BEFORE_IMPORT}{OBSTACLES[obstacle]}{CALL}{RIGHT}; call(torch.float64)"
    assert python("-W", "always", "-c", script).stderr.count("using slower plain-torch ops") == 1


def test_a_fork_while_another_thread_compiles(tmp_path):
    script = f"""{CALL}
import os, signal, threading, time
from ops._cpu.compiler import machine

def slowly(text, object_code=machine.object_code):
    if not started.is_set():
        started.set()
        time.sleep(0.5)
    return object_code(text)

started = threading.Event()
machine.object_code = slowly
threading.Thread(target=call).start()
assert started.wait(100)
if not (child := os.fork()):
    signal.alarm(100)
    os._exit(call(torch.float64) != [1, 1])
assert os.waitpid(child, 0)[1] == 0
"""
    python("-c", script, FANOUT_CACHE_DIR=tmp_path)


def test_what_a_signal_handler_raises_at_any_step_of_a_first_call_comes_out_once(tmp_path):
    """Each child gets a signal at the `count`-th function that its first call enters, imports' own among them."""
    script = f"""{CALL}
import os, signal, sys, warnings
warnings.simplefilter("error")
from autotune.settings import CACHE_DIR

def first_call(count, number, error):
    def handler(*_):
        raise error

    def profile(frame, event, _):
        nonlocal count
        count -= event == "call"
        if count == 0:
            sys.setprofile(None)
            signal.raise_signal(number)

    os.environ[CACHE_DIR.name] += f"/{{count}}"
    signal.signal(number, handler)
    sys.setprofile(profile)
    try:
        call()
    except type(error) as caught:
        assert caught is error
    else:
        assert count > 0, "swallowed"
    sys.setprofile(None)
    {RIGHT}
    assert "ops._cpu.jit" in sys.modules and signal.getsignal(number) is handler
    print(count == 0, flush=True)

errors = [TimeoutError(), ImportError(), TypeError(), KeyboardInterrupt()]
for step in range(12):
    if not (child := os.fork()):
        error = errors[step % 4]
        first_call(int(200 * 1.9**step), signal.SIGINT if step % 4 == 3 else signal.SIGALRM, error)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, step
"""
    were_signalled = python("-c", script, FANOUT_CACHE_DIR=tmp_path).stdout.split()
    assert (were_signalled[0], were_signalled[-1]) == ("True", "False")


def test_a_handler_in_c_that_stands_over_pythons_stays(tmp_path):
    before = signal.signal(signal.SIGUSR1, lambda *_: pytest.fail("Python's handler is back"))
    with (tmp_path / "stack").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file)
        try:
            with undisturbed():
                pass
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, before)
    assert "most recent call first" in (tmp_path / "stack").read_text()
